"""Parse many numbers such as `-12.5` straight from their bytes, to the very bits of `float`."""

import numpy as np
from numpy.typing import NDArray

from secure_fed.data.formats.packed import PackedTexts

Floats = NDArray[np.float64]

_AT_A_TIME = 8192  # texts, whose arrays stay in the processor's cache
_WIDEST = 24  # bytes
_POWERS = np.array([float(10**places) for places in range(23)])  # no higher one is exact
_DOUBT = 2.0**-30  # of a correction, whose own error is far less


def plain_decimals(texts: PackedTexts) -> Floats:
    """Return each text's number if it is digits with at most a minus and a decimal mark, else NaN.

    A number that has over 18 digits, or lies midway between two floats, may be NaN too.
    """
    codes, values = texts.codes, np.empty(len(texts))
    for start in range(0, len(texts), _AT_A_TIME):
        rows = slice(start, start + _AT_A_TIME)
        values[rows] = _parsed(codes[rows, :_WIDEST].T.copy())
    if codes.shape[1] > _WIDEST:
        values[codes[:, _WIDEST] > 0] = np.nan
    return values


def _parsed(codes: NDArray[np.uint8]) -> Floats:
    """Parse the texts whose bytes are given as (width, texts)."""
    digits = codes - np.uint8(ord("0"))
    is_digit, is_mark = digits < 10, (codes == ord(".")) | (codes == ord(","))
    is_negative = codes[0] == ord("-")
    count, marks, length = (own.sum(0, np.uint8) for own in (is_digit, is_mark, codes > 0))
    ends = np.arange(1, len(codes) + 1, dtype=np.uint8)[:, None]
    places = (length - (is_mark * ends).max(0)) * marks
    whole, fits = _whole_numbers(digits * is_digit, is_digit * np.uint8(9) + np.uint8(1))
    is_plain = (count > 0) & (marks <= 1) & (count + marks + is_negative == length)
    is_plain &= fits & (places < len(_POWERS))
    values = _quotients(whole * is_plain, _POWERS.take(places, mode="clip"))
    values[~is_plain] = np.nan
    np.copysign(values, 0.5 - is_negative, out=values)
    return values


def _whole_numbers(
    digits: NDArray[np.integer], bases: NDArray[np.integer]
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Return the number that each text's digits spell, and whether it is small enough to be right.

    A byte that is no digit has the digit 0 and the base 1.
    """
    for kind in (np.uint8, np.uint16, np.uint32):  # join the digits in twos, fours and eights
        digits, bases = digits.astype(kind, copy=False), bases.astype(kind, copy=False)
        digits, bases = digits[::2] * bases[1::2] + digits[1::2], bases[::2] * bases[1::2]
    whole, rough = digits[0].astype(np.int64), digits[0].astype(np.float64)
    for eight, base in zip(digits[1:], bases[1:], strict=True):
        whole, rough = whole * base + eight, rough * base + eight
    return whole, rough < 2.0**62


def _quotients(whole: NDArray[np.int64], powers: Floats) -> Floats:
    """Return the float nearest to each quotient, or NaN where that is too close to call.

    A float cannot hold 17 digits, so a first quotient is corrected by its remainder. Dekker's
    product gives that remainder without the rounding of a multiplication.
    """
    rounded = whole.astype(np.float64)
    first = rounded / powers
    (a, b), (c, d), product = _halves(first), _halves(powers), first * powers
    remainder = (rounded - product) - (a * c - product + a * d + b * c + b * d)
    correction = (remainder + (whole - rounded.astype(np.int64))) / powers
    nearer, further = (first + correction * share for share in (1 - _DOUBT, 1 + _DOUBT))
    return np.where(nearer == further, nearer, np.nan)


def _halves(values: Floats) -> tuple[Floats, Floats]:
    """Split each value into two of 26 bits, whose products are exact."""
    scaled = values * (2.0**27 + 1)
    high = scaled - (scaled - values)
    return high, values - high
