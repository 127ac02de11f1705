"""A study's `[data]` section: what a row is, and how it is read."""

import math
from collections.abc import Iterator
from datetime import date
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from secure_fed.schema.section import Plugin, Rows, Section, added
from secure_fed.schema.spelling import doubles, normalise

MAX_CLASSES = 1000
MAX_COLUMNS = 10_000
MAX_CATEGORIES = 1000
MAX_IMAGE_SIZE = 512
MAX_ROW_VALUES = 2**24

# People write `categories = [1, 2, 3]` as readily as `["1", "2", "3"]`.
Label = Annotated[str, BeforeValidator(lambda v: str(v) if type(v) in (int, float) else v)]


class Column(Section):
    range: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    categories: Annotated[list[Label], Field(min_length=1, max_length=MAX_CATEGORIES)] | None = None
    dates: (
        Annotated[list[Annotated[date, Field(strict=False)]], Field(min_length=2, max_length=2)]
        | None
    ) = None
    missing: list[Label] = []


class Data(Section):
    kind: Literal["table", "images", "tensors"]
    classes: Annotated[list[Label], Field(min_length=2, max_length=MAX_CLASSES)]
    task: Literal["classification"] = added("classification")
    reviewed: bool = False
    label: str | None = None
    id: str | None = None
    patient: Annotated[Label, Field(min_length=1)] | None = None
    encoding: str = "utf-8"
    columns: Annotated[dict[str, Column], Field(max_length=MAX_COLUMNS)] = {}
    image_size: Annotated[int, Field(ge=16, le=MAX_IMAGE_SIZE)] = 32
    channels: Literal[1, 3] = 3
    shape: Annotated[list[Rows], Field(min_length=1, max_length=5)] | None = None
    reader: Plugin | None = None

    @property
    def input_shape(self) -> tuple[int, ...]:
        """Of one row, as a network takes it."""
        if self.kind == "images":
            return self.channels, self.image_size, self.image_size
        features = sum(len(column.categories or "1") for column in self.columns.values())
        return tuple(self.shape or [features])


def data_conflicts(data: Data) -> Iterator[str]:
    yield from doubles("data.classes", map(normalise, data.classes))
    if (data.kind == "tensors") != (data.shape is not None):
        yield "data.shape goes with data.kind = 'tensors', and is one row's; give both or neither"
    if math.prod(data.shape or ()) > MAX_ROW_VALUES:
        yield f"data.shape is {data.shape}; give rows of at most {MAX_ROW_VALUES:,} values"
    if data.kind != "table":
        return
    if data.reader:
        yield "data.reader gives tensors or images, not a table; change data.kind"
    if data.label is None:
        yield "data.label is missing; name the table's label column"
    elif normalise(data.label) in map(normalise, data.columns):
        yield f"data.columns holds the label {data.label!r}; remove it from there"
    if data.patient and normalise(data.patient) in map(
        normalise, [*data.columns, data.label or ""]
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
        yield from doubles(f"{key}.categories", map(normalise, column.categories or ()))
