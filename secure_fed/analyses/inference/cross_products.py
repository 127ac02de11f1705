"""Weighted sums of products of a site's terms, a piece at a time so that it stays in the cache."""

import numpy as np

from secure_fed.analyses.inference.limbs import Floats

_VALUES_AT_A_TIME, _FEWEST_ROWS = 2**15, 512


def weighted_centre(x: Floats, weights: Floats) -> Floats:
    """Return each term's weighted mean. For a constant term it is exactly the value."""
    centre = np.asarray(weights @ x / weights.sum())
    for place in np.flatnonzero(np.isclose(centre, x[0], rtol=1e-6, atol=0)):
        centre[place] = x[0, place] + weights @ (x[:, place] - x[0, place]) / weights.sum()
    return centre


def cross_products(
    x: Floats, centre: Floats, residuals: Floats, weights: Floats
) -> tuple[Floats, Floats]:
    """Return Xᵀ·residuals and Xᵀ·diag(weights)·X, where X is 1 and then `x` less its `centre`."""
    count = 1 + x.shape[1]
    size = max(_FEWEST_ROWS, _VALUES_AT_A_TIME // count)
    found = np.zeros((count + 1, count))
    piece, weighted = np.ones((count, size)), np.empty((count + 1, size))
    for start in range(0, len(x), size):
        rows = slice(start, start + size)
        piece, weighted = piece[:, : len(x) - start], weighted[:, : len(x) - start]
        np.subtract(x[rows].T, centre[:, None], out=piece[1:])
        np.multiply(piece, weights[rows], out=weighted[1:])
        weighted[0] = residuals[rows]
        found += weighted @ piece.T
    return found[0], found[1:]
