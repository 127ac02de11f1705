"""Parse dates in their usual spellings into day numbers. The time of day is ignored."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import date, datetime
from functools import lru_cache

_TIME = re.compile(r"[T ,:]+\d{1,2}:\d{2}.*$")  # SAS writes 21JAN2020:09:30:00
_RUN_TOGETHER = re.compile(r"(\d{1,2})([a-z]{3})(\d{4})|((?:19|20)\d\d)(\d\d)(\d\d)", re.I)
_SHORT_YEAR = re.compile(r"\d{1,2}(([./-])\d{1,2}\2|[ -]?[a-z]{3}[ -]?)\d{2}", re.I)
_NUMERIC = re.compile(r"(\d{1,2})([./-])(\d{1,2})\2(\d{4})", re.ASCII)
_FORMATS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")


def readings(cell: str) -> Mapping[str, int]:
    """Return each day that the cell may mean, keyed by `day first`, `month first` or ""."""
    return _readings_of_day(_TIME.sub("", cell.strip()[:60]))


@lru_cache(maxsize=2**16)  # a column of times has few days, and `strptime` is slow
def _readings_of_day(text: str) -> Mapping[str, int]:
    found = {}
    if match := _NUMERIC.fullmatch(text):
        first, second, year = (int(match[group]) for group in (1, 3, 4))
        orders = {"day first": (second, first), "month first": (first, second)}
        if match[2] == ".":  # nobody writes the month first with dots
            orders = {"": (second, first)}
        for order, (month, day) in orders.items():
            with suppress(ValueError):
                found[order] = date(year, month, day).toordinal()
    elif re.search(r"\d{4}", text):
        parts = _RUN_TOGETHER.fullmatch(text)  # Stata's 27feb2020, or 20200227
        words = " ".join(filter(None, parts.groups()) if parts else re.split(r"[\s,./-]+", text))
        for spelling in _FORMATS if len(words.split()) == 3 else ():
            with suppress(ValueError):
                return {"": datetime.strptime(words, spelling).toordinal()}
    return found


def orders_shown(cells: Iterable[str]) -> set[str]:
    """Return the orders that some cell proves: 25/12/2020 can only be day first."""
    return {order for cell in cells if len(ways := readings(cell)) == 1 for order in ways} - {""}


def has_short_year(cell: str) -> bool:
    """Return whether the cell is a date with a two-digit year, such as `2/25/20`."""
    return _SHORT_YEAR.fullmatch(_TIME.sub("", cell.strip()[:60])) is not None
