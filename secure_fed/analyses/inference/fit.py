"""What a fit gives the coordinator, with DP or without."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from secure_fed.analyses.inference.halves import Arrays
from secure_fed.analyses.inference.likelihood import Likelihood
from secure_fed.analyses.inference.limbs import Floats
from secure_fed.methods import Result
from secure_fed.plan.formula import centre_and_spread


@dataclass(frozen=True)
class Estimates:
    """Of the intercept, if there is one to publish, and then the terms, in their own units."""

    values: Floats
    covariance: Floats
    means: Floats  # of the terms
    freedom: float | None  # for Student's t; None for the normal distribution
    summary: Sequence[str]  # paragraphs on the fit
    treatment: Sequence[Result]  # the headline, and what was done to the rows
    # Whether the sums say enough of the sum of `values` with these weights to publish it.
    is_known: Callable[[Floats], bool] = lambda weights: True


class Fit(Protocol):
    """All that follows from the sums so far."""

    @property
    def is_over(self) -> bool:
        """Whether another sum would be of no use."""

    def broadcast(self) -> Arrays:
        """The fields of the next `newton` step."""

    def model(self) -> Arrays:
        """The formula's tensors, if the fit ends here."""

    def estimates(self) -> Estimates:
        """Raises `InputError`, with the cause, if there are none to trust."""


def declared_scales(likelihood: Likelihood) -> Floats:
    """(2, terms): a guess at their means and deviations, from the study alone."""
    return np.array([centre_and_spread(t, likelihood.data) for t in likelihood.formula.terms]).T


def ridge_penalty(likelihood: Likelihood, intercepts: int) -> Floats:
    """What the penalty adds to the diagonal of minus the Hessian."""
    own = likelihood.terms.options.ridge * declared_scales(likelihood)[1] ** 2
    return np.concatenate([np.zeros(intercepts), own])


def uncentring(means: Floats) -> Floats:
    """The matrix that takes an intercept at the terms' means to the one at zero."""
    matrix = np.eye(len(means) + 1)
    matrix[0, 1:] = -means
    return matrix
