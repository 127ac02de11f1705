"""The leaves of the tree of bins for a number, which are the same for every column.

They are ordered like floating-point numbers: by sign, then by power of 2, and then by 40 binary
digits. So the tree needs no declared range, and whole numbers lie at the starts of its spans.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from secure_fed.analyses.inference.limbs import Floats
from secure_fed.plan.bins import Span

OCTAVE = 2**40  # the leaves from one power of 2 to the next
_BIAS = 128  # the octaves from 0 to 1
ZERO = 2 * _BIAS * OCTAVE
ROOT = Span(0, 2 * ZERO)


def leaves_of(values: ArrayLike) -> Floats:
    """Return the leaf of each value, which must not be NaN."""
    signed = np.clip(np.asarray(values, np.float64), -(2.0 ** (_BIAS - 1)), 2.0 ** (_BIAS - 1))
    fraction, exponent = np.frexp(np.abs(signed))
    sign, octaves = np.sign(signed), exponent - 1.0 + _BIAS
    offset = sign * octaves * OCTAVE + np.floor(sign * (2 * fraction - 1) * OCTAVE)
    return np.asarray(ZERO + np.where(octaves < 0, 0, offset))


def value_of(leaf: int) -> float:
    """Return the least value in a leaf."""
    octaves, digits = divmod(abs(leaf - ZERO), OCTAVE)
    size = math.ldexp(1 + digits / OCTAVE, octaves - _BIAS)
    return 0.0 if leaf == ZERO else math.copysign(size, leaf - ZERO)


def plainest(low: float, high: float) -> float:
    """Return the number with the fewest digits from `low` up to `high`, such as 54 or 0.1."""
    if low <= 0 < high:
        return 0.0
    rounded = (float(f"{(low + high) / 2:.{digits}e}") for digits in range(17))
    return next((value for value in rounded if low <= value < high), low)
