"""Some patients' values of one number, sorted once so that each sum can count them at no cost."""

import numpy as np

from secure_fed.analyses.inference.limbs import Floats
from secure_fed.analyses.statistics.scale import leaves_of


class SortedValues:
    """The values that are present.

    Attributes:
        distinct: Each value once, in ascending order.
        counts: The patients who have each.
        size: The patients who have any.
    """

    def __init__(self, values: Floats) -> None:
        self.distinct, self.counts = np.unique(values[~np.isnan(values)], return_counts=True)
        self._leaves, self._before = leaves_of(self.distinct), np.append(0, self.counts.cumsum())
        self.size = int(self._before[-1])

    def below(self, leaves: Floats) -> Floats:
        """Count the patients below each of these leaves."""
        return np.asarray(self._before[self._leaves.searchsorted(leaves)], np.float64)

    def within(self, spans: Floats) -> Floats:
        """Count the patients in each span. The last axis holds a start and an end."""
        return self.below(spans[..., 1]) - self.below(spans[..., 0])
