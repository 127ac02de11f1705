"""Each task's labels, from a table or as numbers, laid out as `Rows.y` has them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from secure_fed.data.columns import ColumnReader
from secure_fed.data.rows import COMPETING, UNLABELLED, Labels
from secure_fed.data.table_file import Chunk, TableFile
from secure_fed.data.tally import FEW_OUTSIDE
from secure_fed.errors import InputError
from secure_fed.study.keys.data_keys import Column, Data
from secure_fed.study.keys.spelling import category_key, listing, normalise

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
        self._file, self._data = file, data
        numbers = [name for name, column in data.columns.items() if column.range]
        self._cells = ColumnReader(file, numbers)
        is_there = labels == "optional" and all(name in file for name in data.label_columns)
        self.columns: Sequence[str] = data.label_columns if labels == "required" or is_there else ()

    def read(self, chunk: Chunk) -> Tensor:
        """A row with no outcome is unlabelled. A cell that is no label raises `InputError`."""
        data, names = self._data, self.columns
        if not names:
            return no_labels(data, len(chunk.lines))
        y: NDArray[np.int64 | np.float64]
        if data.task == "classification":
            y = self._classes(chunk, names[0])
        elif data.task == "regression":
            y = self._numbers(chunk, names[0])
        elif data.task == "survival":
            y = self._follow_up(chunk, *names)
        else:
            y = np.stack([self._flags(chunk, name) for name in names], 1)
        return torch.from_numpy(y)

    def _classes(self, chunk: Chunk, name: str) -> NDArray[np.int64]:
        data = self._data
        return self._cells.labels(chunk, name, data.classes, data.missing_in_label(name))

    def _follow_up(self, chunk: Chunk, time: str, event: str) -> NDArray[np.float64]:
        times = self._numbers(chunk, time)
        complaint = f"is a negative time; correct it, or list it in data.label_missing.{time}"
        self._refuse(chunk, time, times < 0, complaint)
        y = np.stack([times, self._flags(chunk, event)], 1)
        return np.where(np.isnan(y).any(1, keepdims=True), np.nan, y)

    def _flags(self, chunk: Chunk, name: str) -> NDArray[np.float64]:
        data = self._data
        meaning = dict.fromkeys(
            map(category_key, data.competing), 0.0 if data.scaled else COMPETING
        )
        meaning |= dict.fromkeys(map(category_key, data.positive_classes), 1.0)
        values = np.array([meaning.get(category_key(each), 0.0) for each in data.classes])
        codes = self._classes(chunk, name)
        return np.where(codes == UNLABELLED, np.nan, values[codes])

    def _numbers(self, chunk: Chunk, name: str) -> NDArray[np.float64]:
        column = Column(missing=self._data.missing_in_label(name))
        found = self._cells.amounts(chunk, name, column, key=f"data.label_missing.{name}")
        complaint = "is not an exact number; correct it, or remove the row"
        self._refuse(chunk, name, found.censored != 0, complaint)
        self._refuse(chunk, name, abs(found.values) > _LARGEST, "is too large; correct it")
        return found.values

    def _refuse(self, chunk: Chunk, name: str, bad: NDArray[np.bool_], complaint: str) -> None:
        for row in np.flatnonzero(bad)[:1].tolist():
            alone = Chunk([chunk.lines[row]], {normalise(name): [chunk[name][row]]})
            raise self._file.error(alone, name, chunk[name][row], complaint)


def given_labels(given: Any, rows: int, at: str, data: Data, labels: Labels) -> Tensor:
    """`Rows.y` from numbers that are laid out as it is, for any task but classification."""
    blank = no_labels(data, rows)
    if labels == "ignored" or (given is None and labels == "optional"):
        return blank
    try:
        y = torch.as_tensor(np.asarray(given, np.float64)).reshape(blank.shape)
    except (TypeError, ValueError, RuntimeError):
        y = torch.full_like(blank, torch.inf)
    flat = y.view(rows, -1)
    unknown = flat.isnan().all(1) if data.task == "multilabel" else flat.isnan().any(1)
    flags = {"multilabel": flat, "survival": flat[:, 1:]}.get(data.task, flat[:, :0])
    is_bad = (flat.abs() > _LARGEST).any() or ((flags != 0) & (flags != 1) & ~flags.isnan()).any()
    if (
        is_bad
        or (data.task == "survival" and (flat[:, 0] < 0).any())
        or (labels == "required" and unknown.any())
    ):
        wanted = {
            "multilabel": f"{len(data.labels)} values, each 0, 1 or NaN",
            "regression": "one finite number",
            "survival": "a time that is not negative, and then 1 for the event or 0 for censoring",
        }
        raise InputError(f"{at} lacks a label for {data.task}; give each row {wanted[data.task]}")
    return flat.masked_fill(unknown[:, None], torch.nan).view_as(blank)


def label_misfits(data: Data, y: Tensor) -> Iterator[str]:
    """A warning for each sign that a network cannot learn these labels as the study has them."""
    if data.label_range:
        low, high = data.label_range
        outside, width = int(((y < low) | (y > high)).sum()), high - low
        if outside > FEW_OUTSIDE or ((y < low - width) | (y > high + width)).any():
            yield (
                f"{outside} labels are outside data.label_range; check their units, and that "
                "none is a code for missing"
            )
    if data.task == "survival":
        late = int((y[:, 1] == 1).sum()) - _events_in_bins(data, y)
        if late:
            yield f"{late} events come after the last of data.time_bins, and count as censored"
        if not (y[:, 1] == 1).any():
            yield f"no row has the event, {listing(data.positive_classes)}; check data.positive"


def require_events(data: Data, labels: Sequence[Tensor]) -> None:
    """Raises `InputError` if none of these labels of survival is an event within the time bins."""
    if not any(_events_in_bins(data, y) for y in labels):
        raise InputError(
            f"the sites have no events in {data.label or 'the label'!r} up to the time "
            f"{data.time_bins[-1]:g}; check data.positive and data.time_bins"
        )


def _events_in_bins(data: Data, y: Tensor) -> int:
    return int((y[y[:, 0] <= data.time_bins[-1], 1] == 1).sum())
