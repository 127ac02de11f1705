"""The base of the formats in which a column can be read without the others."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import compress

import numpy as np

from secure_fed.data.formats.coded import CodedCells
from secure_fed.data.formats.source import Block, Source


class Columnar(Source):
    """A table that is stored by column. It drops the rows that are blank in every column."""

    @abstractmethod
    def _all_rows(self, places: Sequence[int]) -> Iterator[Block]:
        """Yield these columns of every row, blank or not. Each row has its own number."""

    def blocks(self, places: Sequence[int]) -> Iterator[Block]:
        for lines, columns in self._all_rows(places):
            if _blank((lines, columns)):  # only now do the other columns matter
                kept = [line not in self._blank_lines for line in lines]
                lines = list(compress(lines, kept))
                columns = [list(compress(column, kept)) for column in columns]
            if lines:
                yield lines, columns

    @cached_property
    def _blank_lines(self) -> frozenset[int]:
        names = Counter(self.header)
        places = [place for place, name in enumerate(self.header) if names[name] == 1]
        return frozenset(line for block in self._all_rows(places) for line in _blank(block))


def _blank(block: Block) -> list[int]:
    lines, columns = block
    rows = np.arange(len(lines))
    for column in map(CodedCells.of, columns):
        is_blank = np.array([not text.strip() for text in column.distinct], bool)
        if not len(rows := rows[is_blank[column.places[rows]]]):
            break
    return [lines[row] for row in rows.tolist()]
