"""Parse the text of one cell: numbers, percentages, limits and markers for a missing value."""

import math
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from secure_fed.data.formats.decimals import plain_decimals
from secure_fed.data.formats.packed import PackedTexts, any_has, run_together, taken
from secure_fed.study.keys.spelling import normalise

# The usual markers for a missing value. `markers.py` decides when one is a real category.
MISSING = frozenset({"", "?", "na", "n/a", "#n/a", "<na>", "nan", "null", "-", ".", "missing"})

# Placeholders for cells that cannot be read, and the complaint if such a cell's column is used.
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
_MOST_WORDS = 100  # among more, it is quicker to look at each cell than to try it as a number
_PLAIN = re.compile(r"[a-z0-9_.-]*")


class Censoring(IntEnum):
    """Whether the true value lies below, at or above the one that is written."""

    BELOW = -1
    EXACT = 0
    ABOVE = 1


def number(cell: str) -> float | None:
    """Return the cell's number, with a point or a comma as its decimal mark, or None."""
    text = cell.strip() if cell.isascii() else normalise(cell).replace("−", "-")
    if len(text) > _LONGEST or not _NUMBER.fullmatch(text):
        return None
    value = float(text.replace(",", "."))
    return value if math.isfinite(value) else None


def numbers(texts: Sequence[str]) -> NDArray[np.float64]:
    """Return each cell's `number`, or NaN. It is much quicker than asking for each in turn."""
    if isinstance(texts, PackedTexts):
        values = plain_decimals(texts)
        others = np.flatnonzero(np.isnan(values) & ~_are_letters(texts.codes[:, 0]))
        values[others] = numbers(list(taken(texts, others)))
        return values
    joined = "".join(texts)
    if not joined.isascii() or "_" in joined or max(map(len, texts), default=0) > _LONGEST:
        return np.array(list(map(number, texts)), np.float64)  # None becomes NaN
    # Of the cells that are left, `float` takes none but numbers, infinities and NaN.
    rest = iter([text.replace(",", ".") for text in texts] if "," in joined else texts)
    found: list[float | None] = []
    for _ in range(_MOST_WORDS):
        try:
            found.extend(map(float, rest))
            break
        except ValueError:
            found.append(number(texts[len(found)]))
    found += map(number, texts[len(found) :])
    values = np.array(found, np.float64)
    return np.where(np.isfinite(values), values, np.nan)


def _are_letters(codes: NDArray[np.uint8]) -> NDArray[np.bool_]:
    return (codes | 0x20) - np.uint8(ord("a")) < 26


def is_percentage(cell: str) -> bool:
    return cell.rstrip().endswith("%")


def exact(cell: str) -> float | None:
    """Return a cell's number, its percentage (45 for `45%`) or its duration in hours, or None."""
    if (value := number(cell)) is not None:
        return value
    if is_percentage(cell):
        return number(cell.rstrip()[:-1])
    if match := _DURATION.fullmatch(cell.strip()):
        days, sign, hours, minutes, seconds = match.groups("0")
        length = int(hours) + int(minutes) / 60 + float(seconds) / 3600
        return 24 * int(days) + (-length if sign else length)
    return None


def exact_values(texts: Sequence[str]) -> NDArray[np.float64]:
    """Return each cell's `exact` value, or NaN."""
    values = numbers(texts)
    others = np.flatnonzero(np.isnan(values))
    values[others] = np.array(list(map(exact, taken(texts, others))), np.float64)
    return values


def hundredth(value: float) -> float:
    """Divide by 100 in decimal, so that 7 gives exactly the float 0.07."""
    return float(Decimal(repr(value)).scaleb(-2))


def amount(cell: str) -> tuple[float, Censoring] | None:
    """Return an `exact` value, or the limit of one such as `<5` or `90+`, with its censoring."""
    if (value := exact(cell)) is not None:
        return value, Censoring.EXACT
    text = normalise(cell) if len(cell) <= _LONGEST else ""
    for pattern, side in ((_AT_MOST, Censoring.BELOW), (_AT_LEAST, Censoring.ABOVE)):
        if (match := pattern.fullmatch(text)) and (v := exact(match[1] or match[2])) is not None:
            return v, side
    return None


def may_have_amounts(words: Sequence[str]) -> bool:
    """Return False if plainly none of these cells, which are not numbers, is an `amount`."""
    joined = run_together(words).lower()
    has_limit = any(word in joined for word in ("under", "below", "over", "above"))
    return has_limit or _PLAIN.fullmatch(joined) is None


def is_ambiguous(cell: str) -> bool:
    """Return whether a mark may be a decimal mark or a thousands separator, as in `1,234`."""
    return _GROUPED.search(cell) is not None


def is_grouped(cell: str) -> bool:
    """Return whether the digits are grouped, as in `6,942.6`, `6.942,6` and `1 250 000`."""
    return re.fullmatch(r"[+-]?\d{1,3}([.,\s'’]\d{3})+([.,]\d*)?", cell.strip()) is not None


def shows_decimal_mark(mark: str, cells: Iterable[str]) -> bool:
    """Return whether some number has this mark where it cannot be a thousands separator."""
    if isinstance(cells, PackedTexts) and not any_has(cells, mark):
        return False
    return any(mark in c and not is_ambiguous(c) and amount(c) is not None for c in cells)


def normalised(texts: Sequence[str]) -> Sequence[str]:
    """Return each cell as `normalise` does, but much sooner for identifiers."""
    joined = run_together(texts)
    if not joined.isascii() or _PLAIN.fullmatch(joined.lower()) is None:
        return list(map(normalise, texts))
    if isinstance(texts, PackedTexts):
        first = texts.codes[:, 0]
        is_whole = np.strings.isdigit(texts.array) & (np.strings.str_len(texts.array) < 20)
        if (_are_letters(first) | (first == 0) | (is_whole & (first != ord("0")))).all():
            return PackedTexts(np.frombuffer(texts.array.tobytes().lower(), texts.array.dtype))
    return [
        t if t[:1].isalpha() or (t.isdigit() and t[0] != "0" and len(t) < 20) else normalise(t)
        for t in map(str.lower, texts)
    ]


def is_missing(cell: str) -> bool:
    """Return whether the cell is blank, or is one of the usual markers such as `NA`."""
    return normalise(cell) in MISSING


def is_gap_word(cell: str) -> bool:
    """Return whether the cell says that there is no value, as `not done` and Stata's `.a` do."""
    return _GAP_WORD.fullmatch(normalise(cell)) is not None


def looks_like_missing_code(value: float) -> bool:
    """Return whether a number is a customary missing code, such as -9, 99, 998 or 8888."""
    return _MISSING_CODE.fullmatch(f"{value:.12g}") is not None
