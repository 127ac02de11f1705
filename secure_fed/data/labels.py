"""A table's labels, for each task, laid out as `Rows.y` has them."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from secure_fed.data import cells
from secure_fed.data.columns import ColumnReader
from secure_fed.data.rows import UNLABELLED, Labels
from secure_fed.data.table_file import Chunk, TableFile
from secure_fed.schema.data_keys import Column, Data
from secure_fed.schema.spelling import normalise

_LARGEST = 1e15  # whole numbers are exact up to here, and sums of squares stay finite


def no_labels(data: Data, rows: int) -> Tensor:
    """`Rows.y` for rows that have none."""
    if data.task == "classification":
        return torch.full((rows,), UNLABELLED)
    shape = {"multilabel": (len(data.labels),), "survival": (2,)}.get(data.task, ())
    return torch.full((rows, *shape), torch.nan, dtype=torch.float64)


class LabelReader:
    """Reads `columns`, which are none if the labels are ignored, or optional and not there."""

    def __init__(self, file: TableFile, data: Data, labels: Labels) -> None:
        self._file, self._data, self._required = file, data, labels == "required"
        numbers = [name for name, column in data.columns.items() if column.range]
        self._cells = ColumnReader(file, numbers)
        is_there = labels == "optional" and all(name in file for name in data.label_columns)
        self.columns: Sequence[str] = data.label_columns if self._required or is_there else ()

    def read(self, chunk: Chunk) -> Tensor:
        """Raises `InputError` about the first cell that is no label of the study's task."""
        data, names = self._data, self.columns
        if not names:
            return no_labels(data, len(chunk.lines))
        y: NDArray[np.int64 | np.float64]
        if data.task == "classification":
            y = self._cells.labels(chunk, names[0], data.classes, required=self._required)
        elif data.task == "regression":
            y = self._numbers(chunk, names[0])
        elif data.task == "survival":
            y = self._follow_up(chunk, *names)
        else:
            y = np.stack([self._flags(chunk, name, required=False) for name in names], 1)
            blank = np.isnan(y).all(1) & self._required
            self._refuse(chunk, names[0], blank, "is no label, nor has the row another; remove it")
        return torch.from_numpy(y)

    def _follow_up(self, chunk: Chunk, time: str, event: str) -> NDArray[np.float64]:
        times = self._numbers(chunk, time)
        complaint = "is a negative time; correct it, or remove the row"
        self._refuse(chunk, time, times < 0, complaint)
        y = np.stack([times, self._flags(chunk, event, required=self._required)], 1)
        return np.where(np.isnan(y).any(1, keepdims=True), np.nan, y)

    def _flags(self, chunk: Chunk, name: str, *, required: bool) -> NDArray[np.float64]:
        classes, positive = self._data.classes, set(map(normalise, self._data.positive_classes))
        values = np.array([normalise(each) in positive for each in classes], np.float64)
        codes = self._cells.labels(chunk, name, classes, required=required)
        return np.where(codes == UNLABELLED, np.nan, values[codes])

    def _numbers(self, chunk: Chunk, name: str) -> NDArray[np.float64]:
        for text in dict.fromkeys(self._cells.texts(chunk, name)):
            if cells.number(text) is None and not cells.is_missing(text):
                complaint = "is not an exact number; correct it, or remove the row"
                raise self._file.error(chunk, name, text, complaint)
        values = self._cells.amounts(chunk, name, Column()).values
        complaint = "is no label; fill in or remove each such row"
        self._refuse(chunk, name, np.isnan(values) & self._required, complaint)
        self._refuse(chunk, name, abs(values) > _LARGEST, "is too large; correct it")
        return values

    def _refuse(self, chunk: Chunk, name: str, bad: NDArray[np.bool_], complaint: str) -> None:
        for row in np.flatnonzero(bad)[:1].tolist():
            alone = Chunk([chunk.lines[row]], {normalise(name): [chunk[name][row]]})
            raise self._file.error(alone, name, chunk[name][row], complaint)
