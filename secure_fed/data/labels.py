"""Read labels from a table's cells or from arrays. The study's task says what they must be."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secure_fed.data.columns import ColumnReader
from secure_fed.data.rows import Labels
from secure_fed.data.table_file import Chunk, TableFile
from secure_fed.errors import InputError
from secure_fed.study.keys.data_keys import Column, Data
from secure_fed.study.keys.spelling import category_key, normalise
from secure_fed.tasks import task_of
from secure_fed.tasks.base import UNLABELLED

_LARGEST = 1e15  # whole numbers are exact up to here, and sums of squares stay finite


class LabelReader:
    """Reads a table's labels. `columns` is empty if they are ignored, or optional and absent."""

    def __init__(self, file: TableFile, data: Data, labels: Labels) -> None:
        self._file, self._data, self._cells = file, data, ColumnReader(file, data)
        is_there = labels == "optional" and all(name in file for name in data.label_columns)
        self.columns: Sequence[str] = data.label_columns if labels == "required" or is_there else ()

    def read(self, chunk: Chunk) -> NDArray[Any]:
        """Return the rows' labels, as in `Rows.y`. An invalid cell raises `InputError`."""
        task = task_of(self._data)
        if not self.columns:
            return task.no_labels(len(chunk.lines))
        cells = LabelCells(self.columns, self._data, self._file, self._cells, chunk)
        return task.read_labels(cells)


@dataclass(frozen=True)
class LabelCells:
    """The cells of the label's `columns` in some rows, which a task reads by the column's name."""

    columns: Sequence[str]
    _data: Data
    _file: TableFile
    _reader: ColumnReader
    _chunk: Chunk

    def classes(self, name: str) -> NDArray[np.int64]:
        """Return each cell's place in `data.classes`, or `UNLABELLED`."""
        data = self._data
        return self._reader.labels(self._chunk, name, data.classes, data.missing_in_label(name))

    def flags(self, name: str, others: Mapping[str, float] | None = None) -> NDArray[np.float64]:
        """Return 1 for a positive class, NaN for no label, and else the value in `others` or 0."""
        meaning = {**(others or {}), **dict.fromkeys(self._data.positive_classes, 1.0)}
        meaning = {category_key(each): value for each, value in meaning.items()}
        values = np.array([meaning.get(category_key(each), 0.0) for each in self._data.classes])
        codes = self.classes(name)
        return np.where(codes == UNLABELLED, np.nan, values[codes])

    def numbers(self, name: str) -> NDArray[np.float64]:
        """Return each cell's exact number, or NaN."""
        column = Column(missing=self._data.missing_in_label(name))
        found = self._reader.amounts(self._chunk, name, column, key=f"data.label_missing.{name}")
        complaint = "is not an exact number; correct it, or remove the row"
        self.refuse(name, found.censored != 0, complaint)
        self.refuse(name, abs(found.values) > _LARGEST, "is too large; correct it")
        return found.values

    def refuse(self, name: str, bad: NDArray[np.bool_], complaint: str) -> None:
        """Raise `InputError` with the file, line and column of the first bad cell, if any."""
        chunk = self._chunk
        for row in np.flatnonzero(bad)[:1].tolist():
            alone = Chunk([chunk.lines[row]], {normalise(name): [chunk[name][row]]})
            raise self._file.error(alone, name, chunk[name][row], complaint)


def given_labels(given: Any, rows: int, at: str, data: Data, labels: Labels) -> NDArray[Any]:
    """Return `Rows.y` from numbers that are laid out as it is, for a task without classes."""
    task = task_of(data)
    blank = task.no_labels(rows)
    if labels == "ignored" or (given is None and labels == "optional"):
        return blank
    try:
        y = np.asarray(given, np.float64).reshape(blank.shape)
    except (TypeError, ValueError, RuntimeError):
        y = np.full_like(blank, np.inf)
    flat = y.reshape(rows, -1)
    unknown, is_bad = task.lacks_label(flat), (abs(flat) > _LARGEST).any()
    if is_bad or not task.accepts(flat) or (labels == "required" and unknown.any()):
        raise InputError(f"{at} lacks a label for {task.name}; give each row {task.label_form}")
    return np.where(unknown[:, None], np.nan, flat).reshape(blank.shape)
