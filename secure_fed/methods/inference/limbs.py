"""Real numbers through sums of 32-bit integers, with no bound to choose and no loss to speak of.

A value is rounded to a multiple of 2⁻¹¹² and cut into limbs, like the digits of a long number.
Each limb is summed as a count, and is small enough that its sum over all sites cannot wrap.
Limbs run from minus to plus half their base, so that their sums do not count the sites' signs.
"""

import math
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from secure_fed.methods import Summand

Floats = NDArray[np.float64]
Exact = NDArray[Any]  # of `Fraction`, and NaN for what was too large

_POINT = 112  # bits after it
_LARGEST = 2**115
_TOO_LARGE = 2 ** (127 + _POINT)  # what a site sends in such a value's place: no others reach it


def _layout(sites: int) -> tuple[int, int]:
    """The bits of a limb, and the number of limbs."""
    bits = 30 - (sites - 1).bit_length()
    return bits, math.ceil(_TOO_LARGE.bit_length() / bits)


def exact_summand(name: str, shape: tuple[int, ...], sites: int) -> Summand:
    """The summand that `split` fills for values of this shape. Its first axis is the limbs."""
    return Summand(name, (_layout(sites)[1], *shape), kind="count")


def split(values: ArrayLike, sites: int) -> Floats:
    """A site's floats or fractions as limbs. One that is not finite, or over 4e34, sums to NaN."""
    given, (bits, count) = np.asarray(values), _layout(sites)
    whole = [
        round(v * 2**_POINT) if abs(v) < _LARGEST else _TOO_LARGE for v in given.ravel().tolist()
    ]
    rest, limbs = np.array(whole, object), []
    for _ in range(count - 1):
        above = (rest + 2 ** (bits - 1)) >> bits
        limbs.append(rest - (above << bits))
        rest = above
    return np.array([*limbs, rest], np.float64).reshape(count, *given.shape)


def join(limbs: Floats, sites: int) -> Exact:
    """The sum of the sites' values, from the sums of their limbs."""
    bits, digits = _layout(sites)[0], limbs.reshape(len(limbs), -1).astype(np.int64).astype(object)
    whole = np.zeros(digits.shape[1], object)
    for digit in digits[::-1]:
        whole = (whole << bits) + digit
    values = [Fraction(v, 2**_POINT) if v < _TOO_LARGE // 2 else math.nan for v in whole]
    return np.array(values, object).reshape(limbs.shape[1:])


def moments(values: Floats) -> list[Fraction | float]:
    """The count, sum and sum of squares, with no digit of the spread lost to a large mean."""
    if len(values) == 0:
        return [0, 0, 0]
    with np.errstate(over="ignore", invalid="ignore"):
        centre = float(values.mean())
        first, second = (float(np.sum((values - centre) ** power)) for power in (1, 2))
    if not math.isfinite(second):
        return [len(values), math.nan, math.nan]
    count, shift, rest = len(values), Fraction(centre), Fraction(first)
    return [count, count * shift + rest, Fraction(second) + shift * (2 * rest + count * shift)]


def mean_and_deviation(count: Fraction, total: Fraction, squares: Fraction) -> tuple[float, float]:
    """From summed `moments`. The deviation is the sample's, and either is NaN with too few."""
    if count < 2:
        return float(total) if count else math.nan, math.nan
    mean, variance = float(total / count), float((squares - total**2 / count) / (count - 1))
    is_rounding = variance < max((1e-14 * mean) ** 2, 2.0 ** (12 - _POINT))
    return mean, 0.0 if is_rounding else math.sqrt(variance)
