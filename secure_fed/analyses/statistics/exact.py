"""Statistics without DP: exact moments, and quartiles by closing in on their ranks."""

import math
from collections.abc import Sequence

import numpy as np

from secure_fed.analyses.inference.halves import Arrays, cells_table
from secure_fed.analyses.inference.limbs import Floats, Mask, join, mean_and_deviation
from secure_fed.analyses.inference.small_cells import is_small
from secure_fed.analyses.statistics import BINS, HISTOGRAMS
from secure_fed.analyses.statistics.summary import (
    QUARTILES,
    Summary,
    by_column,
    edges_of,
    with_overall,
)
from secure_fed.analyses.statistics.variables import Variables
from secure_fed.errors import InputError
from secure_fed.methods import Section, Terms

_TAIL = 0.01  # the share of the rows beyond each end


class ExactStatistics:
    """The statistics that follow from the exact `summary` sum and the histograms so far."""

    def __init__(self, terms: Terms, total: Arrays, histograms: Sequence[Arrays]) -> None:
        self._of, self._total, self._histograms = Variables(terms.data), total, histograms
        self._least, self._counted = terms.privacy.min_cell, with_overall(total["counts"])
        moments = np.zeros((len(self._counted), 0, 3))
        if self._of.numbers:
            moments = with_overall(join(total["moments"], len(terms.sites)))
        self._counts = moments[..., 0].astype(np.float64)
        is_flag = (moments[0, :, 1] == moments[0, :, 2]) & (self._counts[0] > 0)
        self._ones = np.where(is_flag, moments[..., 1].astype(np.float64), np.nan)
        found = [mean_and_deviation(*each) for each in moments.reshape(-1, 3)]
        self._means, self._deviations = np.array(found).T.reshape(2, *self._counts.shape)

    @property
    def is_over(self) -> bool:
        """Whether it needs no further histogram."""
        return len(self._histograms) >= HISTOGRAMS or not self._of.numbers

    def _ranks(self) -> Floats:
        """Return the wanted ranks, counted from 1, with the shape (headings, numbers, RANKS)."""
        count = self._counts[..., None]
        below = np.floor((count - 1) * QUARTILES) + 1
        tail = np.minimum(np.maximum(self._least, np.ceil(_TAIL * count)), np.ceil(count / 2))
        ranks = np.concatenate([below, below + 1, tail, count + 1 - tail], 2)
        return np.asarray(ranks.clip(1, count.clip(min=1)))

    def intervals(self) -> Floats:
        """Return the interval (low, high] in which the value of each rank lies.

        The sites are told none for a group that is too small to publish.
        """
        ranks = self._ranks()
        if self._histograms:
            last = self._histograms[-1]
            passed = (last["histogram"] < ranks[..., None]).sum(-1, keepdims=True)
            return np.take_along_axis(edges_of(last["intervals"], BINS), passed + np.arange(2), -1)
        # Cantelli's inequality bounds the value of each rank by the mean and the deviation.
        above = self._counts[..., None] - ranks
        with np.errstate(all="ignore"):
            reach = np.stack([-np.sqrt(above / ranks), np.sqrt((ranks - 1) / (above + 1))], -1)
        mean, deviation = self._means[..., None, None], self._deviations[..., None, None]
        ends = (
            mean + deviation * reach + (deviation / 64 + 1e-12 * np.abs(mean)) * np.array([-1, 1])
        )
        is_shown = self._counts >= self._least
        return np.asarray(np.nan_to_num(ends * is_shown[..., None, None]))

    def _is_thin(self) -> Mask:
        """Return whether most values are one or two numbers, and only a few patients differ.

        The mean and the deviation would then be equations in those few patients' values.
        """
        ranks = self._ranks()
        bounds = np.stack([np.zeros_like(ranks), self._counts[..., None] + 0 * ranks], -1)
        for total in self._histograms:  # the numbers of values below and up to each interval
            passed = (total["histogram"] < ranks[..., None]).sum(-1, keepdims=True)
            edges = np.concatenate([bounds[..., :1], total["histogram"], bounds[..., 1:]], -1)
            bounds = np.take_along_axis(edges, passed + np.arange(2), -1)
        is_thin = np.zeros(self._counts.shape, bool)
        for place, count in np.ndenumerate(self._counts):
            ties = np.sort(np.diff(np.unique(bounds[place], axis=0)).ravel())
            shared = ties[::-1][:2].cumsum()
            is_thin[place] = np.any((shared > count / 2) & is_small(count - shared, self._least))
        return is_thin

    def summary(self) -> Summary:
        """Return the statistics. Quartiles interpolate between two ranks, as in R and NumPy."""
        of, counts = self._of, self._counts
        for name, count, deviation in zip(of.numbers, counts[0], self._deviations[0], strict=True):
            if count > 1 and math.isnan(deviation):
                raise InputError(f"{name!r} has a value too large to compute with; correct it")
        if not self.is_over:
            raise InputError("too few histograms opened; see that every site takes part")
        intervals = self.intervals()
        values = np.array([_plainest(*each) for each in intervals.reshape(-1, 2).tolist()])
        values = values.reshape(intervals.shape[:-1])
        values = np.where(counts[..., None] > 1, values, self._means[..., None])
        between = (counts[..., None] - 1) * QUARTILES % 1
        # The fraction would show the count, which is hidden if only a few values are missing.
        between *= is_small(self._counted[:, :1] - counts, self._least).sum(0)[:, None] == 0
        quartiles = values[..., :3] + between * (values[..., 3:6] - values[..., :3])
        cells = dict(zip(sorted(of.data.columns), self._total["cells"], strict=True))
        text = "Nothing was imputed, held to its range, or held out."
        if left_out := int(self._total["no_outcome"][0]):
            text = f"{left_out:,} rows have no outcome, and were left out. {text}"
        if of.data.patient:
            text += " Each patient counts once, with the values of their first visit."
        return Summary(
            self._counted[:, 0],
            by_column(of, self._counted[:, 1:]),
            *(counts, self._means, self._deviations, quartiles, values[0, :, 6:]),
            notes=[Section("What was done to the rows", [text]), *cells_table(cells, self._least)],
            ones=self._ones,
            is_thin=self._is_thin(),
        )


def _plainest(low: float, high: float) -> float:
    """Return the number with the fewest digits in an interval, so that 54 comes out as 54."""
    if low <= 0 <= high:
        return 0.0
    rounded = (float(f"{(low + high) / 2:.{digits}e}") for digits in range(17))
    return next((value for value in rounded if low <= value <= high), high)
