"""Carry real numbers through sums of 32-bit integers, with no bound to choose.

A value is rounded to a multiple of 2⁻¹¹² and cut into limbs, like the digits of a long number.
Each limb is summed as a count, and is small enough that its sum over all sites cannot wrap.

So fine a grid could show how a total is divided among the sites. Two measures prevent that:

- The last bits of a float are its site's own rounding error, so `split` overwrites them with
  secret noise. A `Fraction` is exact, and is sent as it is.
- The sums of plain digits would show the carries between them, such as how many sites are above
  half of a limb's base. So each site moves a secret random amount from each limb to the next.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from secure_fed.methods import Summand
from secure_fed.privacy.randomness import SecureRandom

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Exact = NDArray[Any]  # of `Fraction`, and NaN for what was too large

_POINT = 112  # bits after the binary point
_LARGEST = 2**115
_TOO_LARGE: int = 2 ** (127 + _POINT)  # sent for a larger value; no sum of others reaches it
_FLOAT_BITS = 44  # of a float's 53, these are kept
_CARRY_BITS = 7  # of each limb, these are room for the random carries


def _layout(sites: int) -> tuple[int, int]:
    """Return the bits in a limb, and the number of limbs."""
    bits = 30 - _CARRY_BITS - (sites - 1).bit_length()
    return bits, math.ceil(_TOO_LARGE.bit_length() / bits)


class Limbs(Summand):
    """A summand that `split` fills, and whose total `join` reads."""


def exact_summand(name: str, shape: tuple[int, ...], sites: int) -> Summand:
    """Declare the summand that `split` fills for this shape. Its first axis is the limbs."""
    return Limbs(name, (_layout(sites)[1], *shape), kind="count")


def _on_grid(value: Fraction | float, draw: Callable[[int], bytes]) -> int:
    if not -_LARGEST < value < _LARGEST:
        # The noise keeps the total of the other sites from showing beside it.
        return _TOO_LARGE + (int.from_bytes(draw(30)) >> 3)
    whole: int = round(value * 2**_POINT)
    spare = whole.bit_length() - _FLOAT_BITS
    if isinstance(value, float) and spare > 0:
        whole += int.from_bytes(draw(spare // 8 + 1)) % 2**spare - 2 ** (spare - 1)
    return whole


def split(values: ArrayLike, sites: int) -> Floats:
    """Cut floats or fractions into limbs. One that is not finite, or over 4e34, sums to NaN."""
    given, (bits, count), draw = np.asarray(values), _layout(sites), SecureRandom().random_bytes
    rest, limbs = np.array([_on_grid(value, draw) for value in given.ravel().tolist()], object), []
    for _ in range(count - 1):
        carries = np.frombuffer(draw(given.size), np.int8) >> 8 - _CARRY_BITS
        above = ((rest + 2 ** (bits - 1)) >> bits) + carries.astype(object)
        limbs.append(rest - (above << bits))
        rest = above
    return np.array([*limbs, rest], np.float64).reshape(count, *given.shape)


def _wholes(limbs: Floats, sites: int) -> list[int]:
    bits, digits = _layout(sites)[0], limbs.reshape(len(limbs), -1).astype(np.int64).astype(object)
    whole = np.zeros(digits.shape[1], object)
    for digit in digits[::-1]:
        whole = (whole << bits) + digit
    return list(whole)


def join(limbs: Floats, sites: int) -> Exact:
    """Return the sum of the sites' values, from the sums of their limbs."""
    wholes = _wholes(limbs, sites)
    values = [Fraction(v, 2**_POINT) if v < _TOO_LARGE // 2 else math.nan for v in wholes]
    return np.array(values, object).reshape(limbs.shape[1:])


def join_floats(limbs: Floats, sites: int) -> Floats:
    """Return the floats that are nearest to what `join` gives."""
    values = [v / 2**_POINT if v < _TOO_LARGE // 2 else math.nan for v in _wholes(limbs, sites)]
    return np.array(values, np.float64).reshape(limbs.shape[1:])


def join_matrix(limbs: Floats, sites: int) -> Floats:
    """Return the symmetric matrix whose upper triangle was summed, row by row."""
    upper = np.zeros((math.isqrt(2 * limbs.shape[1]),) * 2)
    upper[np.triu_indices(len(upper))] = join_floats(limbs, sites)
    return upper + np.triu(upper, 1).T


def exact_sum(values: Floats, counts: Floats) -> Fraction | float:
    """Round each value to the grid and return their exact sum, or NaN if one is too large.

    Each value is added as many times as its count. A total of such sums is the same however the
    rows are divided among the sites.
    """
    if not np.all(np.abs(values) < float(_LARGEST)):
        return math.nan
    total, rest = Fraction(0), np.rint(values * 2.0**_POINT) * 2.0**-_POINT
    room = int(counts.sum()).bit_length() + 1
    while largest := float(np.abs(rest).max(initial=0)):
        # Adding a large power of two keeps just the leading bits, whose sum cannot be rounded.
        large = math.ldexp(1, math.frexp(largest)[1] + room)
        leading = (rest + large) - large
        total, rest = total + Fraction(float(leading @ counts)), rest - leading
    return total


def moments(values: Floats) -> list[Fraction | float]:
    """Return the exact count, sum and sum of squares, so that the variance loses no digits."""
    distinct, times = np.unique(values, return_counts=True)
    counts = times.astype(np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        high = distinct * (2**27 + 1)
        high -= high - distinct  # the first 26 bits, so that each product below is exact
        low = distinct - high
        squares = sum(exact_sum(part, counts) for part in (high * high, 2 * high * low, low * low))
    return [len(values), exact_sum(distinct, counts), squares]


def mean_and_deviation(count: Fraction, total: Fraction, squares: Fraction) -> tuple[float, float]:
    """Return the mean and sample deviation from summed `moments`, or NaN with too few rows."""
    if count < 2:
        return float(total) if count else math.nan, math.nan
    mean, variance = float(total / count), float((squares - total**2 / count) / (count - 1))
    is_rounding = variance < max((1e-14 * mean) ** 2, 2.0 ** (12 - _POINT))
    return mean, 0.0 if is_rounding else math.sqrt(variance)
