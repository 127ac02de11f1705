"""The one intercept of a model that was fitted with an intercept for each site.

It is the intercept at which the model's predictions for all rows add up to their outcomes, with
the coefficients held. Its sums are over the pooled rows, so they tell nothing of any one site.
"""

import math
from typing import NamedTuple

import numpy as np

from secure_fed.analyses.inference.limbs import Floats

_LONGEST_STEP = 2.0  # in log odds


class PooledIntercept(NamedTuple):
    """One sum's totals, at the intercept `at` and at that sum's coefficients."""

    at: float
    residuals: float
    variances: float
    weighted_terms: Floats  # the terms, times the variances

    @classmethod
    def of(cls, at: float, totals: Floats) -> "PooledIntercept":
        """Read the totals from the summand `pooled`."""
        return cls(float(at), float(totals[0]), max(float(totals[1]), 1e-300), totals[2:])

    @property
    def centre(self) -> Floats:
        """The terms' weighted means: how far the intercept falls as each coefficient rises."""
        return self.weighted_terms / self.variances

    def after(self, step: Floats, link: str) -> float:
        """Return Newton's next intercept, if the coefficients move by `step`."""
        own = self.residuals / self.variances
        if link == "log":
            own = math.log1p(max(own, -1 + 1e-12))
        elif link == "logit":
            own = float(np.clip(own, -_LONGEST_STEP, _LONGEST_STEP))
        return self.at + own - float(self.centre @ step)

    def influence(self, inverse_hessian: Floats) -> Floats:
        """Return how the intercept and coefficients move with the residuals and the gradient."""
        matrix = np.pad(inverse_hessian, (1, 0))
        matrix[0] = [1 / self.variances, *-self.centre @ inverse_hessian]
        return matrix
