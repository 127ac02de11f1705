"""A study's `[data]` section: what a row is, and how it is read."""

import math
import re
from collections.abc import Iterator
from datetime import date
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PrivateAttr
from pydantic_core import PydanticCustomError

from secure_fed.study.keys.encoders import EncoderSource
from secure_fed.study.keys.pixel_rules import PixelRules, Window
from secure_fed.study.keys.section import KeySection, Plugin, Probability, Rows
from secure_fed.study.keys.signal_keys import signal_conflicts
from secure_fed.study.keys.spelling import category_key, doubles, normalise
from secure_fed.tasks import DEFAULT_TASK, TASKS, task_of

if TYPE_CHECKING:
    from secure_fed.expressions.nodes import Node

MAX_CLASSES = 1000
MAX_COLUMNS = 10_000
MAX_CATEGORIES = 1000
MAX_IMAGE_SIZE = 512
MAX_ROW_VALUES = 2**24
MAX_TOKENS = 4096
MAX_LABELS = 100
MAX_TIME_BINS = 200


def _known_task(name: object) -> object:
    if not (isinstance(name, str) and name in TASKS):
        *others, last = map(repr, TASKS)
        names = {"names": f"{', '.join(others)} or {last}"}
        raise PydanticCustomError("unknown_task", "Input should be {names}", names)
    return name


# People write `categories = [1, 2, 3]` as readily as `["1", "2", "3"]`.
Label = Annotated[str, BeforeValidator(lambda v: str(v) if type(v) in (int, float) else v)]
_Date = Annotated[date, Field(strict=False)]
_Amount = Annotated[float, Field(ge=-1e30, le=1e30)]
_BY_CHANNEL = Field(min_length=1, max_length=MAX_COLUMNS)
_PAIR = Field(min_length=2, max_length=2)


def _mask_value(value: object) -> int | str:
    """Check a mask's value: a whole number, or a colour. A grey colour becomes its level."""
    if type(value) is int and 0 <= value <= 2**24:
        return value
    if not (isinstance(value, str) and re.fullmatch("#[0-9a-f]{6}", colour := value.lower())):
        message = "Input should be a whole number from 0, or a colour such as '#ff0000'"
        raise PydanticCustomError("mask_value", message)
    return int(colour[1:3], 16) if colour[1:] == 3 * colour[1:3] else colour


_MaskValue = Annotated[int | str, BeforeValidator(_mask_value)]
_MaskValues = Annotated[list[_MaskValue], Field(min_length=1, max_length=256)]


class Column(KeySection):
    range: Annotated[list[float], _PAIR] | None = None
    categories: Annotated[list[Label], Field(min_length=1, max_length=MAX_CATEGORIES)] | None = None
    dates: Annotated[list[_Date], _PAIR] | None = None
    missing: list[Label] = []
    fraction: bool = False  # whether a cell that shows 45% is 0.45, and not 45
    centre: float | None = None
    scale: Annotated[float, Field(gt=0)] | None = None


class FileLayout(KeySection):
    """How one site's file is written. Like the path, this is local and not in the digest."""

    separator: Annotated[str, Field(pattern=r'^[^"\r\n]$')] | None = None
    header_line: Annotated[int, Field(ge=1, le=10_000)] | None = None
    decimal: Literal[".", ","] | None = None


