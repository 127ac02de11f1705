"""What the text in one cell of a table means."""

import math
import re
from collections.abc import Iterable
from decimal import Decimal
from enum import IntEnum

from secure_fed.study.keys.spelling import normalise

# The usual markers. Among categories some may be real values, which `markers.py` tells apart.
MISSING = frozenset({"", "?", "na", "n/a", "#n/a", "<na>", "nan", "null", "-", ".", "missing"})

# What stands in for a cell that has no value to give, and what is said if its column is used.
UNCALCULATED, NESTED = "=(formula)", "[(list)]"
UNREADABLE = {
    UNCALCULATED: "has no stored value; open the workbook in Excel or LibreOffice, and save it",
    NESTED: "is not one value; give each part a column of its own",
}

_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
_GROUPED = re.compile(r"(?<![\d.,])[1-9]\d{0,2}[.,]\d{3}(?![\deE.,])", re.ASCII)
_AT_MOST = re.compile(r"(?:<=?|=<|≤|under|below|less than) ?(\S+)|(\S+) or (?:less|under|younger)")
_AT_LEAST = re.compile(
    r"(?:>=?|=>|≥|over|above|(?:more|greater) than) ?(\S+)"
    r"|(\S+?)(?: ?\+| (?:or|and) (?:more|over|older|above))"
)
_MISSING_CODE = re.compile(r"-[1-9]|-?(9+[6-8]?|8+|7{2,}|6{3,}|9{2,}\.9+|8{2,}\.8+)|-(32768|1000+)")
_DURATION = re.compile(
    r"(?:(\d{1,5}) days?,? )?(-?)(\d{1,7}):([0-5]\d):([0-5]\d(?:\.\d+)?)", re.ASCII
)
_GAP_WORD = re.compile(
    r"unk(nown)?|n[./]?[dakr]\.?|refused|declined|pending|(do not|don['’]?t) know|no (answer|data)"
    r"|not (done|known|available|applicable|measured|recorded|tested|assessed|asked|reported)"
    r"|#(null!|div/0!|value!|num!|ref!)|\.[a-z_]|-{2,}|[–—]|\\n"
)
_LONGEST = 400  # characters in a number


class Censoring(IntEnum):
    """Where the true value lies, from the one that is written."""

    BELOW = -1
    EXACT = 0
    ABOVE = 1


def number(cell: str) -> float | None:
    """The cell's value, with a point or a comma as its decimal mark; None if it is no number."""
    text = cell.strip() if cell.isascii() else normalise(cell).replace("−", "-")
    if len(text) > _LONGEST or not _NUMBER.fullmatch(text):
        return None
    value = float(text.replace(",", "."))
    return value if math.isfinite(value) else None


def is_percentage(cell: str) -> bool:
    return cell.rstrip().endswith("%")


def exact(cell: str) -> float | None:
    """A number, a percentage as it is shown (45 for `45%`), or a duration in hours; else None."""
    if (value := number(cell)) is not None:
        return value
    if is_percentage(cell):
        return number(cell.rstrip()[:-1])
    if match := _DURATION.fullmatch(cell.strip()):
        days, sign, hours, minutes, seconds = match.groups("0")
        length = int(hours) + int(minutes) / 60 + float(seconds) / 3600
        return 24 * int(days) + (-length if sign else length)
    return None


def hundredth(value: float) -> float:
    """0.07 for 7, to the last digit."""
    return float(Decimal(repr(value)).scaleb(-2))


def amount(cell: str) -> tuple[float, Censoring] | None:
    """An `exact` value, or the limit in a censored one such as `<5` or `90+`; else None."""
    if (value := exact(cell)) is not None:
        return value, Censoring.EXACT
    text = normalise(cell) if len(cell) <= _LONGEST else ""
    for pattern, side in ((_AT_MOST, Censoring.BELOW), (_AT_LEAST, Censoring.ABOVE)):
        if (match := pattern.fullmatch(text)) and (v := exact(match[1] or match[2])) is not None:
            return v, side
    return None


def is_ambiguous(cell: str) -> bool:
    """`1,234` and `1.234` are about one, or over a thousand. Only other cells can tell."""
    return _GROUPED.search(cell) is not None


def is_grouped(cell: str) -> bool:
    """As `6,942.6`, `6.942,6` and `1 250 000` are."""
    return re.fullmatch(r"[+-]?\d{1,3}([.,\s'’]\d{3})+([.,]\d*)?", cell.strip()) is not None


def shows_decimal_mark(mark: str, cells: Iterable[str]) -> bool:
    """Whether some number has this mark, a point or a comma, where it cannot group thousands."""
    return any(mark in c and not is_ambiguous(c) and amount(c) is not None for c in cells)


def is_missing(cell: str) -> bool:
    return normalise(cell) in MISSING


def is_gap_word(cell: str) -> bool:
    """Such as `not done`, or Stata's `.a`. Among numbers, it means that there is none."""
    return _GAP_WORD.fullmatch(normalise(cell)) is not None


def looks_like_missing_code(value: float) -> bool:
    """Such as -9, 99, 998, -9999 and 8888. Whether it is one depends on its column."""
    return _MISSING_CODE.fullmatch(f"{value:.12g}") is not None
