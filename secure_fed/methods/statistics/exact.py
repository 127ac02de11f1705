"""Statistics without DP: exact moments, and quartiles by closing in on their ranks."""

import math
from collections.abc import Sequence

import numpy as np

from secure_fed.errors import InputError
from secure_fed.methods import Section, Terms
from secure_fed.methods.inference.halves import Arrays, cells_table
from secure_fed.methods.inference.limbs import Floats, join, mean_and_deviation
from secure_fed.methods.statistics import BINS, HISTOGRAMS
from secure_fed.methods.statistics.summary import (
    QUARTILES,
    Summary,
    by_column,
    edges_of,
    with_overall,
)
from secure_fed.methods.statistics.suppression import hidden_counts
from secure_fed.methods.statistics.variables import Variables

_TAIL = 0.01  # the share of the rows beyond each end


class ExactStatistics:
    """From the `summary` sum, and the histograms that have opened."""

    def __init__(self, terms: Terms, total: Arrays, histograms: Sequence[Arrays]) -> None:
        self._of, self._total, self._histograms = Variables(terms.data), total, histograms
        self._least, self._counted = terms.options.min_cell, with_overall(total["counts"])
        moments = np.zeros((len(self._counted), 0, 3))
        if self._of.numbers:
            moments = with_overall(join(total["moments"], len(terms.sites)))
        self._counts = moments[..., 0].astype(np.float64)
        found = [mean_and_deviation(*each) for each in moments.reshape(-1, 3)]
        self._means, self._deviations = np.array(found).T.reshape(2, *self._counts.shape)

    @property
    def is_over(self) -> bool:
        """Whether it needs no further histogram."""
        return len(self._histograms) >= HISTOGRAMS or not self._of.numbers

    def _ranks(self) -> Floats:
        """From 1: (headings, numbers, RANKS)."""
        count = self._counts[..., None]
        below = np.floor((count - 1) * QUARTILES) + 1
        tail = np.minimum(np.maximum(self._least, np.ceil(_TAIL * count)), np.ceil(count / 2))
        ranks = np.concatenate([below, below + 1, tail, count + 1 - tail], 2)
        return np.asarray(ranks.clip(1, count.clip(min=1)))

    def intervals(self) -> Floats:
        """Where the value of each rank lies: above the first end, and not above the second.

        The sites are told none for a group that is suppressed.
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
        is_shown = ~hidden_counts(self._counted[:, 0], self._counts, self._least)
        return np.asarray(np.nan_to_num(ends * is_shown[..., None, None]))

    def summary(self) -> Summary:
        """Quartiles are those of R and NumPy, which interpolate between two ranks."""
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
        quartiles = values[..., :3] + between * (values[..., 3:6] - values[..., :3])
        cells = dict(zip(sorted(of.data.columns), self._total["cells"], strict=True))
        text = "Every row was used. Nothing was imputed, held to its range, or held out."
        if of.data.patient:
            text += " The statistics are of rows, so a patient with several counts several times."
        return Summary(
            self._counted[:, 0],
            by_column(of, self._counted[:, 1:]),
            *(counts, self._means, self._deviations, quartiles, values[0, :, 6:]),
            notes=[Section("What was done to the rows", [text]), *cells_table(cells)],
        )


def _plainest(low: float, high: float) -> float:
    """The number with the fewest digits in an interval, so that a median of 54 comes out as 54."""
    if low <= 0 <= high:
        return 0.0
    rounded = (float(f"{(low + high) / 2:.{digits}e}") for digits in range(17))
    return next((value for value in rounded if low <= value <= high), high)
