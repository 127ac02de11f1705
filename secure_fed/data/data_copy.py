"""A copy of a DataFrame, an array or `(X, y)`, and the file that it stands for."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from secure_fed.data import cells, synonyms
from secure_fed.data.memory_file import MemoryFile
from secure_fed.data.python_objects import is_frame, is_instance
from secure_fed.errors import InputError
from secure_fed.extras import DeferredModule, require
from secure_fed.study.keys.data_keys import Data
from secure_fed.study.keys.spelling import listing, normalise
from secure_fed.tasks import task_of

if TYPE_CHECKING:
    import pyarrow

    from secure_fed.data import frames
else:  # `draft` asks whether its arguments are copies, also where Arrow is not installed
    pyarrow = DeferredModule("pyarrow", "data in memory")
    frames = DeferredModule("secure_fed.data.frames", "data in memory")

_NUMBERED = re.compile(r"column_\d+")
_Values: TypeAlias = "pyarrow.Table | NDArray[Any]"  # a table's columns have names


@dataclass(frozen=True, eq=False)
class DataCopy:
    """A party's data as it was when it was given. Later changes to the original do not reach it.

    Attributes:
        name: What messages call it, such as `north (DataFrame)`.
        x: The inputs. A table may hold the labels too.
        y: The labels, if they were given apart. A table may also hold the patients and the ids.
        beside: Those further columns, once `split` has taken them out of `y`.
    """

    name: str
    x: _Values = field(repr=False)
    y: _Values | None = field(repr=False)
    beside: Mapping[str, Sequence[str]] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, given: Any, party: str) -> DataCopy:
        """Copy `X` or `(X, y)`, where `y` may also be the name of a column of `X`.

        Raises:
            InputError: If they are not arrays or tables, or their rows do not pair up.
        """
        if isinstance(given, DataCopy):
            return given
        require("arrow", "a DataFrame or an array in place of a file")
        x, y = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
        name = f"{party} ({'DataFrame' if is_frame(x) else 'in memory'})"
        if isinstance(y, str):
            if not is_frame(x) or y not in getattr(x, "column_names", x.columns):
                raise InputError(f"{name}: y names no column of X; give a name, or the labels")
            whole: pyarrow.Table = _copied(x, name, "X")
            return cls(name, whole, whole.select([y]))
        found = cls(name, _copied(x, name, "X"), None if y is None else _copied(y, name, "y"))
        if found.y is not None and len(found.y) != len(found.x):
            raise InputError(
                f"{name}: X has {len(found.x):,} rows, and y has {len(found.y):,}; give one label "
                "for each row"
            )
        if _are_in_other_orders(x, y):
            raise InputError(
                f"{name}: X and y have the same index in different orders; give y.loc[X.index] to "
                "pair their rows by index, or y.to_numpy() to pair them by position"
            )
        return found

    def __deepcopy__(self, _: object) -> Self:
        return self

    @property
    def label_names(self) -> Sequence[str]:
        """The names that `y` came with, if any."""
        return self.y.column_names if isinstance(self.y, pyarrow.Table) else ()

    @property
    def is_text(self) -> bool:
        """Whether each row is one string, and not all of them are numbers."""
        x = self.x
        if isinstance(x, pyarrow.Table) or x.ndim != 1:
            return False
        return any(isinstance(row, str) and row and cells.number(row) is None for row in x)

    def split(self, *names: str | None) -> DataCopy:
        """Return a copy in which any columns of `y` that have these names are no longer labels."""
        own = list(map(normalise, self.label_names))
        places = {n: own.index(normalise(n)) for n in names if n and normalise(n) in own}
        if not places or not isinstance(self.y, pyarrow.Table):
            return self
        rest = [place for place in range(len(own)) if place not in places.values()]
        beside = {name: frames.cells_of(self.y, place) for name, place in places.items()}
        return DataCopy(self.name, self.x, self.y.select(rest) if rest else None, beside)

    def file_for(
        self, data: Data, order: Sequence[str] | None = None, *, to_predict: bool = False
    ) -> MemoryFile:
        """Return the file that a study or a model with this `[data]` section would read.

        Args:
            data: The section.
            order: The names of an array's columns, by default those of `data.columns`.
            to_predict: Whether labels are ignored, and blank rows are kept.
        """
        given = (
            DataCopy(self.name, self.x, None) if to_predict else self.split(data.patient, data.id)
        )
        classes = data.classes if task_of(data).has_classes else []
        is_list = len(self.x.shape) == 1
        if data.kind != "table" and not isinstance(self.x, pyarrow.Table):
            if not (is_list and (data.image or data.text)):
                return given.as_arrays(data.label if data.shape else None, classes)
        elif data.shape:
            raise InputError(
                f"{self.name} is a table, but data.kind is {data.kind}; give X.to_numpy(), or set "
                "data.kind to table"
            )
        names: Sequence[str] | None
        column = data.image or data.text
        names = [column] if column else list(data.columns) if order is None else order
        if data.columns and all(map(_NUMBERED.fullmatch, data.columns)):
            names = None
        file = given.as_table(names, data.label_columns, classes)
        file.keeps_every_row = to_predict
        return file

    def as_table(
        self, names: Sequence[str] | None, labels: Sequence[str], classes: Sequence[str] = ()
    ) -> MemoryFile:
        """Return one table, with `y` in the columns `labels`.

        An array's columns get `names` or, with None, are `column_0`, `column_1` and so on.
        """
        table = self.x if isinstance(self.x, pyarrow.Table) else self._named(self.x, names)
        if self.y is not None:
            y = self._labels(labels)
            if len(labels) == 1 and (texts := _class_names(frames.cells_of(y, 0), classes)):
                y = pyarrow.table([texts], list(labels))
            taken = set(map(normalise, [*labels, *self.label_names]))
            kept = [n for n, name in enumerate(table.column_names) if normalise(name) not in taken]
            columns = [*(table.column(n) for n in kept), *y.columns]
            table = pyarrow.table(columns, [*(table.column_names[n] for n in kept), *labels])
        for name, own in self.beside.items():
            if normalise(name) not in map(normalise, table.column_names):
                table = table.append_column(name, pyarrow.array(own))
        return MemoryFile.of(self.name, table, {})

    def as_arrays(self, label: str | None, classes: Sequence[str] = ()) -> MemoryFile:
        """Return the arrays of an `.npz` file: `x`, and the labels as `label` or else as `y`."""
        if isinstance(self.x, pyarrow.Table) or self.x.dtype.kind not in "buif":
            raise InputError(f"{self.name}: X is not an array of numbers; give one, as NumPy's")
        y = self.y
        if y is not None and (isinstance(y, pyarrow.Table) or y.dtype.kind not in "iuf"):
            y = y if isinstance(y, pyarrow.Table) or y.ndim > 2 else self._named(y, None)
        if isinstance(y, pyarrow.Table):
            y = _as_array(y, as_text=bool(classes) and y.num_columns == 1)
        if y is not None and y.size == len(y) and classes:
            texts = y.ravel().astype(str).tolist()
            y = np.array(_class_names(texts, classes) or texts)
        arrays = {name: np.array(texts) for name, texts in self.beside.items()} | {"x": self.x}
        return MemoryFile.of(self.name, None, arrays | ({} if y is None else {label or "y": y}))

    def _named(self, values: NDArray[Any], names: Sequence[str] | None) -> pyarrow.Table:
        shape, values = values.shape, values[:, None] if values.ndim == 1 else values
        if values.ndim != 2:
            raise InputError(
                f"{self.name} has the shape {shape}, but the study is of a table; give "
                "(rows, columns), or change data.kind"
            )
        if names is None:
            names = [f"column_{number}" for number in range(values.shape[1])]
        if not names:
            raise InputError(
                f"{self.name} has no column names, and a model's file does not record their "
                "order; give a DataFrame, or load the model from the coordinator's run folder"
            )
        if len(names) != values.shape[1]:
            raise InputError(
                f"{self.name} has the shape {shape}, and the study has {len(names)} "
                f"columns: {listing(names)}; give an array of (rows, columns) with those in that "
                "order, or give a DataFrame"
            )
        return frames.table_of_array(values, names)

    def _labels(self, labels: Sequence[str]) -> pyarrow.Table:
        """Return the columns of `y` in the order of `labels`."""
        assert self.y is not None
        y = self.y if isinstance(self.y, pyarrow.Table) else self._named(self.y, None)
        own = list(map(normalise, self.label_names))
        if own and labels and set(map(normalise, labels)) <= set(own):
            return y.select([own.index(normalise(name)) for name in labels])
        if y.num_columns != len(labels) or len(own) > 1:
            raise InputError(
                f"{self.name}: y does not have the study's label columns, "
                f"{listing(labels) or 'of which data.label names none'}; give a DataFrame with "
                "those names, or an array with one column for each, in that order"
            )
        return y


def _copied(given: Any, name: str, part: str) -> _Values:
    try:
        if is_frame(given):
            return frames.table_of_frame(given, with_index=part == "X")
        if isinstance(given, list) and given and all(isinstance(row, Mapping) for row in given):
            return frames.table_of_records(given)
        if is_instance(given, "pandas", "Series"):
            table = frames.table_of_frame(given.to_frame(), with_index=False)
            is_named = isinstance(given.name, str) and part == "y"
            return table if is_named else np.array(frames.cells_of(table, 0), object)
        values = frames.array_of(given)
        if values.dtype.names:
            return frames.table_of_array(values, values.dtype.names)
        if values.ndim:
            return values
    except (pyarrow.ArrowException, TypeError, ValueError, RuntimeError):
        pass  # its message may quote a cell, so it is not even kept as the context
    raise InputError(
        f"{name}: {part} is a {type(given).__name__} that cannot be read as rows; give a DataFrame "
        "or an array, whose rows all have one shape and whose text is valid Unicode"
    )


def _are_in_other_orders(x: Any, y: Any) -> bool:
    first, second = (getattr(each, "index", None) for each in (x, y))
    if not all(is_instance(index, "pandas", "Index") for index in (first, second)):
        return False
    return not x.index.equals(y.index) and set(x.index) == set(y.index)


def _class_names(labels: Sequence[str], classes: Sequence[str]) -> list[str] | None:
    """Return the labels with each class's number replaced by its name, as in a Dataset.

    Of the classes no and yes, 1 is yes in whichever order they stand. It returns None if there are
    no classes, or if some are numbers themselves.
    """
    if not classes or any(cells.number(name) is not None for name in classes):
        return None
    if len(classes) == 2 and {*map(synonyms.as_flag, classes)} == {0, 1}:
        classes = sorted(classes, key=lambda name: synonyms.as_flag(name) or 0)
    places = {str(place): name for place, name in enumerate(classes)}
    places |= {"false": classes[0], "true": classes[1]} if len(classes) == 2 else {}
    for name in classes:
        places.pop(normalise(name), None)
    names = {text: places.get(normalise(text), text) for text in set(labels)}
    return [names[text] for text in labels]


def _as_array(y: pyarrow.Table, *, as_text: bool) -> NDArray[Any]:
    """Return a table of labels as numbers, with NaN for a gap, or else as text."""
    texts = np.array([frames.cells_of(y, place) for place in range(y.num_columns)], str).T
    values = {t: np.nan if cells.is_missing(t) else cells.number(t) for t in set(texts.flat)}
    if y.num_columns > 1:
        values = {t: synonyms.as_flag(t) if v is None else v for t, v in values.items()}
    if not as_text and None not in values.values():
        texts = np.vectorize(values.__getitem__, [np.float64])(texts)
    return texts[:, 0] if y.num_columns == 1 else texts
