"""A site's parts of the sums of `statistics`, without DP."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from secure_fed.analyses.inference.count_tests import cell_test, site_votes
from secure_fed.analyses.inference.halves import Arrays, unusable_cells, without_outcome
from secure_fed.analyses.inference.limbs import Floats, Mask, moments, split
from secure_fed.analyses.inference.patients import by_patient
from secure_fed.analyses.statistics import votes_of_three
from secure_fed.analyses.statistics.cells import EVERYONE, NO_OUTCOME, CellLayout
from secure_fed.analyses.statistics.columns import Columns
from secure_fed.analyses.statistics.scale import ROOT
from secure_fed.analyses.statistics.sorted_values import SortedValues
from secure_fed.analyses.statistics.variables import Variables
from secure_fed.data.rows import ArrayRows
from secure_fed.methods import Terms
from secure_fed.plan.bins import votes
from secure_fed.privacy.randomness import SecureRandom

_COMMON = 0.25  # of a site's patients


class _Heading(NamedTuple):
    """Some patients: how many are in each column of `Columns.counted`, and their numbers."""

    counted: list[int]
    numbers: list[SortedValues]


class ExactCounts:
    """Has a function for each step, which takes its fields. A patient counts once."""

    def __init__(self, terms: Terms, name: str, read: ArrayRows) -> None:
        self._of, self._read, self._least = Variables(terms.data), read, terms.privacy.min_cell
        self._is_first, self._sites = name == min(terms.sites), len(terms.sites)
        self._columns = Columns(self._of, by_patient(read, terms.data))
        self._layout, self._of_three = CellLayout(self._of), votes_of_three(terms)
        self._last: tuple[Floats, list[_Heading]] | None = None

    def _headings(self, given: Arrays) -> list[_Heading]:
        """Return the patients who count in each heading's row of a sum. The last ones are kept."""
        if self._last is None or not np.array_equal(self._last[0], given["rows"]):
            groups, rows = self._columns.groups, range(1, len(self._of.headings))
            members = [groups.any(1), *(groups[:, given["rows"] == row].any(1) for row in rows)]
            self._last = given["rows"].copy(), [self._heading(np.asarray(own)) for own in members]
        return self._last[1]

    def _heading(self, members: Mask) -> _Heading:
        counted = [int(np.count_nonzero(own & members)) for own in self._columns.counted.T]
        return _Heading(counted, [SortedValues(own[members]) for own in self._columns.numbers.T])

    def _values(self, given: Arrays) -> Iterator[tuple[tuple[int, int], SortedValues]]:
        """Yield the values that are present, for each heading and number."""
        for row, heading in enumerate(self._headings(given)):
            for place, values in enumerate(heading.numbers):
                yield (row, place), values

    def _counts(self, given: Arrays) -> Floats:
        layout, counts = self._layout, np.zeros(self._layout.shape)
        counts[0, NO_OUTCOME] = without_outcome(self._read)
        misfits = unusable_cells(self._read, list(layout.misfits))
        counts[0, list(layout.misfits.values())] = misfits
        for row, heading in enumerate(self._headings(given)):
            size, *levels = heading.counted
            counts[row, EVERYONE], listed = size, iter(levels)
            for *cells, missing in layout.categories.values():
                counts[row, cells] = [next(listed) for _ in cells]
                counts[row, missing] = size - counts[row, cells].sum()
        numbers = [list(own.values()) for own in layout.numbers.values()]
        for (row, place), values in self._values(given):
            own, size = values.distinct, values.size
            kinds = own == 0, own == 1, own != np.floor(own)
            zeros, ones, fractions = (values.counts[each].sum() for each in kinds)
            odd = size - zeros - ones, fractions
            counts[row, numbers[place]] = zeros, ones, size, counts[row, EVERYONE] - size, *odd
        return np.asarray(counts * given["asked"])

    def _votes(self, counts: Floats) -> Arrays:
        return cell_test(counts.shape, self._least).answer(counts, adds=self._is_first)

    def cells(self, given: Arrays) -> Arrays:
        """Return the votes on each cell that is asked for."""
        counts = self._counts(given)
        is_common = counts >= max(_COMMON * len(self._columns.groups), self._least)
        common = site_votes(is_common, is_first=self._is_first)
        return self._votes(counts) | {"common": common}

    def counts(self, given: Arrays) -> Arrays:
        """Return the counts. Those of misfits are rounded down, since they overlap the bins."""
        counts, misfits = self._counts(given), list(self._layout.misfits.values())
        counts[0, misfits] -= counts[0, misfits] % self._least
        return {"counts": counts}

    def spans(self, given: Arrays) -> Arrays:
        """Return the votes on whether each span is full."""
        counts = np.zeros((len(self._of.headings), *given["spans"].shape[:2]))
        for (row, place), values in self._values(given):
            counts[row, place] = values.within(given["spans"][place])
        full = votes(counts, self._least, is_first=self._is_first, of_three=self._of_three)
        return {"full": full}

    def bins(self, given: Arrays, memory: Arrays) -> Arrays:
        """Return the patients below each end.

        Where the number of patients with a value is to stay hidden, the first and the last bin
        get secret noise. It is drawn once, so that repeated sums cannot average it away.
        """
        if "noise" not in memory:
            draws = SecureRandom().normal(given["blurred"].size)
            # Whole numbers at each of many sites need a little more than their share.
            deviation = math.hypot(self._least / 2 / math.sqrt(self._sites), 0.25)
            memory["noise"] = np.round(deviation * draws).reshape(given["blurred"].shape)
        noise = (memory["noise"] * given["blurred"])[..., None]
        below = np.where(given["ends"] == ROOT.end, noise, np.rint(noise / 2))
        for (row, place), values in self._values(given):
            below[row, place] += values.below(given["ends"][place])
        return {"below": below * given["asked"]}

    def unusual(self, given: Arrays) -> Arrays:
        """Return the votes on the patients outside the first usual span, and outside the others."""
        counts = np.zeros(given["asked"].shape)
        for cell, values in self._values(given):
            near, *shared = values.within(given["usual"][cell])
            counts[cell] = values.size - near, values.size - sum(shared)
        counts = counts.clip(0, len(self._columns.groups)) * given["asked"]
        return self._votes(counts)

    def moments(self, given: Arrays) -> Arrays:
        """Return the total and the total of squares about each centre, but not the count."""
        sums = np.empty(given["asked"].shape, object)
        for (row, place), values in self._values(given):
            sums[row, place] = moments(
                np.repeat(values.distinct - given["centres"][place], values.counts)
            )[1:]
        sums[given["asked"] == 0] = Fraction(0)
        return {"moments": split(sums, self._sites)}
