"""A table, as the study describes it: first what its cells mean, then as rows for a network."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from secure_fed.data.columns import Amounts, ColumnReader, Levels
from secure_fed.data.features import features_of
from secure_fed.data.headings import ROW_NAME
from secure_fed.data.rows import UNLABELLED, Labels, Rows
from secure_fed.data.table_file import Chunk, TableFile
from secure_fed.data.tally import Tally
from secure_fed.schema.data_keys import Data


@dataclass(frozen=True)
class Records:
    """Some rows of a table, before any scaling. `y`, `names` and `patients` are as in `Rows`."""

    columns: Mapping[str, Amounts | Levels]
    y: Tensor
    names: Sequence[str]
    patients: Tensor | None

    def tally(self) -> Tally:
        return Tally(len(self.y), {name: column.tally() for name, column in self.columns.items()})


class RecordReader:
    """The study's columns, label, identifier and patient, from one file."""

    def __init__(self, path: Path, data: Data, labels: Labels) -> None:
        self.file, self._data, self._labels = TableFile(path, data.encoding), data, labels
        self.cells = ColumnReader(self.file, [n for n, c in data.columns.items() if c.range])
        is_there = labels == "optional" and (data.label or "") in self.file
        self._label = data.label if labels == "required" or is_there else None
        self._id = next(filter(self.file.__contains__, (data.id or "", ROW_NAME)), None)

    def chunks(self, *more: str) -> Iterator[Chunk]:
        names = [*self._data.columns, self._label, self._id, self._data.patient, *more]
        return self.file.chunks([name for name in names if name is not None])

    def records(self, chunk: Chunk) -> Records:
        data = self._data
        columns = {name: self.cells.column(chunk, name, c) for name, c in data.columns.items()}
        y = np.full(len(chunk.lines), UNLABELLED)
        if self._label is not None:
            required = self._labels == "required"
            y = self.cells.labels(chunk, self._label, data.classes, required=required)
        return Records(
            columns,
            torch.from_numpy(y),
            chunk[self._id] if self._id else (),
            self.cells.patients(chunk, data.patient) if data.patient else None,
        )


def read_records(path: Path, data: Data, labels: Labels) -> Iterator[Records]:
    """Every row, in order, a piece at a time."""
    reader = RecordReader(path, data, labels)
    return map(reader.records, reader.chunks())


def read_table(path: Path, data: Data, labels: Labels) -> Iterator[Rows]:
    """The same as features, with the columns in name order."""
    for piece in read_records(path, data, labels):
        x = np.concatenate([features_of(piece.columns[name]) for name in sorted(data.columns)], 1)
        yield Rows(torch.from_numpy(x), piece.y, tuple(piece.names), piece.patients, piece.tally())
