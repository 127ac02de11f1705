"""Merge bins of predicted risk, and of follow-up time, into cells that each hold enough patients.

Each outcome is binned by itself, along a fixed tree that halves the bins again and again. A span is
cut only if both halves passed, and what is left over goes to the nearest cell.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from secure_fed.scores import classes, concordance
from secure_fed.tasks.cells import WITHHELD, Cells, Merging, Region

if TYPE_CHECKING:
    from collections.abc import Callable, Hashable

    from numpy.typing import NDArray

    from secure_fed.tasks.cells import Entries, Floats, Verdicts
    from secure_fed.tasks.score_table import ScoreTable

Box = tuple[range, range]  # bins of risk, and slots of time
Tree = dict[range, tuple[range, ...]]  # each span's halves, or nothing for a leaf

_DEPTHS_WITH_TIME = 5, 3  # every pair of spans is tested, so these trees are kept shallow
_FADING = 0.35  # a guess fades by 1/e over this share of the width of the region that passed
_LEAST_CELLS_OF_CURVES = 12


@dataclass(frozen=True)
class RiskCells(Cells):
    """The rule for a table whose axes are the label, the time, the outcome (0 or 1) and the risk.

    Attributes:
        risks: The number of bins of risk.
        times: The number of slots of time.
        labels: The number of labels, if there are several and a row may lack some.
        first_cuts: The bins before which the tree cuts first, such as that of a threshold.
        shared_cut: A cut that is made for both outcomes or for neither. The number of right calls
            is known, so the calls of one outcome would give away those of the other.
    """

    risks: int
    times: int = 1
    labels: int = 0
    first_cuts: tuple[int, ...] = ()
    shared_cut: int | None = None
    needs = "one of the outcomes"

    @property
    def size(self) -> int:  # type: ignore[override]
        return self._entries.size

    @cached_property
    def _entries(self) -> Entries:
        """The entries, as (label, outcome, risk, time)."""
        shape = self.labels or 1, self.times, 2, self.risks
        return np.arange(np.prod(shape)).reshape(shape).transpose(0, 2, 3, 1)

    @cached_property
    def _trees(self) -> tuple[Tree, Tree]:
        of_risk, of_time = _DEPTHS_WITH_TIME if self.times > 1 else (self.risks, 0)
        return _tree(range(self.risks), of_risk, self.first_cuts), _tree(range(self.times), of_time)

    @cached_property
    def regions(self) -> Mapping[Hashable, Region]:
        regions: dict[Hashable, Region] = {}
        for label, both in enumerate(self._entries):
            if self.labels:  # the rows that lack the label can be counted by subtraction
                regions[label] = Region(both.ravel(), may_be_empty=True, is_outside=True)
            for outcome, own in enumerate(both):
                regions[label, outcome] = Region(own.ravel(), may_be_empty=True)
                for box in product(*self._trees):
                    entries = _within(own, box)
                    regions[label, outcome, box, False] = Region(entries)
                    regions[label, outcome, box, True] = Region(entries, from_any_sites=True)
        return regions

    def merge(self, passed: Verdicts) -> Merging | None:
        cells = []
        for label, both in enumerate(self._entries):
            if passed.get(label, True) and passed[label, 0] and passed[label, 1]:
                for outcome, own in enumerate(self._with_shared_cut(passed, label)):
                    density = self._density(passed, label, outcome)
                    cells += [(_within(both[outcome], box), _within(density, box)) for box in own]
        return Merging.of(self.size, cells) if cells else None

    def _with_shared_cut(self, passed: Verdicts, label: int) -> list[list[Box]]:
        """Return each outcome's cells."""
        found = [[cell for cell, _ in self._cells(passed, label, n, False)] for n in (0, 1)]
        starts = [[risk.start for risk, _ in own] for own in found]
        if self.shared_cut and sum(self.shared_cut in own for own in starts) == 1:
            outcome = int(self.shared_cut in starts[1])
            own, at = found[outcome], starts[outcome].index(self.shared_cut)
            (low, time), (high, _) = own[at - 1 : at + 1]
            own[at - 1 : at + 1] = [(range(low.start, high.stop), time)]
        return found

    def _density(self, passed: Verdicts, label: int, outcome: int) -> Floats:
        """Guess where the rows lie: about as many in each of the narrowest regions that passed."""
        density = np.zeros((self.risks, self.times))
        for cell, core in self._cells(passed, label, outcome, True):
            weights = np.outer(*map(_fading, core, cell))
            density[np.ix_(*cell)] = weights / weights.sum()
        return density

    def _cells(
        self, passed: Verdicts, label: int, outcome: int, from_any_sites: bool
    ) -> Iterator[tuple[Box, Box]]:
        whole = range(self.risks), range(self.times)
        return self._cut(lambda box: passed[label, outcome, box, from_any_sites], whole, whole, 0)

    def _cut(
        self, passes: Callable[[Box], bool], core: Box, cell: Box, axis: int
    ) -> Iterator[tuple[Box, Box]]:
        """Cut `cell` along each axis in turn, and yield each piece with the `core` that passed."""
        for along in (axis, 1 - axis):
            narrow, halves = self._narrowed(passes, core, along)
            if halves:
                span, middle = cell[along], halves[1][along].start
                sides = range(span.start, middle), range(middle, span.stop)
                for half, side in zip(halves, sides, strict=True):
                    yield from self._cut(passes, half, _with(cell, along, side), 1 - along)
                return
        yield cell, self._narrowed(passes, narrow, axis)[0]

    def _narrowed(
        self, passes: Callable[[Box], bool], box: Box, axis: int
    ) -> tuple[Box, list[Box]]:
        """Follow the only half that passed. Return the last box, and its halves if both passed."""
        while True:
            halves = [_with(box, axis, span) for span in self._trees[axis][box[axis]]]
            if len(good := list(filter(passes, halves))) != 1:
                return box, good
            (box,) = good

    def details(self, table: ScoreTable, merging: Merging, guess: Floats) -> list[dict[str, Any]]:
        found: list[dict[str, Any]] = []
        for both in self._entries:
            first, counts = merging.first[both], guess[both]
            keys: dict[str, Any] = {"events": round(counts[1].sum())}
            if (first == WITHHELD).any():
                keys = {}
            elif self.times == 1:
                is_cut = (first[:, 1:, 0] != first[:, :-1, 0]).all(0)
                keys |= classes.curves_at_cuts(counts[..., 0], table.cuts, is_cut)
            elif len(np.unique(first)) >= _LEAST_CELLS_OF_CURVES:
                keys["risk_groups"] = concordance.curves_of_counts(counts, table.times)
            found.append(keys)
        return found


def _tree(span: range, depth: int, first_cuts: tuple[int, ...] = ()) -> Tree:
    if depth == 0 or len(span) == 1:
        return {span: ()}
    middle = next((cut for cut in first_cuts if cut in span[1:]), span[len(span) // 2])
    low, high = range(span.start, middle), range(middle, span.stop)
    below, above = (_tree(half, depth - 1, first_cuts) for half in (low, high))
    return {span: (low, high), **below, **above}


def _within(values: NDArray[Any], box: Box) -> NDArray[Any]:
    return values[tuple(slice(span.start, span.stop) for span in box)].ravel()


def _with(box: Box, axis: int, span: range) -> Box:
    return (box[0], span) if axis else (span, box[1])


def _fading(core: range, span: range) -> Floats:
    """Return weights over a span that are even within `core`, and fade away outside it."""
    places = np.arange(span.start, span.stop)
    distance = np.abs(places - places.clip(core.start, core.stop - 1))
    return np.asarray(np.exp(-distance / (_FADING * len(core))) + 1e-12)
