"""One number's bins without DP: where to refine them, and the quantiles that follow from them."""

import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence, Set
from functools import cached_property

import numpy as np

from secure_fed.analyses.inference.limbs import Floats
from secure_fed.analyses.nesting import CohortPart, apportion, ends_of, nested, with_rest
from secure_fed.analyses.statistics import MOST_BINS, MOST_POINTS
from secure_fed.analyses.statistics.scale import OCTAVE, ROOT, ZERO, plainest, value_of
from secure_fed.analyses.statistics.summary import QUARTILES
from secure_fed.plan.bins import Bin, Span, descendants, partition

_FINEST = 2**-12  # of the spread: a narrower span is taken for a single value
_FINE_UNITS = 44  # in a spread of this many whole numbers, half of one hardly matters
_NEW_CUTS = 15  # the most that one sum adds to a bin
_OUTER_BINS = 3  # at each end, these stay together unless a quartile lies in them


class Distribution:
    """What the verdicts and the counts so far say about one number.

    Args:
        full: The full spans of each heading's row.
        tested: All spans that have been tested.
        counted: For each row that has been summed, its patients below each end of a bin.
        parts: The rows that divide the patients who have a value, the largest first.
        is_whole: Whether every value is a whole number.
        least: The study's `privacy.min_cell`.
    """

    def __init__(
        self,
        full: Sequence[Set[Span]],
        tested: Set[Span],
        counted: Mapping[int, CohortPart],
        parts: Sequence[int],
        *,
        is_whole: bool,
        least: int,
    ) -> None:
        self._full, self._tested, self._counted, self.parts = full, tested, counted, parts
        self.is_whole, self._least, self._bins = is_whole, least, partition(ROOT, full[0])
        inner = value_of(self._bins[0].core.end), value_of(self._bins[-1].core.start)
        self._spread = max(inner[1] - inner[0], 0.0)

    def _is_point(self, span: Span) -> bool:
        """Return whether a span is so narrow that it stands for a single value."""
        low, high = map(value_of, span)
        if span.width == 1 or (self.is_whole and math.ceil(high) - math.ceil(low) <= 1):
            return True
        if span.start == ZERO:
            return high <= max(self._spread * _FINEST**2, 2**-60)
        return high - low <= min(self._spread * _FINEST, abs(low) / 1024)

    def _core(self, place: int) -> Span:
        return self._bins[place].core

    @cached_property
    def _unfinished(self) -> list[int]:
        """The places of the bins that a further test could cut."""
        cores = enumerate(each.core for each in self._bins)
        return [n for n, c in cores if not self._is_point(c) and c.halves[0] not in self._tested]

    @property
    def needs_counts(self) -> bool:
        """Whether the search needs counts to go on. A few distinct values are all found first."""
        return len(self._bins) > MOST_POINTS or not self._unfinished

    def to_test(self, most: int) -> list[Span]:
        """Return the spans to test next: under those that hold a quartile, or lie at an end."""
        places = self._unfinished
        if self.needs_counts:
            wide = [n for n in (0, len(self._bins) - 1) if self._width(n) > self._spread / 16]
            wanted = dict.fromkeys(
                [*itertools.chain(*self._wanted), *wide] if self._counted else []
            )
            places = [place for place in wanted if place in places][: most // 2]
        levels = int(math.log2(most / max(len(places), 1) + 2)) - 1
        return descendants(map(self._core, places), levels)

    def _width(self, place: int) -> float:
        return value_of(self._core(place).end) - value_of(self._core(place).start)

    @cached_property
    def _summed_bins(self) -> list[range]:
        """For each bin that has been summed, the places of the finer bins that it holds."""
        ends = [each.span.end for each in self._bins]
        summed = self._counted[0].ends if self._counted else [ROOT.end]
        stops = [bisect_right(ends, end) for end in summed]
        return list(itertools.starmap(range, itertools.pairwise([0, *stops])))

    @cached_property
    def _estimates(self) -> dict[int, Floats]:
        """For each row, its patients in each of the finest bins."""
        sizes = list(map(len, self._summed_bins))
        cohort = self._counted[0]
        counts = np.repeat(np.diff(cohort.below, prepend=0).clip(min=0.1) / sizes, sizes)
        if not self.parts:
            return {0: counts}
        *others, last = self.parts
        parts = with_rest(cohort, [self._counted[row] for row in others], self._full[last])
        table = apportion([each.core for each in self._bins], counts, parts)
        return {0: counts} | dict(zip(self.parts, table, strict=True))

    def size(self, row: int) -> float:
        """Return how many of a row's patients have a value. It is blurred if few have none."""
        return float(self._estimates[row].sum())

    def _ranks(self, row: int) -> tuple[Floats, Floats]:
        """Return the ranks, from 0, below and above each quartile, and the weight of the upper."""
        exact = max(round(self.size(row)) - 1, 0) * QUARTILES
        return np.stack([np.floor(exact), np.ceil(exact)], 1), exact % 1

    @cached_property
    def _wanted(self) -> list[range]:
        """The `_summed_bins` that hold a quartile, with those of all patients first."""
        if not self._counted:
            return self._summed_bins
        stops = [each.stop for each in self._summed_bins[:-1]]
        places = (
            counts.cumsum().searchsorted(self._ranks(row)[0].ravel() + 0.5)
            for row, counts in self._estimates.items()
        )
        wanted = dict.fromkeys(bisect_right(stops, place) for place in itertools.chain(*places))
        return [self._summed_bins[number] for number in wanted]

    def to_count(self) -> dict[int, list[int]]:
        """Return the ends of the bins to sum next, for each row. They include the earlier ones."""
        ends = list(self._counted[0].ends) if self._counted else [ROOT.end]
        for places in self._wanted:
            first = max(places.start, _OUTER_BINS - 1)
            cuts = range(first, min(places.stop - 1, len(self._bins) - _OUTER_BINS))
            if not cuts and len(places) > 1:
                cuts = range(middle := min(places[:-1], key=self._off_centre), middle + 1)
            stride = len(cuts) // (_NEW_CUTS + 1) + 1
            ends += [self._bins[place].span.end for place in cuts[stride // 2 :: stride]]
        ends = sorted(ends[:MOST_BINS])
        found = {0: ends}
        allowed = nested(self._full[0], [self._full[row] for row in self.parts])
        for row, spans in zip(self.parts, allowed, strict=False):
            found[row] = sorted({*ends} & {*ends_of(ROOT, spans)}) if self._least > 1 else ends
        return found

    def _off_centre(self, cut: int) -> float:
        return abs(cut + 1 - len(self._bins) / 2)

    @property
    def has_new_cuts(self) -> bool:
        """Whether `to_count` has a bin that has not been summed."""
        return self.to_count() != {row: list(own.ends) for row, own in self._counted.items()}

    def _extent(self, span: Span) -> tuple[float, float]:
        """Return a span's least and greatest value. A whole number reaches ½ to either side."""
        low, high = map(value_of, span)
        return (math.ceil(low) - 0.5, math.ceil(high) - 0.5) if self.is_whole else (low, high)

    def _dense(self, core: Span) -> tuple[float, float]:
        """Return where a core's patients lie. If neither half is full, that is near its middle."""
        if core.width > 2 * OCTAVE and not self._is_point(core):
            core = Span(core.halves[0].end - OCTAVE, core.halves[0].end + OCTAVE)
        return self._extent(core)

    def _value_in(self, bin_: Bin, count: float, share: float) -> float:
        """Estimate the value below which lies this share of a bin's `count` patients."""
        (low, high), (start, end) = self._dense(bin_.core), self._extent(bin_.span)
        gaps = np.minimum([low - start, end - high], 3 * (high - low)).clip(min=0)
        spare = max(count - self._least, 0)
        if is_point := self._is_point(bin_.core):
            # Beside a value that is far above the limit, the values that fail are mostly absent.
            spare = min(spare, self._least - 1) * (self.is_whole and count < 4 * self._least)
        elif bin_.core.halves[0] not in self._tested:
            spare = min(spare, self._least - 1)
        outside = min(spare / count, gaps.sum() / (gaps.sum() + high - low + 1e-300))
        before, after = (outside * gaps / (gaps.sum() + 1e-300)).tolist()
        if is_point and not (self.is_whole and high - low <= 1):
            return plainest(low, high)
        knots = [low - gaps[0], low, high, high + gaps[1]]
        value = float(np.interp(share, [0, before, 1 - after, 1], knots))
        if self.is_whole and high - low < 25:
            # Near the border between two numbers of one bin, their mean is the safer estimate.
            is_inside = knots[before == 0] + 0.5 < value < knots[3 - (after == 0)] - 0.5
            is_unsure = is_inside and abs(value % 1 - 0.5) < 0.35
            is_fine = self._spread >= _FINE_UNITS
            return math.floor(value) + 0.5 if is_unsure and is_fine else float(round(value))
        return plainest(value - (high - low) / 50, value + (high - low) / 50)

    def quartiles(self, row: int) -> Floats:
        """Return a row's quartiles, which interpolate between two ranks as in R and NumPy."""
        counts, (ranks, upper) = self._estimates[row], self._ranks(row)
        running, values = counts.cumsum(), []
        for rank in ranks.ravel() + 0.5:
            place = min(int(running.searchsorted(rank)), len(counts) - 1)
            share = np.clip(1 - (running[place] - rank) / max(counts[place], 1e-9), 1e-6, 1 - 1e-6)
            values.append(self._value_in(self._bins[place], self._estimates[0][place], share))
        below, above = np.reshape(values, ranks.shape).T
        return np.asarray(below + upper * (above - below))

    @property
    def ends(self) -> tuple[float, float]:
        """The values between which lie all patients but a few at each end."""
        (low, _), (_, high) = self._dense(self._core(0)), self._dense(self._core(-1))
        return low + 0.5 * self.is_whole, high - 0.5 * self.is_whole

    def shared_values(self, row: int) -> tuple[list[Span], int]:
        """Return the values that many of a row's patients share, and how many counts stay unknown.

        Each bin's count is known, so only a bin with several such values has unknown counts.
        """
        cores = (each.core for each in self._bins)
        points = [core for core in cores if core in self._full[row] and self._is_point(core)]
        summed = row if row in self._counted else [0, *self.parts][-2]
        bins = {bisect_left(self._counted[summed].ends, point.end) for point in points}
        return points, len(points) - len(bins)
