"""Read a table as the study describes it: first as parsed records, then as rows of features."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secure_fed.data.columns import Amounts, ColumnReader, Levels
from secure_fed.data.features import features_of, plain_values
from secure_fed.data.headings import ROW_NAME
from secure_fed.data.labels import LabelCells, LabelReader
from secure_fed.data.read_counts import ReadCounts
from secure_fed.data.rows import ArrayRows, Labels, Rows, is_labelled
from secure_fed.data.table_file import Chunk, TableFile
from secure_fed.errors import InputError
from secure_fed.expressions.nodes import Node
from secure_fed.expressions.operations import evaluate
from secure_fed.study.keys.data_keys import Data

_MANY_BLANK = 0.2  # of the rows


@dataclass(frozen=True, repr=False)
class Records:
    """Some rows of a table, before any scaling. `y`, `names` and `patients` are as in `Rows`."""

    columns: Mapping[str, Amounts | Levels]
    y: NDArray[Any]
    names: Sequence[str]
    patients: NDArray[Any] | None
    unlabelled: int = 0  # the rows that were left out since the last piece, for lack of an outcome
    layout: str = ""  # as `TableFile.describe` gives it

    def tally(self) -> ReadCounts:
        columns = {name: column.tally() for name, column in self.columns.items()}
        return ReadCounts(len(self.y), columns, unlabelled=self.unlabelled, layout=self.layout)


class RecordReader:
    """Reads the study's columns, label, identifier and patient from one file.

    Where labels are required, a row with no outcome is left out and counted.
    """

    def __init__(self, source: Path | TableFile, data: Data, labels: Labels) -> None:
        self.file = (
            source.reopened(data) if isinstance(source, TableFile) else TableFile.of(source, data)
        )
        self._data = data
        self._labels, self._needs_labels = (
            LabelReader(self.file, data, labels),
            labels == "required",
        )
        is_strict = self._needs_labels and not data.scaled
        self.cells = ColumnReader(self.file, data, refuses_unlisted=is_strict)
        self._id = next(filter(self.file.__contains__, (data.id or "", ROW_NAME)), None)
        self._unlabelled = 0

    def chunks(self, *more: str) -> Iterator[Chunk]:
        """Yield the study's columns, and `more`, as text."""
        names = [*self._data.columns, *self._labels.columns, self._id, self._data.patient, *more]
        chunks = self.file.chunks([name for name in names if name is not None])
        return (
            self._with_outcomes(chunks) if self._needs_labels and self._labels.columns else chunks
        )

    def _with_outcomes(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Yield the labelled rows, one chunk late, so that the last tally has all dropped rows."""
        waiting, rows, blank, outcomes = None, 0, 0, set[float]()
        for chunk in chunks:
            y = self._labels.read(chunk)
            kept = is_labelled(y)
            rows, blank = rows + len(y), blank + int((~kept).sum())
            if len(outcomes) < 2:
                outcomes.update(y[kept].reshape(-1, y[0].size)[:, -1].tolist())
            kept |= self._data.is_read_whole
            self._unlabelled += int((~kept).sum())
            if kept.any():
                if waiting:
                    yield waiting
                waiting = chunk.where(kept)
        where = f"{self.file.path}, column {self._labels.columns[-1]!r:.60}"
        if waiting is None:
            raise InputError(f"{where} has no outcome in any row; fill it in")
        if len(outcomes) == 1 and blank > max(_MANY_BLANK * rows, 10) and self._data.label:
            raise InputError(
                f"{where} has one value, and is blank in {blank:,} rows, which would be left out; "
                "if a blank means the other outcome, fill it in, and otherwise remove those rows"
            )
        yield waiting

    def outcomes(self, chunk: Chunk) -> dict[str, NDArray[np.float64]]:
        """Return each label column's numbers or places of classes, with NaN for what it lacks."""
        data, found = self._data, {}
        cells = LabelCells(self._labels.columns, data, self.file, self.cells, chunk)
        for name in data.label_columns:
            if name not in cells.columns:
                found[name] = np.full(len(chunk.lines), np.nan)
            elif name == data.time or data.label_range:
                found[name] = cells.numbers(name)
            else:
                codes = cells.classes(name)
                found[name] = np.where(codes < 0, np.nan, codes)
        return found

    def meeting(self, chunk: Chunk, condition: Node) -> Chunk:
        """Return the rows of one of the `chunks` that meet a condition on their own values."""
        data, values = self._data, self.outcomes(chunk)
        for name in data.columns.keys() & condition.columns:
            column = self.cells.column(chunk, name, data.columns[name])
            values[name] = plain_values(column)
        return chunk.where(evaluate(condition, values) == 1)

    def records(self, chunk: Chunk) -> Records:
        """Parse one of the `chunks`."""
        data, unlabelled, self._unlabelled = self._data, self._unlabelled, 0
        columns = {name: self.cells.column(chunk, name, c) for name, c in data.columns.items()}
        return Records(
            columns,
            self._labels.read(chunk),
            chunk[self._id] if self._id else (),
            self.cells.patients(chunk, data.patient) if data.patient else None,
            unlabelled,
            self.file.describe(),
        )


def read_records(path: Path, data: Data, labels: Labels) -> Iterator[Records]:
    """Yield a table's parsed rows in order, a piece at a time."""
    reader = RecordReader(path, data, labels)
    return map(reader.records, reader.chunks())


def read_table(
    source: Path | TableFile, data: Data, labels: Labels, *, private: bool = False
) -> Iterator[ArrayRows]:
    """Yield a table's rows as features, with the columns in the order of their names.

    If `private`, it is no error that no row meets `where`, since a refusal would tell of the rows.
    """
    reader, is_empty = RecordReader(source, data, labels), True
    for whole in reader.chunks():
        chunk = reader.meeting(whole, data.where) if data.where else whole
        if not (chunk.lines or private):
            continue
        piece, is_empty = reader.records(chunk), False
        parts = [features_of(piece.columns[name], name, data) for name in sorted(data.columns)]
        if data.is_read_whole:
            parts += [values[:, None] for values in reader.outcomes(chunk).values()]
        x = np.concatenate(parts, 1)
        yield Rows(x, piece.y, tuple(piece.names), piece.patients, piece.tally())
    if is_empty:
        raise InputError(
            f"no row of {reader.file.path} meets where; widen it, or leave this file out"
        )
