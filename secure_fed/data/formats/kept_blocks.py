"""Keep a file's cells once they are read, for a job that goes through them several times."""

from collections.abc import Iterator, Sequence

import numpy as np

from secure_fed.data.formats.coded import CodedCells
from secure_fed.data.formats.grid import Grid
from secure_fed.data.formats.source import Block


class KeptBlocks:
    """Gives a grid's blocks as it does. A column that was read to its end is not read again."""

    def __init__(self, grid: Grid) -> None:
        self._grid, self._lines = grid, list[Sequence[int]]()
        self._columns: dict[int, list[CodedCells]] = {}

    def blocks(self, places: Sequence[int]) -> Iterator[Block]:
        if self._columns and self._columns.keys() >= set(places):
            for block, lines in enumerate(self._lines):
                yield lines, [_stored_as(np.intp, self._columns[p][block]) for p in places]
            return
        numbers, columns = [], {place: list[CodedCells]() for place in places}
        for lines, read in self._grid.blocks(places):
            coded = dict(zip(places, map(CodedCells.of, read), strict=True))
            numbers.append(lines)
            for place, own in coded.items():
                columns[place].append(_stored_as(np.min_scalar_type(len(own.distinct)).type, own))
            yield lines, [coded[place] for place in places]
        self._lines, self._columns = numbers, self._columns | columns


def _stored_as(kind: type, column: CodedCells) -> CodedCells:
    return CodedCells(column.distinct, column.places.astype(kind))
