"""Decide which totals and totals of squares may be summed without DP.

Enough patients are not enough. If all but a few share a handful of values, or if a few lie far
from the rest, the totals are equations in those few patients' values. So both sets are tested.
Each shared value whose count stays unknown uses up one of the equations.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from secure_fed.analyses.inference.count_tests import Grade, Grades, fails, grades_of
from secure_fed.analyses.inference.limbs import Floats, Mask
from secure_fed.analyses.statistics import MOMENTS, MOST_POINTS
from secure_fed.analyses.statistics.cells import TestedCells
from secure_fed.analyses.statistics.distribution import Distribution
from secure_fed.analyses.statistics.scale import leaves_of, plainest
from secure_fed.analyses.statistics.variables import Variables
from secure_fed.plan.bins import Span, as_array

FAR, UNSHARED = 0, 1  # the two sets, on the last axis of a test
_REACHES = 10  # an outlier is this many times as far out as the outermost full span


def centre_of(found: Distribution) -> float:
    """Return a plain number near the median. Moments about it hardly depend on their count."""
    low, _, high = found.quartiles(0)
    return plainest(low, math.nextafter(high, math.inf))


def _ordinary(found: Distribution) -> Span:
    """Return the values that are too near the rest to dominate a total of squares."""
    lower, median, upper = found.quartiles(0)
    reach = max(abs(end - median) for end in found.ends)
    limit = max(_REACHES * reach, math.sqrt(found.size(0)) * (upper - lower) / 1.35)
    start, last = leaves_of([median - limit, median + limit])
    return Span(int(start), int(last) + 1)


class MomentTests:
    """What follows from the sums of the step `unusual` so far."""

    def __init__(
        self,
        of: Variables,
        cells: TestedCells,
        distributions: Mapping[int, Distribution],
        tests: Sequence[Mapping[str, Floats]],
    ) -> None:
        self._names, self._cells, self._distributions = list(of.numbers), cells, distributions
        self._verdicts = np.zeros((len(of.headings), len(of.numbers), 2), np.int64)
        for total in tests:
            self._verdicts = np.where(total["asked"], grades_of(total), self._verdicts)
        self._is_first = not tests

    def _for_the_total(self, place: int) -> Grades:
        """Return a number's verdicts as they stand if its total of squares is not summed."""
        found, verdicts = self._distributions[place], self._verdicts[:, place].copy()
        for row in np.flatnonzero(fails(verdicts[:, UNSHARED])).tolist():
            if found.is_whole and found.shared_values(row)[1]:
                verdicts[row, UNSHARED] = Grade.LARGE
        return verdicts

    def _has_mean(self, place: int) -> bool:
        return not fails(self._for_the_total(place)[0]).any()

    def request(self) -> dict[str, Floats] | None:
        """Return the next test's fields. Groups are tested only where all patients have passed."""
        asked = np.zeros(self._verdicts.shape)
        usual = np.zeros((*asked.shape[:2], 1 + MOST_POINTS, 2))
        for place, found in self._distributions.items():
            for row in [0] if self._is_first else [*found.parts] * self._has_mean(place):
                shared, unknown = found.shared_values(row)
                if unknown >= MOMENTS or len(shared) > MOST_POINTS:
                    shared = []
                asked[row, place] = self._verdicts[0, place, FAR] != Grade.EMPTY, bool(shared)
                usual[row, place] = as_array([_ordinary(found), *shared], 1 + MOST_POINTS)
        asked *= self._verdicts == Grade.UNTESTED
        return {"usual": usual, "asked": asked} if asked.any() else None

    def to_sum(self) -> Mask:
        """Return the moments that may be summed, as (headings, numbers, `MOMENTS`)."""
        chosen = np.zeros((*self._verdicts.shape[:2], MOMENTS), bool)
        for place in self._distributions:
            chosen[self._passing(place, self._verdicts[:, place]), place] = True
            rows = self._passing(place, self._for_the_total(place))
            if set(rows) >= set(np.flatnonzero(chosen[:, place, 0])):
                chosen[rows, place, 0] = True
        return chosen

    def _passing(self, place: int, verdicts: Grades) -> list[int]:
        """Return the rows whose moments may be summed.

        The cohort's moments less those of the other groups are those of the groups that fail. So
        a group whose values vary is left out with them, or else all groups are.
        """
        if (failed := fails(verdicts))[0].any():
            return []
        rows = [row for row in self._distributions[place].parts if not failed[row].any()]
        if failed.any() or fails(self._cells.verdict(self._names[place], "present")).any():
            covers = [
                row
                for row in rows
                if verdicts[row, UNSHARED] != Grade.EMPTY
                and (verdicts[row, FAR] == Grade.LARGE or not failed[:, FAR].any())
            ]
            rows = [row for row in rows if covers and row != covers[-1]]
        return [0, *rows]
