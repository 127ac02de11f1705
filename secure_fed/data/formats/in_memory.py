"""Read a table that is in memory."""

from collections.abc import Iterator, Sequence

from pyarrow import types

from secure_fed.data import cells
from secure_fed.data.formats.columnar import Columnar
from secure_fed.data.formats.parquet import texts_of
from secure_fed.data.formats.source import CELLS_AT_A_TIME, Block
from secure_fed.data.memory_file import MemoryFile


class MemoryTable(Columnar):
    """The table of a `MemoryFile`. Its rows are numbered from 0, as Python's are."""

    def __init__(self, file: MemoryFile) -> None:
        assert file.table is not None
        self._table, self._keeps_every_row = file.table, file.keeps_every_row
        super().__init__(file, [name.strip() for name in file.table.column_names])

    def blocks(self, places: Sequence[int]) -> Iterator[Block]:
        return self._all_rows(places) if self._keeps_every_row else super().blocks(places)

    def _all_rows(self, places: Sequence[int]) -> Iterator[Block]:
        size = max(1, CELLS_AT_A_TIME // max(1, len(places)))
        for start in range(0, len(self._table), size):
            rows = range(len(self._table))[start : start + size]
            parts = (self._table.column(n).slice(start, size).combine_chunks() for n in places)
            nested = [cells.NESTED] * len(rows)
            yield rows, [nested if types.is_nested(p.type) else texts_of(p) for p in parts]
