"""A table, as the study describes it: first what its cells mean, then as rows for a network."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from secure_fed.data.columns import Amounts, ColumnReader, Levels
from secure_fed.data.features import features_of, values_of
from secure_fed.data.headings import ROW_NAME
from secure_fed.data.labels import LabelReader
from secure_fed.data.rows import Labels, Rows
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
        self.file, self._data = TableFile(path, data.encoding), data
        self.cells = ColumnReader(self.file, [n for n, c in data.columns.items() if c.range])
        self._labels = LabelReader(self.file, data, labels)
        self._id = next(filter(self.file.__contains__, (data.id or "", ROW_NAME)), None)

    def chunks(self, *more: str) -> Iterator[Chunk]:
        names = [*self._data.columns, *self._labels.columns, self._id, self._data.patient, *more]
        return self.file.chunks([name for name in names if name is not None])

    def records(self, chunk: Chunk) -> Records:
        data = self._data
        columns = {name: self.cells.column(chunk, name, c) for name, c in data.columns.items()}
        return Records(
            columns,
            self._labels.read(chunk),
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
        columns = ((piece.columns[name], data.columns[name]) for name in sorted(data.columns))
        x = np.concatenate(
            [features_of(c, own) if data.scaled else values_of(c) for c, own in columns], 1
        )
        yield Rows(torch.from_numpy(x), piece.y, tuple(piece.names), piece.patients, piece.tally())
