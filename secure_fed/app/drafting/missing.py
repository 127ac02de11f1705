"""Find the codes that stand for a missing value in one column, such as 999 among weights."""

import re
from collections import Counter
from collections.abc import Collection
from datetime import date

import numpy as np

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


def missing_codes(numbers: Counter[float]) -> list[float]:
    """Return the usual missing codes that lie far from the other values, or pile up among them."""
    values = np.array(sorted(numbers))
    rounded = values[np.abs(values * 1000 - np.round(values * 1000)) < 1e-3] if len(values) else []
    suspects = [float(value) for value in rounded if looks_like_missing_code(value)]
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


def _stands_apart(value: float, real: np.ndarray, numbers: Counter[float]) -> bool:
    low, high = real[0], real[-1]
    gap, span = max(low - value, value - high), high - low
    if gap <= 0:
        return False
    if value < 0 <= low:  # unless it continues a scale such as -1, 0, 1, or the tail of a spread
        is_tail = numbers[value] <= numbers[low] + 1 < max(numbers.values()) / 2 and low == 0
        goes_on = is_tail or value - 1 in numbers or len(real) <= 2 * _SMALL_SCALE
        return bool(gap > 1 or not goes_on)
    if abs(value) < 10:
        is_scale = value > 0 and high <= _SMALL_SCALE and all(real % 1 == 0)
        return bool(is_scale and gap >= 3 and (numbers[value] >= 3 or span <= 2))
    if value > 0 and value < low:
        return bool(gap > span)
    return bool(gap > (span / 2 if numbers[value] > 1 and abs(value) > 100 else span))


def _piles_up(value: float, real: np.ndarray, numbers: Counter[float]) -> bool:
    """Return whether a value is far commoner than its neighbours (and, if small, lies apart)."""
    if abs(value) < 10 or numbers[value] < _NEIGHBOURS or len(real) < 2 * _NEIGHBOURS:
        return False
    nearest = real[np.argsort(np.abs(real - value))[:_NEIGHBOURS]]
    usual = np.mean([numbers[neighbour] for neighbour in nearest])
    step = np.ptp(nearest) / (_NEIGHBOURS - 1)
    if max(real[0] - value, value - real[-1]) > 2 * step:
        return bool(numbers[value] > 2 * usual)
    return bool(abs(value) > 100 and numbers[value] > 5 * usual + 2)


def zero_is_detached(numbers: Counter[float]) -> bool:
    """Return whether the column has a 0, and no other value comes near it."""
    others = sorted(value for value in numbers if value != 0)
    return 0 in numbers and len(others) >= 10 and others[0] > others[len(others) // 2] / 4 > 0


def zero_stands_apart(numbers: Counter[float]) -> bool:
    """Return whether 0 is far below all other values, so that it might mean "not measured"."""
    others = np.array([value for value in numbers if value != 0])
    if 0 not in numbers or len(others) < 10 or others.min() < 0:
        return False
    low, high = np.quantile(
        others, [0.25, 0.75], weights=[numbers[value] for value in others], method="inverted_cdf"
    )
    return bool(low > 2.5 * (high - low) and others.min() > high - low)
