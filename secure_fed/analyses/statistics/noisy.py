"""Statistics under DP: moments within the declared ranges, and quartiles from coarse histograms."""

from collections.abc import Sequence

import numpy as np

from secure_fed.analyses.inference.halves import NOISE, Arrays
from secure_fed.analyses.inference.limbs import Floats
from secure_fed.analyses.inference.small_cells import is_small
from secure_fed.analyses.statistics import NOISY_BINS, NOISY_PARTS
from secure_fed.analyses.statistics.summary import (
    FLAG,
    QUARTILES,
    Counts,
    Summary,
    by_column,
    edges_of,
    with_overall,
)
from secure_fed.analyses.statistics.variables import Variables
from secure_fed.methods import Result, Section, Table, Terms

_CLEAR = 3  # deviations of noise by which a count must pass 0 for anything to rest on it
_MOST_ROWS = 0.7  # the share that the clear bins must hold before the next histogram narrows


class NoisyStatistics:
    """The statistics that follow from the noised `summary` sum and the histograms so far."""

    def __init__(self, terms: Terms, total: Arrays, histograms: Sequence[Arrays]) -> None:
        self._of, self._histograms, self._unit = Variables(terms.data), histograms, terms.unit
        self._least = terms.privacy.min_cell
        self._ranges = np.array(list(self._of.numbers.values())).reshape(-1, 2)
        sums, self._noise = self._opened(total, "summary")
        self._counted, numbers = np.split(sums, [1 + self._of.levels], 1)
        self._parts = np.moveaxis(numbers.reshape(len(sums), len(self._ranges), NOISY_PARTS), 2, 0)
        self.is_over = not self._of.numbers

    def _opened(self, total: Arrays, name: str) -> tuple[Floats, Floats]:
        """Return the sums for each heading, and a column of their noise's standard deviations."""
        variances = np.full((len(total[name]), 1), float(total[name + NOISE]) ** 2)
        return with_overall(total[name]), np.sqrt(with_overall(variances))

    def _latest(self) -> tuple[Floats, Floats, Floats]:
        """Return the last histograms' counts, their noise, and their edges."""
        last = self._histograms[-1]
        counts, noise = self._opened(last, "histogram")
        counts = counts.reshape(len(counts), -1, NOISY_BINS)
        return counts, noise, edges_of(last["intervals"], NOISY_BINS)

    def intervals(self) -> Floats:
        """Return the ranges, narrowed to the bins that exceed the noise and one more each side."""
        if not self._histograms:
            return self._ranges
        counts, noise, edges = self._latest()
        narrowed = edges[:, [0, -1]]
        for column, own in enumerate(counts[0]):
            clear = np.flatnonzero(own > _CLEAR * noise[0])
            if len(clear) and own[clear].sum() > _MOST_ROWS * self._parts[0, 0, column]:
                ends = max(0, clear[0] - 1), min(NOISY_BINS, clear[-1] + 2)
                narrowed[column] = edges[column, ends]
        return narrowed

    def _quartiles(self) -> Floats:
        found = np.full((*self._parts[0].shape, len(QUARTILES)), np.nan)
        if self._histograms:
            counts, noise, edges = self._latest()
            for group, column in np.ndindex(found.shape[:2]):
                below = np.concatenate([[0], counts[group, column].cumsum()])
                if below[-1] > _CLEAR * noise[group, 0] * NOISY_BINS**0.5:
                    shares = np.sort(below / below[-1])
                    found[group, column] = np.interp(QUARTILES, shares, edges[column])
        return found

    def summary(self) -> Summary:
        """Return the statistics, with NaN for any that is lost in the noise."""
        (counts, first, second, outside), (low, high) = self._parts, self._ranges.T
        divisor = np.where(counts > _CLEAR * self._noise, counts, np.nan)
        mean, half, error = (first / divisor).clip(-1, 1), (high - low) / 2, self._noise / divisor
        variance = (second / divisor + 1) / 2 - mean**2
        deviation = np.sqrt(np.where(variance > error * np.hypot(0.7, 2 * mean), variance, np.nan))
        # Only if every value is at an end of the range is each row's scaled square 1.
        is_flag = (low == 0) & (high == 1) & (counts[0] - second[0] < 5 * self._noise[0])
        is_flag &= counts[0] > 20 * self._noise[0]
        counted = self._counted.round().clip(min=0)
        rows, present = counted[:, 0], counts.round().clip(0, counted[:, :1])
        ones = ((counts + first) / 2).round().clip(0, counts.clip(min=0))
        tables = {
            name: self._counts(self._of.categories[name], table, rows)
            for name, table in by_column(self._of, counted[:, 1:]).items()
        }
        shown = np.ones(present.shape)
        for place, name in enumerate(self._of.numbers):
            own, levels = present[:, [place]], FLAG * bool(is_flag[place])
            table = np.hstack([own - ones[:, [place]], ones[:, [place]]]) if levels else own
            tables[name] = self._counts(levels, table, rows)
            shown[np.isnan(tables[name].table[:, :-1].sum(1)), place] = np.nan
        return Summary(
            np.where(is_small(rows, self._least), np.nan, rows),
            tables,
            shown * (low + half * (mean + 1)),
            shown * half * deviation,
            shown[..., None] * self._quartiles(),
            shown[0, :, None] * self.intervals(),
            self._notes(outside[0]),
            noise_in_means=shown * half * error * np.hypot(1, mean),
            noise=float(self._noise[0, 0]),
        )

    def _counts(self, levels: Sequence[str], table: Floats, rows: Floats) -> Counts:
        """Blank the small counts. Noised counts do not add up, so none has to cover another."""
        present = table.sum(1)
        table, is_scarce = (
            np.column_stack([table, (rows - present).clip(min=0)]),
            is_small(present, self._least),
        )
        shown = np.where(is_small(table, self._least) | is_scarce[:, None], np.nan, table)
        return Counts(
            levels, shown, np.where(is_scarce, np.nan, present), np.zeros(table.shape, bool)
        )

    def _notes(self, outside: Floats) -> list[Result]:
        noise = self._noise[:, 0]
        text = (
            f"Every figure has DP's noise, so counts need not add up. In a count of {self._unit}s "
            f"its standard deviation is {noise[0]:,.1f}"
            + f" overall, and {noise[-1]:,.1f} in a group"
            * (len(noise) > 1)
            + ". A figure that is lost in the noise is left out. Means and deviations are of "
            "values held to their declared ranges, and quartiles come from histograms of "
            f"{NOISY_BINS} bins."
            + " Each patient counts once, with the values of their first visit."
            * (self._unit == "patient")
        )
        pairs = zip(self._of.numbers, outside.clip(min=0), strict=True)
        rows = [[name, f"{count:,.0f}"] for name, count in pairs]
        table = Table(["Column", "Held to its range"], rows, "These counts have the same noise.")
        return [Section("What was done to the rows", [text]), *([table] if rows else [])]