class Data(KeySection):
    kind: Literal["table", "images", "text", "signals", "tensors"]
    classes: Annotated[list[Label], Field(max_length=MAX_CLASSES)] = []
    task: Annotated[str, BeforeValidator(_known_task)] = DEFAULT_TASK
    scaled: bool = True
    reviewed: bool = False
    label: str | None = None
    labels: Annotated[list[Label], Field(max_length=MAX_LABELS)] = []
    positive: Annotated[list[Label], Field(max_length=MAX_CLASSES)] = []
    competing: Annotated[list[Label], Field(max_length=MAX_CLASSES)] = []
    label_missing: Annotated[dict[str, list[Label]], Field(max_length=MAX_LABELS)] = {}
    prevalence: Probability | None = None
    label_range: Annotated[list[float], _PAIR] | None = None
    time: str | None = None
    time_bins: Annotated[list[float], Field(max_length=MAX_TIME_BINS)] = []
    mask_values: Annotated[list[_MaskValues], Field(max_length=MAX_CLASSES)] | None = None
    mask_ignored: _MaskValues | None = None
    id: str | None = None
    patient: Annotated[Label, Field(min_length=1)] | None = None
    encoding: str = "utf-8"
    cells: Literal["shown", "stored"] = "shown"
    columns: Annotated[dict[str, Column], Field(max_length=MAX_COLUMNS)] = {}
    image_size: Annotated[int, Field(ge=16, le=MAX_IMAGE_SIZE)] = 32
    channels: Literal[1, 3] = 3
    window: Window | None = None
    pixel_rules: PixelRules | None = None  # only a stored model has them
    image: Annotated[str, Field(min_length=1)] | None = None
    shape: Annotated[list[Rows], Field(min_length=1, max_length=5)] | None = None
    centres: Annotated[list[_Amount], _BY_CHANNEL] | None = None
    scales: Annotated[list[Annotated[float, Field(ge=1e-30, le=1e30)]], _BY_CHANNEL] | None = None
    scaling: Literal["channel", "window"] | None = None
    text: Annotated[str, Field(min_length=1)] | None = None
    max_tokens: Annotated[int, Field(ge=16, le=MAX_TOKENS)] | None = None
    reader: Plugin | None = None

    _layout: FileLayout = PrivateAttr(FileLayout())
    _encoder: EncoderSource | None = PrivateAttr(None)
    _is_read_whole: bool = PrivateAttr(False)
    _where: Any = PrivateAttr(None)

    @property
    def is_read_whole(self) -> bool:
        """Whether rows with no outcome are kept, and `label_columns` follow the other columns."""
        return self._is_read_whole

    def read_whole(self) -> "Data":
        """Return a copy that reads all that an analysis's expressions may need of a table."""
        found = self.model_copy()
        found._is_read_whole = True
        return found

    @property
    def where(self) -> "Node | None":
        """The condition that a row must meet to be read at all."""
        found: Node | None = self._where
        return found

    def only_where(self, condition: "Node | None") -> "Data":
        """Return a copy that reads only the rows of a table that meet a condition."""
        found = self.model_copy()
        found._where = condition
        return found

    @property
    def layout(self) -> FileLayout:
        """The layout of the file being read. Each file has its own, so it is not a key here."""
        return self._layout

    def for_file(self, encoding: str | None, layout: FileLayout) -> "Data":
        """Return a copy for reading a file that has this layout and, if given, this encoding."""
        found = self.model_copy(update={"encoding": encoding or self.encoding})
        found._layout = layout
        return found

    @property
    def encoder(self) -> EncoderSource:
        """For text, where this party finds the encoder, whose tokenizer reads the texts."""
        assert self._encoder is not None
        return self._encoder

    def with_encoder(self, source: EncoderSource) -> "Data":
        """Return a copy whose texts are read with this encoder's tokenizer."""
        found = self.model_copy()
        found._encoder = source
        return found

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one row, as a network takes it."""
        if self.kind == "images":
            return self.channels, self.image_size, self.image_size
        if self.max_tokens:
            return (self.max_tokens,)
        if not self.scaled:
            return (len(self.columns),)
        features = sum(len(column.categories or "1") for column in self.columns.values())
        return tuple(self.shape or [features])

    @property
    def is_unreviewed(self) -> bool:
        """Whether it holds values that `init` reads from data, and that nobody has reviewed."""
        drafted = self.columns, self.window, self.label_range, self.time_bins, self.prevalence
        return any((*drafted, self.centres, self.scales)) and not self.reviewed

    @property
    def label_columns(self) -> tuple[str, ...]:
        """The columns of a table that hold what is predicted."""
        return tuple(name for name in (*self.labels, self.time, self.label) if name is not None)

    def missing_in_label(self, name: str) -> list[str]:
        """Return the further values that mean "no outcome" in this label column."""
        lists = self.label_missing.items()
        return next((own for column, own in lists if normalise(column) == normalise(name)), [])

    @property
    def positive_classes(self) -> list[str]:
        """The classes that mean an event, or that a label applies. The default is the last."""
        return self.positive or self.classes[-1:]


def data_conflicts(data: Data) -> Iterator[str]:
    yield from _task_conflicts(data)
    yield from signal_conflicts(data)
    yield from _text_conflicts(data)
    if math.prod(data.shape or ()) > MAX_ROW_VALUES:
        yield f"data.shape is {data.shape}; give rows of at most {MAX_ROW_VALUES:,} values"
    if data.window and (data.kind != "images" or data.window[1] - data.window[0] < 1e-30):
        yield "data.window is for images, as [black, white] with black below white; fix it"
    if data.pixel_rules:
        yield "data.pixel_rules is not for a study, only for a stored model; set data.window"
    if data.kind != "table":
        return
    if data.image:
        yield "data.image names a column of images' paths; set data.kind to images, or remove it"
    if data.reader:
        yield "data.reader gives tensors or images, not a table; change data.kind"
    for name in data.label_columns:
        if normalise(name) in map(normalise, data.columns):
            yield f"data.columns holds the label {name!r}; remove it from there"
    if data.patient and normalise(data.patient) in map(
        normalise, [*data.columns, *data.label_columns]
    ):
        yield f"data.patient {data.patient!r} is also the label or in data.columns; keep it apart"
    if not data.columns:
        yield "data.columns is empty; describe each column that the model may use"
    yield from doubles("data.columns", map(normalise, data.columns))
    for name, column in data.columns.items():
        key = f"data.columns.{name}"
        if [column.range, column.categories, column.dates].count(None) != 2:
            yield f"{key} needs range, categories or dates; give exactly one"
        elif column.range and column.range[0] >= column.range[1]:
            yield f"{key}.range is {column.range}; give [low, high] with low below high"
        elif column.dates and column.dates[0] >= column.dates[1]:
            yield f"{key}.dates is not in order; give [first, last]"
        if (column.centre, column.scale) != (None, None) and not _can_scale(column):
            yield (
                f"{key} needs a range, a centre within it, and a scale of at least a thousandth "
                "of it; correct them, or remove centre and scale"
            )
        yield from doubles(f"{key}.categories", map(category_key, column.categories or ()))


def _text_conflicts(data: Data) -> Iterator[str]:
    if data.kind != "text":
        if data.text or data.max_tokens:
            yield "data.text and data.max_tokens are for text; set data.kind, or remove them"
        return
    others = filter(None, [*data.label_columns, data.patient, data.id])
    if data.text is None:
        yield "data.text is missing; name the column that holds the texts"
    elif normalise(data.text) in map(normalise, others):
        yield f"data.text {data.text!r} is also the label, patient or id; keep it apart"
    for key in filter(lambda key: getattr(data, key), ("columns", "image", "reader")):
        yield f"data.{key} is not for text, of which only the column data.text is read; remove it"


def _can_scale(column: Column) -> bool:
    if column.range is None or column.centre is None or column.scale is None:
        return False
    low, high = column.range
    return low <= column.centre <= high and high - low <= 1000 * column.scale


def _task_conflicts(data: Data) -> Iterator[str]:
    task = task_of(data)
    needed, allowed = task.needed_keys, task.optional_keys
    of_any_task = {k for each in TASKS.values() for k in each.needed_keys + each.optional_keys}
    for key in sorted(of_any_task):
        if key in needed and not getattr(data, key):
            yield f"data.{key} is missing; add it (`secure-fed init` drafts a whole study)"
        elif key not in needed + allowed and getattr(data, key):
            yield f"data.{key} is not for the task {data.task}; remove it, or change data.task"
    classes, positive = (list(map(category_key, names)) for names in (data.classes, data.positive))
    yield from doubles("data.classes", classes)
    yield from doubles("data.labels", map(normalise, data.labels))
    if len(classes) == 1:
        yield f"data.classes is {data.classes}; it should have at least 2 items"
    if positive and not set(positive) < set(classes):
        yield f"data.positive is {data.positive}; list some of data.classes, but not all"
    for name in data.label_missing:
        if normalise(name) not in map(normalise, data.label_columns):
            yield f"data.label_missing names {name!r}, which is not a label column; remove it"
    yield from task.conflicts()
