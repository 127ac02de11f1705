"""What the text in one cell of a table means."""

import math
import re
from collections.abc import Iterable

from secure_fed.schema.spelling import normalise

MISSING = frozenset({"", "?", "na", "n/a", "#n/a", "<na>", "nan", "null", "-", ".", "missing"})

_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


def number(cell: str) -> float | None:
    """The cell's value, with a point or a comma as its decimal mark; None if it is no number."""
    text = cell.strip() if cell.isascii() else normalise(cell).replace("−", "-")
    if not _NUMBER.fullmatch(text):
        return None
    value = float(text.replace(",", "."))
    return value if math.isfinite(value) else None


def shows_decimal_commas(cells: Iterable[str]) -> bool:
    return any("," in c and number(c) is not None and not is_ambiguous(c) for c in cells)


def is_ambiguous(cell: str) -> bool:
    """`1,234` is about one, or over a thousand."""
    return _MAYBE_THOUSANDS.fullmatch(cell.strip()) is not None


def is_missing(cell: str) -> bool:
    return normalise(cell) in MISSING
