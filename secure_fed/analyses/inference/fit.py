"""The estimates and the ridge penalty of a regression, with DP or without."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from secure_fed.analyses.inference.likelihood import Likelihood
from secure_fed.analyses.inference.limbs import Floats
from secure_fed.methods import Result
from secure_fed.plan.formula import declared_spread


@dataclass(frozen=True)
class Estimates:
    """The estimates of any published intercept and then of the terms, in their own units."""

    values: Floats
    covariance: Floats
    means: Floats  # of the terms
    freedom: float | None  # for Student's t; None for the normal distribution
    summary: Sequence[str]  # paragraphs on the fit
    treatment: Sequence[Result]  # the headline, and what was done to the rows
    # Whether the sums say enough of the sum of `values` with these weights to publish it.
    is_known: Callable[[Floats], bool] = lambda weights: True


def ridge_penalty(likelihood: Likelihood, intercepts: int) -> Floats:
    """Return what the penalty adds to the diagonal of minus the Hessian."""
    spreads = np.array([declared_spread(t, likelihood.data) for t in likelihood.formula.terms])
    own = likelihood.terms.options.ridge * spreads**2
    return np.concatenate([np.zeros(intercepts), own])
