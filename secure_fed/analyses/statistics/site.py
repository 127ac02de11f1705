"""Statistics at a site."""

from functools import cached_property

import numpy as np

from secure_fed.analyses.inference.halves import Arrays, floats
from secure_fed.analyses.inference.limbs import Floats
from secure_fed.analyses.inference.patients import as_their_patients
from secure_fed.analyses.statistics import NOISY_BINS
from secure_fed.analyses.statistics.columns import Columns
from secure_fed.analyses.statistics.exact_site import ExactCounts
from secure_fed.analyses.statistics.variables import Variables
from secure_fed.data.rows import ArrayRows
from secure_fed.methods import SiteHalf, StepInput
from secure_fed.privacy.bounding import Products


class StatisticsSite(SiteHalf):
    """Answers the steps `summary` and `histogram` under DP, and else those of `ExactCounts`."""

    @cached_property
    def _of(self) -> Variables:
        return Variables(self.terms.data)

    @cached_property
    def _exact(self) -> ExactCounts:
        return ExactCounts(self.terms, self.name, self.rows.plain)

    def cells(self, given: StepInput, memory: Arrays) -> Arrays:
        return floats(self._exact.cells(given.notes))

    def counts(self, given: StepInput, memory: Arrays) -> Arrays:
        return floats(self._exact.counts(given.notes))

    def spans(self, given: StepInput, memory: Arrays) -> Arrays:
        return floats(self._exact.spans(given.notes))

    def bins(self, given: StepInput, memory: Arrays) -> Arrays:
        return floats(self._exact.bins(given.notes, memory))

    def unusual(self, given: StepInput, memory: Arrays) -> Arrays:
        return floats(self._exact.unusual(given.notes))

    def moments(self, given: StepInput, memory: Arrays) -> Arrays:
        return floats(self._exact.moments(given.notes))

    def _private_cells(self, rows: ArrayRows) -> Columns:
        return Columns(self._of, as_their_patients(rows, self.terms.data))

    def summary(self, given: StepInput, memory: Arrays) -> Arrays:
        return {"summary": self.rows.total("summary", self._bounded_summary)}

    def _bounded_summary(self, rows: ArrayRows) -> Products:
        """Return each row's part under DP, with numbers and squares clipped and scaled to ±1."""
        cells = self._private_cells(rows)
        low, high = np.array(list(self._of.numbers.values())).reshape(-1, 2).T
        scaled = (2 * cells.numbers - low - high) / (high - low)
        held = scaled.clip(-1, 1)
        parts = [~np.isnan(held), held, 2 * held**2 - 1, np.abs(scaled) > 1 + 1e-9]
        return cells.by_group(cells.counted, np.nan_to_num(np.stack(parts, 2)))

    def histogram(self, given: StepInput, memory: Arrays) -> Arrays:
        intervals = given.notes["intervals"]
        return {"histogram": self.rows.total("histogram", lambda r: self._binned(r, intervals))}

    def _binned(self, rows: ArrayRows, intervals: Floats) -> Products:
        """Return each row's bins. A value beyond its interval counts in the nearest bin."""
        cells, (low, high) = self._private_cells(rows), intervals.T
        with np.errstate(all="ignore"):
            place = np.floor(NOISY_BINS * (cells.numbers - low) / (high - low))
        return cells.by_group(place.clip(0, NOISY_BINS - 1)[..., None] == np.arange(NOISY_BINS))
