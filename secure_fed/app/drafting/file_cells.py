"""Count one file's cells in one column, a chunk at a time."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from secure_fed.app.drafting.cell_counts import CellCounts
from secure_fed.app.drafting.number_counts import Counts
from secure_fed.data.formats.coded import CodedCells, Numbering, first_seen
from secure_fed.data.formats.packed import Indices, PackedTexts

_LABEL_BITS = 32  # a pair's code is its cell's number, and then these bits for its label's
_LEAST_MERGED = 2**20  # distinct cells


class FileCells:
    """One file's part of a column: its value labels, and its counts of cells and (cell, label)."""

    def __init__(self, labels: Mapping[str, str]) -> None:
        self.labels, self._numbering = labels, Numbering()
        self._counts: Counts = np.zeros(0, np.int64)
        self._pairs: Indices = np.zeros(0, np.intp)
        self._pair_counts: Counts = np.zeros(0, np.int64)
        self._pieces: list[CellCounts] = []  # replace the numbering, from the first packed chunk on

    def add(self, column: CodedCells) -> None:
        """Count some more rows."""
        if not self._pieces and not isinstance(column.distinct, PackedTexts):
            self._numbered(column)
            return
        self._pieces = [*self._so_far(), CellCounts(column.distinct, column.counts())]
        if sum(map(len, self._pieces)) > max(_LEAST_MERGED, 4 * len(self._pieces[0])):
            self._pieces = [CellCounts.sum_of(self._pieces)[0]]

    def _so_far(self) -> list[CellCounts]:
        return self._pieces or [CellCounts(self._numbering.texts, self._counts)]

    def _numbered(self, column: CodedCells) -> Indices:
        """Count some more rows, and return the numbers that their distinct cells have here."""
        if self._pieces or isinstance(column.distinct, PackedTexts):
            own = CellCounts(column.distinct, column.counts())
            total, places = CellCounts.sum_of([*self._so_far(), own])
            self._pieces = [total]
            return places[-1]
        numbers = self._numbering.of(column.distinct)
        self._counts = np.pad(self._counts, (0, len(self._numbering) - len(self._counts)))
        self._counts[numbers] += column.counts()
        return numbers

    def add_pairs(self, column: CodedCells, label: CodedCells, label_numbers: Indices) -> None:
        """Count some more rows, and also their (cell, label).

        `label_numbers` are the places of the label's distinct cells in its own `cells`.
        """
        numbers = self._numbered(column)
        found, places = first_seen(column.places * len(label_numbers) + label.places)
        own, other = np.divmod(found, len(label_numbers))
        codes = numbers[own] << _LABEL_BITS | label_numbers[other]
        counts = np.concatenate([self._pair_counts, np.bincount(places)])
        self._pairs, places = first_seen(np.concatenate([self._pairs, codes]))
        self._pair_counts = np.bincount(places, counts).astype(np.int64)

    @property
    def pairs(self) -> int:
        """The number of distinct (cell, label) that were counted."""
        return len(self._pairs)

    def with_label(self) -> tuple[Indices, Indices, Counts]:
        """Return each pair's places in `cells` and in the label's `cells`, and its count."""
        own, other = np.divmod(self._pairs, 1 << _LABEL_BITS)
        return own, other, self._pair_counts

    @cached_property
    def cells(self) -> CellCounts:
        """The rows that have each cell, as the cells first occur. No more can be added."""
        pieces, self._numbering, self._pieces = self._so_far(), Numbering(), []
        return CellCounts.sum_of(pieces)[0] if pieces[1:] else pieces[0]
