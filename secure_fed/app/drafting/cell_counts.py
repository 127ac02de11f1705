"""Count the rows that have each of some distinct cells."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import compress

import numpy as np
from numpy.typing import ArrayLike

from secure_fed.app.drafting.number_counts import Counts


class CellCounts(Mapping[str, int]):
    """Distinct `texts` in order, with their `counts`.

    It is indexed only when a text is first looked up, since a column may have a million.
    """

    def __init__(self, texts: list[str], counts: Counts) -> None:
        self.texts, self.counts = texts, counts

    def where(self, kept: ArrayLike) -> "CellCounts":
        """Return the texts whose flag is true."""
        mask = np.asarray(kept, bool)
        return CellCounts(list(compress(self.texts, mask.tolist())), self.counts[mask])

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
