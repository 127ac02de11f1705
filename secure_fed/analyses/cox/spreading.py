"""Estimate each curve's counts by slot of time, from its exact counts in wider bins."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from secure_fed.analyses.cox.disclosure import CurveBins, CurveGroup
from secure_fed.analyses.cox.estimator import CurveEstimate, estimate, late_entries
from secure_fed.analyses.cox.times import CENSORED, ENTRY, EVENT
from secure_fed.analyses.cox.weighted import weighted_estimate
from secure_fed.analyses.inference.limbs import Floats, Mask
from secure_fed.analyses.nesting import CohortPart, apportion, with_rest
from secure_fed.plan.bins import as_array, partition

_PASSES = 6


@dataclass(frozen=True)
class CountedCurve:
    """One curve's counts.

    Attributes:
        categories: The categories of its patients. The curve of all patients has none.
        table: The counts, in the shape of `table_shape`.
        is_listed: For each time of the grid, whether the file has a row for it. Without DP, these
            are the times at which the number at risk is exact.
        has_hidden_ties: For each time, whether the events at that very time are only estimated.
        weights: For weighted patients, the like tables of their weights and squared weights.
    """

    categories: Sequence[str]
    table: Floats
    is_listed: Mask
    has_hidden_ties: Mask
    weights: Sequence[Floats] = ()

    def estimated(self, least: int, *, just_before: bool = False) -> CurveEstimate:
        """Return the curve, given `estimate`'s arguments."""
        plain = estimate(self.table, least, just_before=just_before)
        if not self.weights:
            return plain
        if len(self.table) <= ENTRY:
            return weighted_estimate(self.table, *self.weights, just_before=just_before)
        # No sum links a patient's entry to their exit, so the band is of as many equal patients.
        weights, squares = self.weights
        found = estimate(weights * weights.sum() / squares.sum(), least, just_before=just_before)
        return replace(found, at_risk=plain.at_risk)


class SpreadCounts:
    """Spreads the patients of each bin over its slots, as a constant hazard within it would."""

    def __init__(self, bins: CurveBins, below: Floats, everyone: CurveGroup, least: int) -> None:
        self._bins, self._below, self._everyone, self._least = bins, below, everyone, least
        self._starts, self._ends = as_array(bins.tree.slots).T
        self._widths = bins.tree.widths(is_whole=bins.is_whole) * bins.possible + 1e-12
        self._table = np.zeros(below.shape[1:])
        for _ in range(_PASSES):  # the numbers at risk depend on the spreading, and it on them
            leaving = self._table[:ENTRY].sum(0) - late_entries(self._table)
            at_risk = (leaving[::-1].cumsum()[::-1] - leaving / 2).clip(min=0) + 1
            for way in everyone.full:
                weights = self._widths[way] * (1 if way == ENTRY else at_risk)
                self._table[way] = self._spread(way, weights)

    def _part(self, group: CurveGroup, way: int) -> CohortPart:
        places = self._ends.searchsorted(group.ends[way])
        return CohortPart(group.full[way], group.ends[way], self._below[group.row, way, places])

    def _spread(self, way: int, weights: Floats) -> Floats:
        counts, part = np.zeros(len(weights)), self._part(self._everyone, way)
        bins = partition(self._bins.tree.root, part.full)
        for bin_, count in zip(bins, np.diff(part.below, prepend=0), strict=True):
            span, core = (slice(*self._starts.searchsorted(each)) for each in bin_)
            gaps = weights.copy()
            gaps[core] = 0
            # The core is full. If it is one slot, it may hold any number of tied times.
            most = self._least / 2 if core.stop - core.start == 1 else count
            outside = min(count * gaps[span].sum() / weights[span].sum(), most, count - self._least)
            counts[span] = max(outside, 0) * gaps[span] / max(gaps[span].sum(), 1e-300)
            counts[core] = (count - max(outside, 0)) * weights[core] / weights[core].sum()
        return counts

    def _curve(self, group: CurveGroup, table: Floats) -> CountedCurve:
        is_cut, is_known = {}, []
        for way, ends in group.ends.items():
            possible = self._bins.possible[way]
            is_outside = (possible.cumsum() - possible == 0) | (possible[::-1].cumsum()[::-1] == 0)
            is_cut[way] = np.isin(self._starts, ends)
            is_known.append(is_cut[way] | is_outside)
        is_listed = np.all(is_known, 0) & np.any([*is_cut.values()], 0)
        is_listed[self._bins.tree.tick_slots] = np.all(is_known, 0)[self._bins.tree.tick_slots]
        if self._bins.ways[CENSORED] == EVENT:  # only a few were censored; take half of the most
            share = self._least / 2 / self._table[:ENTRY].sum()
            table = np.array([share * table[EVENT], (1 - share) * table[EVENT], *table[2:]])
        # The next whole time lies in the first slot after this one that has any width.
        widths = self._widths[EVENT].cumsum()
        following = widths.searchsorted(widths[1::2] + 0.5).clip(max=len(widths) - 1)
        is_alone = np.diff(
            is_cut[EVENT].cumsum()[[np.arange(1, len(widths), 2), following]], axis=0
        )
        has_hidden_ties = (
            (is_alone[0] == 0) & (table[1:ENTRY, 1::2].sum(0) >= 1) & self._bins.is_whole
        )
        return CountedCurve(group.categories, table, is_listed[1::2], has_hidden_ties)

    def everyone(self) -> CountedCurve:
        """Return the curve of all patients."""
        return self._curve(self._everyone, self._table)

    def groups(self, groups: Sequence[CurveGroup]) -> Iterator[CountedCurve]:
        """Yield the curves of one column's groups."""
        tables = np.zeros((len(groups), *self._table.shape))
        for way in self._everyone.full if groups else ():
            summed = [self._part(group, way) for group in groups[:-1]]
            parts = with_rest(self._part(self._everyone, way), summed, groups[-1].full[way])
            tables[:, way] = apportion(self._bins.tree.slots, self._table[way], parts)
        yield from (self._curve(group, tables[n]) for n, group in enumerate(groups))
