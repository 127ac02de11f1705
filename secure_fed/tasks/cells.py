"""How the entries of a score table are merged into cells that each hold enough patients.

The sites first test some fixed regions of the table, all in one sum. The verdicts then decide the
cells, which never overlap. A cell needs no test of its own if it contains a region that passed.
An entry is named by its index in the flattened table.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from collections.abc import Hashable

    from numpy.typing import NDArray

    from secure_fed.tasks.score_table import ScoreTable

    Entries = NDArray[np.intp]
    Floats = NDArray[np.float64]
    Verdicts = Mapping[Hashable, bool]

WITHHELD = -1
_MOST_CLASSES_BY_CALL = 32  # with more, errors are not told apart by the class that was called


@dataclass(frozen=True)
class Region:
    """Some entries of a table, whose patients are counted for a test.

    Attributes:
        entries: A row is in the region if it adds to any of these.
        may_be_empty: Whether the region also passes with no patient. Its failure then shows that
            it has some, so a narrow region must not have this.
        from_any_sites: Whether the test is of patients alone. Such a region is no ground for a
            cell, and only shows where a cell's rows lie.
        is_outside: Whether the region instead has the rows that add to none of the entries.
    """

    entries: Entries
    may_be_empty: bool = False
    from_any_sites: bool = False
    is_outside: bool = False


@dataclass(frozen=True)
class Merging:
    """The cells of a table. The sites send each cell's total in the place of its first entry.

    Attributes:
        first: For each entry, the first entry of its cell, or `WITHHELD`.
        shares: For each entry, a guess at its share of its cell's total.
    """

    first: Entries
    shares: Floats

    @classmethod
    def of(cls, size: int, cells: Iterable[tuple[Entries, Floats | None]]) -> Merging:
        """Build it from each cell's entries and their weights. Other entries are withheld."""
        first, shares = np.full(size, WITHHELD), np.zeros(size)
        for entries, weights in cells:
            first[entries] = entries.min()
            shares[entries] = 1 / len(entries) if weights is None else weights / weights.sum()
        return cls(first, shares)

    @classmethod
    def none(cls, size: int) -> Merging:
        """Return the merging in which each entry is a cell."""
        return cls(np.arange(size), np.ones(size))

    @property
    def is_whole(self) -> bool:
        """Whether each entry is a cell."""
        return bool((self.first == np.arange(len(self.first))).all())

    def gathered(self, values: Floats) -> Floats:
        """Return a flat table with each cell's total in its first entry, and zero elsewhere."""
        sent = self.first != WITHHELD
        return np.bincount(self.first[sent], values[sent], len(values)).astype(np.float64)

    def spread(self, totals: Floats) -> Floats:
        """Return a guess at the flat table, given what `gathered` returns."""
        return totals[self.first] * self.shares

    def settles(self, weights: NDArray[Any]) -> bool:
        """Return whether the cells' totals determine the sum of the entries with these weights."""
        flat = weights.ravel().astype(np.float64)
        gaps = np.where(self.first == WITHHELD, flat, flat - flat[self.first])
        return bool(np.abs(gaps).max() <= 1e-9 * np.abs(flat).max())


class Cells(ABC):
    """A rule by which a table of `size` entries is tested and merged."""

    size: int
    needs = "a part of the table"  # as in "a class has fewer than 10 held-out patients"

    @property
    @abstractmethod
    def regions(self) -> Mapping[Hashable, Region]:
        """The regions to test, each under a key of the rule's own."""

    @abstractmethod
    def merge(self, passed: Verdicts) -> Merging | None:
        """Return the cells, given each region's verdict, or None if none can be released."""

    def details(self, table: ScoreTable, merging: Merging, guess: Floats) -> list[dict[str, Any]]:
        """Return the tables and curves that merged cells show, as fields of `Scores`.

        There is one set of fields, or one for each of `Scores.by_label`.
        """
        return [{}]


@dataclass(frozen=True)
class WholeTable(Cells):
    """Release the table if each entry is empty or has enough patients, and otherwise nothing."""

    size: int

    @cached_property
    def regions(self) -> Mapping[Hashable, Region]:
        return {entry: Region(np.array([entry]), may_be_empty=True) for entry in range(self.size)}

    def merge(self, passed: Verdicts) -> Merging | None:
        return Merging.none(self.size) if all(passed.values()) else None


@dataclass(frozen=True)
class ConfusionCells(Cells):
    """Split a confusion matrix by true class, then into right and wrong, then by the class called.

    The number of right calls is known from each round's totals. Taking the released right calls
    from it leaves those of the classes that were not split, so these include one that could be.
    """

    classes: int
    needs = "every class"

    @property
    def size(self) -> int:  # type: ignore[override]
        return self.classes**2

    def _line(self, true: int) -> Entries:
        return true * self.classes + np.arange(self.classes)

    @cached_property
    def regions(self) -> Mapping[Hashable, Region]:
        regions: dict[Hashable, Region] = {}
        for true in range(self.classes):
            line = self._line(true)
            regions[true] = Region(line)
            regions[true, "wrong"] = Region(np.delete(line, true))
            for called in range(self.classes) if self.classes <= _MOST_CLASSES_BY_CALL else [true]:
                regions[true, called] = Region(line[[called]])
        return regions

    def merge(self, passed: Verdicts) -> Merging | None:
        large = [true for true in range(self.classes) if passed[true]]
        if not large:
            return None
        split = [true for true in large if passed[true, true] and passed[true, "wrong"]]
        held_back = split[-1:] if len(split) < self.classes else []
        cells = {true: [self._line(true)] for true in large}
        cells |= {true: list(self._parts(true, passed)) for true in split if true not in held_back}
        host = (held_back or large)[-1]  # the small classes share its cell
        small = (self._line(true) for true in range(self.classes) if not passed[true])
        cells[host][0] = np.concatenate([cells[host][0], *small])
        return Merging.of(self.size, ((cell, None) for own in cells.values() for cell in own))

    def _parts(self, true: int, passed: Verdicts) -> Iterator[Entries]:
        line, others = self._line(true), [c for c in range(self.classes) if c != true]
        alone = [called for called in others if passed.get((true, called))][:-1]
        yield from (line[[called]] for called in (true, *alone))
        yield np.delete(line, [true, *alone])

    def details(self, table: ScoreTable, merging: Merging, guess: Floats) -> list[dict[str, Any]]:
        shape = self.classes, self.classes
        first, counts = merging.first.reshape(shape), guess.reshape(shape)
        sizes = np.bincount(merging.first)[first]
        is_alone = sizes == 1
        # A line's total is known if the cells in it have no entry in another line.
        is_closed = (
            np.array([(first[n] == cell).sum() for cell in own]) == sizes[n, places]
            for n, (own, places) in enumerate(np.unique(line, return_index=True) for line in first)
        )
        rows = [
            round(c.sum()) if ok.all() else None for c, ok in zip(counts, is_closed, strict=True)
        ]
        known = np.where(is_alone, counts.round().astype(int).astype(object), None).tolist()  # type: ignore[call-overload]
        return [{"class_rows": rows, "partial_confusion": known if is_alone.any() else None}]
