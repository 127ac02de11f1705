"""Find the codes that stand for a missing value in one column, such as 999 among weights."""

import re
from collections.abc import Collection
from datetime import date

import numpy as np

from secure_fed.app.drafting.number_counts import NumberCounts
from secure_fed.data.cells import looks_like_missing_code, number

_NO_DATE = re.compile(r"[0./-]{8,10}|[9./-]{8,10}|[8./-]{8,10}")
# Where the calendars of Excel, SQL Server, SPSS, SAS, Stata and Unix begin.
_FIRST_DAYS = ("1899-12-30", "1899-12-31", "1900-01-01", "1753-01-01", "1960-01-01", "1970-01-01")
_YEARS = 1850, 2099  # of a record's dates
_NEIGHBOURS = 5
_SMALL_SCALE = 5  # 9 is a code only beside answers that go no higher


def is_code_among_words(cell: str) -> bool:
    """Return whether a cell among words or dates is a missing code, such as -99. A digit is not."""
    value = number(cell)
    return value is not None and not 0 <= value < 10 and looks_like_missing_code(value)


def is_no_date(cell: str) -> bool:
    """Return whether a cell is a placeholder for a date: `0000-00-00`, `99/99/9999` or -9999."""
    return _NO_DATE.fullmatch(cell.strip()) is not None or is_code_among_words(cell)


def missing_days(days: Collection[int]) -> set[int]:
    """Return the days that are placeholders: in years such as 9999, or an outlying epoch."""
    found = {day for day in days if not _YEARS[0] < date.fromordinal(day).year < _YEARS[1]}
    firsts = {date.fromisoformat(day).toordinal() for day in _FIRST_DAYS}.intersection(days)
    if not (real := {*days} - found - firsts):
        return set()
    low, high = min(real), max(real)
    return found | {day for day in firsts if low - day > max(365, (high - low) / 5)}


def missing_codes(numbers: NumberCounts) -> list[float]:
    """Return the usual missing codes that lie far from the other values, or pile up among them."""
    values = numbers.values
    rounded = values[np.abs(values * 1000 - np.round(values * 1000)) < 1e-3]
    suspects = list(filter(looks_like_missing_code, rounded.tolist()))
    real = values[~np.isin(values, suspects)]
    if len(real) < 2:
        return []
    codes = []
    # From the nearest outward: 88 and 99 continue a column of pulse rates, and 999 does not.
    for value in sorted(suspects, key=lambda v: max(real[0] - v, v - real[-1])):
        if _stands_apart(value, real, numbers) or _piles_up(value, real, numbers):
            codes.append(value)
        else:
            real = np.insert(real, np.searchsorted(real, value), value)
    return sorted(codes)


def _stands_apart(value: float, real: np.ndarray, numbers: NumberCounts) -> bool:
    low, high = real[0], real[-1]
    gap, span = max(low - value, value - high), high - low
    if gap <= 0:
        return False
    if value < 0 <= low:  # unless it continues a scale such as -1, 0, 1, or the tail of a spread
        is_tail = (
            numbers.rows_with(value) <= numbers.rows_with(low) + 1 < numbers.counts.max() / 2
            and low == 0
        )
        goes_on = is_tail or numbers.rows_with(value - 1) > 0 or len(real) <= 2 * _SMALL_SCALE
        return bool(gap > 1 or not goes_on)
    if abs(value) < 10:
        is_scale = value > 0 and high <= _SMALL_SCALE and all(real % 1 == 0)
        return bool(is_scale and gap >= 3 and (numbers.rows_with(value) >= 3 or span <= 2))
    if value > 0 and value < low:
        return bool(gap > span)
    return bool(gap > (span / 2 if numbers.rows_with(value) > 1 and abs(value) > 100 else span))


def _piles_up(value: float, real: np.ndarray, numbers: NumberCounts) -> bool:
    """Return whether a value is far commoner than its neighbours (and, if small, lies apart)."""
    if abs(value) < 10 or numbers.rows_with(value) < _NEIGHBOURS or len(real) < 2 * _NEIGHBOURS:
        return False
    nearest = real[np.argsort(np.abs(real - value))[:_NEIGHBOURS]]
    usual = np.mean(list(map(numbers.rows_with, nearest)))
    step = np.ptp(nearest) / (_NEIGHBOURS - 1)
    if max(real[0] - value, value - real[-1]) > 2 * step:
        return bool(numbers.rows_with(value) > 2 * usual)
    return bool(abs(value) > 100 and numbers.rows_with(value) > 5 * usual + 2)


def zero_is_detached(numbers: NumberCounts) -> bool:
    """Return whether the column has a 0, and no other value comes near it."""
    others = numbers.without([0]).values
    if len(others) == len(numbers) or len(others) < 10:
        return False
    return bool(others[0] > others[len(others) // 2] / 4 > 0)


def zero_stands_apart(numbers: NumberCounts) -> bool:
    """Return whether 0 is far below all other values, so that it might mean "not measured"."""
    others = numbers.without([0])
    if len(others) == len(numbers) or len(others) < 10 or others.low < 0:
        return False
    low, high = np.quantile(
        others.values, [0.25, 0.75], weights=others.counts, method="inverted_cdf"
    )
    return bool(low > 2.5 * (high - low) and others.low > high - low)
