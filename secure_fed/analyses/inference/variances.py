"""Newton's step for the variances of a model with random intercepts.

They are the variance between sites and then, in a linear model, that of the residuals. Far from
the maximum the step is Fisher's scoring, since the likelihood need not be concave in a variance.
"""

from typing import NamedTuple

import numpy as np

from secure_fed.analyses.inference import blur
from secure_fed.analyses.inference.limbs import Floats

_NEAR = 1.0  # the squared length of a step, in standard errors
_CURVED = 0.1  # of the expected information, which the observed must reach to be used
_LEAST_RESIDUALS = 1e-6  # of their variance before a step
# The first says how the sites' intercepts are skewed, so it is blurred the most.
IN_CROSSED, IN_INFORMATION = 0.05, 0.02


class VarianceDerivatives(NamedTuple):
    """The log-likelihood's derivatives in the variances, of one site or of all."""

    gradient: Floats
    expected: Floats  # the diagonal of the expected information
    observed: Floats  # minus the Hessian
    crossed: Floats  # the same, between each variance and the intercept and coefficients

    @classmethod
    def of(cls, rows: Floats) -> "VarianceDerivatives":
        """Read the summand `variance_derivatives`, which has a row for each variance."""
        end = 2 + len(rows)
        return cls(rows[:, 0], rows[:, 1], rows[:, 2:end], rows[:, end:])

    def blurred(self, by: blur.Blur, hessian: Floats) -> Floats:
        """Return a site's summand, with its secret noise."""
        count, roots = len(self.gradient), np.sqrt(self.expected)
        along = blur.normal(*self.crossed.shape) @ blur.square_root(hessian).T
        return np.column_stack(
            [
                self.gradient + by.gradient * roots * blur.normal(count),
                self.expected * (1 + IN_INFORMATION * blur.normal(count)),
                self.observed + np.diag(IN_INFORMATION * self.expected * blur.normal(count)),
                self.crossed + IN_CROSSED * roots[:, None] * along,
            ]
        )


class VarianceStep(NamedTuple):
    """How the variances move from `at`, with the coefficients' own step still open.

    Attributes:
        at: The variances at which the sum was taken.
        least: The lowest values that the step may reach.
        own: The step if the coefficients stay.
        response: How far the variances fall as each coefficient rises.
        derivatives: The sum's derivatives, without those that the step does not use.
    """

    at: Floats
    least: Floats
    own: Floats
    response: Floats
    derivatives: VarianceDerivatives

    @classmethod
    def of(
        cls, at: Floats, floor: float, found: VarianceDerivatives, inverse: Floats, gain: float
    ) -> "VarianceStep":
        """Choose the step.

        Args:
            at: The variances of the sum.
            floor: The least variance between sites, which stands for none.
            found: The sum's derivatives.
            inverse: The inverse of the coefficients' own Hessian.
            gain: The squared length of their own step.
        """
        least, own = np.array([floor, *_LEAST_RESIDUALS * at[1:]]), found.gradient / found.expected
        left = found.observed - found.crossed @ inverse @ found.crossed.T
        relative = left / np.sqrt(np.outer(found.expected, found.expected))
        is_near = gain + found.gradient @ own < _NEAR and np.isfinite(relative).all()
        if is_near and np.linalg.eigvalsh(relative)[0] > _CURVED:
            sides = np.column_stack([found.gradient, found.crossed])
            steps = np.asarray(np.linalg.solve(found.observed, sides), np.float64)
            if (at + steps[:, 0] > least).all():
                return cls(at, least, steps[:, 0], steps[:, 1:], found)
        found = found._replace(observed=np.diag(found.expected), crossed=0 * found.crossed)
        return cls(at, least, np.maximum(own, least - at), found.crossed, found)

    @property
    def gain(self) -> float:
        """The squared length of `own`, in standard errors."""
        return float(self.own @ self.derivatives.observed @ self.own)

    def after(self, step: Floats) -> Floats:
        """Return the next variances, if the intercept and the coefficients move by `step`."""
        return np.maximum(self.at + self.own - self.response @ step, self.least)
