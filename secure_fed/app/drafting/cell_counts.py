"""Count the rows that have each of some distinct cells."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from secure_fed.app.drafting.number_counts import Counts
from secure_fed.data.formats.coded import merged
from secure_fed.data.formats.packed import Indices, taken


class CellCounts(Mapping[str, int]):
    """Distinct `texts` in order, with their `counts`.

    It is indexed only when a text is first looked up, since a column may have a million.
    """

    def __init__(self, texts: Sequence[str], counts: Counts) -> None:
        self.texts, self.counts = texts, counts

    @classmethod
    def sum_of(cls, parts: Sequence["CellCounts"]) -> tuple["CellCounts", list[Indices]]:
        """Add up several counts. Also return the places that each part's texts have in the sum."""
        texts, places = merged([part.texts for part in parts])
        counts = np.zeros(len(texts), np.int64)
        for own, part in zip(places, parts, strict=True):
            counts[own] += part.counts
        return cls(texts, counts), places

    def where(self, kept: ArrayLike) -> "CellCounts":
        """Return the texts whose flag is true."""
        places = np.flatnonzero(kept)
        return CellCounts(taken(self.texts, places), self.counts[places])

    def total(self) -> int:
        """Return the number of rows."""
        return int(self.counts.sum())

    def pairs(self) -> Iterator[tuple[str, int]]:
        """Yield what `items` does, without looking anything up."""
        return zip(self.texts, self.counts.tolist(), strict=True)

    @cached_property
    def _by_text(self) -> dict[str, int]:
        return dict(self.pairs())

    def __getitem__(self, text: str) -> int:
        return self._by_text[text]

    def __iter__(self) -> Iterator[str]:
        return iter(self.texts)

    def __len__(self) -> int:
        return len(self.texts)
