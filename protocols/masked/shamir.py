"""Shamir's secret sharing over GF(65537), on all 16-bit limbs of a secret at once.

Site number i holds the value at x = i + 1. Elements are below 2¹⁷ and a dot product
has at most 256 terms, so int64 arithmetic is exact.
"""

import os
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

PRIME = 65_537
SHARE = np.dtype("<u4")
_LIMB = np.dtype("<u2")


def split(secret: bytes, threshold: int, sites: int) -> NDArray[np.uint32]:
    """Return a row of shares for each site. Any `threshold` rows give the secret, and no fewer."""
    limbs = np.frombuffer(secret, _LIMB)
    coefficients = _uniform(threshold * len(limbs)).reshape(threshold, len(limbs))
    coefficients[0] = limbs
    return (_powers(sites, threshold) @ coefficients % PRIME).astype(SHARE)


def combine(holders: Sequence[int], shares: NDArray[np.uint32]) -> bytes:
    """Rebuild a secret from the rows of the sites `holders`. A wrong row is not detected."""
    limbs = _weights_at_zero(tuple(holders)) @ (shares.astype(np.int64) % PRIME) % PRIME
    return bytes(limbs.astype(_LIMB).tobytes())


def _uniform(count: int) -> NDArray[np.int64]:
    # 65537 divides 2³² - 1, so all 32-bit draws but the largest reduce without bias.
    while True:
        draws = np.frombuffer(os.urandom(4 * count), SHARE).astype(np.int64)
        if draws.max(initial=0) < 2**32 - 1:
            return draws % PRIME


@lru_cache(maxsize=8)
def _powers(sites: int, threshold: int) -> NDArray[np.int64]:
    points = np.arange(1, sites + 1)
    powers = np.ones((sites, threshold), np.int64)
    for degree in range(1, threshold):
        powers[:, degree] = powers[:, degree - 1] * points % PRIME
    return powers


@lru_cache(maxsize=8)
def _weights_at_zero(holders: tuple[int, ...]) -> NDArray[np.int64]:
    points = [holder + 1 for holder in holders]
    weights = []
    for point in points:
        numerator = denominator = 1
        for other in points:
            if other != point:
                numerator = numerator * other % PRIME
                denominator = denominator * (other - point) % PRIME
        weights.append(numerator * pow(denominator, -1, PRIME) % PRIME)
    return np.array(weights, np.int64)
