"""Invert a covariance matrix that may be singular, in the same way on every machine.

The sites replay what the coordinator computes. Gaussian elimination in the terms' own order makes
no choice among ties, and uses no library's matrix product, so its every bit is reproducible.
"""

from typing import NamedTuple

import numpy as np

from secure_fed.analyses.inference.limbs import Floats

_COLLINEAR = 1e-10  # a share of a variance that is only rounding


class Inverse(NamedTuple):
    """A generalised inverse. Its rows are 0 for the terms that earlier ones determine."""

    matrix: Floats
    rank: int

    def length(self, vector: Floats) -> float:
        """Return a vector's squared length in standard deviations, which is a chi-square."""
        return float((self.matrix * np.outer(vector, vector)).sum())


def inverse_of(covariance: Floats) -> Inverse:
    """Invert a symmetric matrix. A variance that noise has made negative counts as positive."""
    scales = np.sqrt(np.where(np.diag(covariance) > 0, np.diag(covariance), np.inf))
    left, made_of = covariance / np.outer(scales, scales), np.eye(len(scales))
    inverse, rank = np.zeros_like(left), 0
    for place, weights in enumerate(made_of):
        if (pivot := abs(left[place, place])) > _COLLINEAR:
            factors = left[place + 1 :, place, None] / pivot
            made_of[place + 1 :] -= factors * weights
            left[place + 1 :] -= factors * left[place]
            inverse, rank = inverse + np.outer(weights, weights) / pivot, rank + 1
    return Inverse(inverse / np.outer(scales, scales), rank)
