"""Count the rows that have each of a column's numbers."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.int64]
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class NumberCounts:
    """A column's distinct numbers in ascending order, and the rows that have each."""

    values: Floats
    counts: Counts

    @classmethod
    def of(cls, values: Floats, counts: Counts | None = None) -> "NumberCounts":
        """Count numbers that may repeat, each for one row or for its `counts`. NaN is left out."""
        is_known = ~np.isnan(values)
        distinct, places = np.unique(values[is_known], return_inverse=True)
        rows = np.bincount(places, None if counts is None else counts[is_known], len(distinct))
        return cls(distinct, rows.astype(np.int64))

    def without(self, values: Collection[float]) -> "NumberCounts":
        """Return the counts of all other numbers."""
        kept = ~np.isin(self.values, list(values))
        return NumberCounts(self.values[kept], self.counts[kept])

    @property
    def low(self) -> float:
        return float(self.values[0])

    @property
    def high(self) -> float:
        return float(self.values[-1])

    @property
    def is_whole(self) -> bool:
        return bool((self.values == np.floor(self.values)).all())

    def total(self) -> int:
        """Return the number of rows."""
        return int(self.counts.sum())

    def rows_with(self, value: float) -> int:
        """Return the number of rows that have this number."""
        place = int(np.searchsorted(self.values, value))
        return int(self.counts[place]) if place < len(self) and self.values[place] == value else 0

    def __len__(self) -> int:
        return len(self.values)
