"""Secret noise that keeps a site's own counts out of the sums of a fit with site baselines.

Such sums are not functions of the pooled rows alone. In a linear model, the Hessian's entry for a
0/1 term is c − Σ cₛ²/nₛ, and with all its digits that has one solution for the sites' counts cₛ.
Under one intercept, the last digits of several sums could still be solved for a cell's patients.

The noise is in proportion to the site's own Hessian, in every direction. So a direction in which
the terms are collinear stays so, and the noise in the total is a fixed share of a standard error.
"""

import math
from typing import NamedTuple

import numpy as np

from secure_fed.analyses.inference.limbs import Floats
from secure_fed.privacy.randomness import SecureRandom


class Blur(NamedTuple):
    """Standard deviations of the noise that each site adds."""

    gradient: float  # in standard errors
    matrix: float  # as a share of a Hessian's entry, or of a sum of squares
    log_likelihood: float


FINE = Blur(0.001, 0.002, 0.1)  # for the sums that give the result
COARSE = Blur(0.1, 0.02, 0.5)  # for the sums that only show the way to it
MIXED = Blur(0.008, 0.005, 0.1)  # for those that give it with random intercepts
SLIGHT = Blur(1e-5, 1e-5, 1e-3)  # for those that give it under one intercept for all sites
NO_BLUR = Blur(0, 0, 0)


def normal(*shape: int) -> Floats:
    """Return standard normal draws, keyed by the operating system."""
    return np.asarray(SecureRandom().normal(math.prod(shape)).reshape(shape))


def square_root(matrix: Floats) -> Floats:
    """Return L such that L·Lᵀ is this positive semidefinite matrix, or NaN if it is not finite."""
    if not np.isfinite(matrix).all():
        return np.full_like(matrix, np.nan)
    scales = np.sqrt(np.diag(matrix).clip(min=0))
    divisors = np.where(scales > 0, scales, 1)
    values, directions = np.linalg.eigh(matrix / np.outer(divisors, divisors))
    return np.asarray(scales[:, None] * directions * np.sqrt(values.clip(min=0)))


def blurred(matrix: Floats, share: float) -> Floats:
    """Add relative noise to a positive semidefinite matrix, in a way that keeps it so."""
    root, draws = square_root(matrix), normal(*matrix.shape)
    share = min(share, 0.1 / math.sqrt(len(matrix)))
    return np.asarray(matrix + share * root @ (draws + draws.T) / 2 @ root.T)
