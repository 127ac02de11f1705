"""A column of text that is held as its distinct cells, so that each is parsed only once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from typing import overload

import numpy as np
from numpy.typing import NDArray

from secure_fed.data.formats.packed import Indices, PackedTexts, concatenated, distinct_among, taken


class CodedCells(Sequence[str]):
    """A column's cells.

    Attributes:
        distinct: Each cell once, in the order in which the rows first have them.
        places: Each row's index in `distinct`.
    """

    def __init__(self, distinct: Sequence[str], places: Indices) -> None:
        self.distinct, self.places = distinct, places

    @classmethod
    def of(cls, column: Sequence[str]) -> "CodedCells":
        """Return the column in this form, which it may have already."""
        if isinstance(column, CodedCells):
            return column
        if isinstance(column, PackedTexts) and (found := distinct_among(column)):
            return cls(*found)
        numbering = Numbering()
        places = numbering.of(column)
        return cls(numbering.texts, places)

    def where(self, kept: NDArray[np.bool_]) -> "CodedCells":
        """Return the rows whose flag is true."""
        used, places = first_seen(self.places[kept])
        return CodedCells(taken(self.distinct, used), places)

    def counts(self) -> Indices:
        """Return the number of rows that have each of the distinct cells."""
        return np.bincount(self.places, minlength=len(self.distinct))

    def __len__(self) -> int:
        return len(self.places)

    def __iter__(self) -> Iterator[str]:
        return iter(taken(self.distinct, self.places))

    def __contains__(self, text: object) -> bool:
        return text in self.distinct

    @overload
    def __getitem__(self, rows: int) -> str: ...
    @overload
    def __getitem__(self, rows: slice) -> list[str]: ...
    def __getitem__(self, rows: int | slice) -> str | list[str]:
        if isinstance(rows, slice):
            return list(taken(self.distinct, self.places[rows]))
        return self.distinct[int(self.places[rows])]


class Numbering:
    """Numbers texts from 0 as they first occur, over any number of pieces of a column."""

    def __init__(self) -> None:
        self._numbers = defaultdict[str, int](count().__next__)

    def of(self, texts: Sequence[str]) -> Indices:
        """Return each text's number."""
        if isinstance(texts, CodedCells):
            return self.of(texts.distinct)[texts.places]
        return np.fromiter(map(self._numbers.__getitem__, texts), np.intp, len(texts))

    def __len__(self) -> int:
        return len(self._numbers)

    @property
    def texts(self) -> list[str]:
        """The texts so far, in the order of their numbers."""
        return list(self._numbers)


def merged(pieces: Sequence[Sequence[str]]) -> tuple[Sequence[str], list[Indices]]:
    """Return the pieces' distinct texts as they first occur, and each piece's places among them."""
    every = CodedCells.of(concatenated(pieces))
    return every.distinct, np.split(every.places, np.cumsum(list(map(len, pieces[:-1])), dtype=int))


def first_seen(codes: Indices) -> tuple[Indices, Indices]:
    """Return the distinct codes as they first occur, and each code's index among them."""
    if codes.max(initial=0) > 4 * len(codes):  # too sparse for a table
        distinct, dense = np.unique(codes, return_inverse=True)
        found, places = first_seen(dense)
        return distinct[found], places
    firsts = np.full(codes.max(initial=0) + 1, len(codes))
    np.minimum.at(firsts, codes, np.arange(len(codes)))
    found = codes[np.sort(firsts[firsts < len(codes)])]
    firsts[found] = np.arange(len(found))
    return found, firsts[codes]
