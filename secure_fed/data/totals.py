"""Detect a row of totals or averages, which would be mistaken for a patient.

Such a row is refused and never dropped. Whether a row is a total depends on the other rows, and
under differential privacy no row may decide whether another one is used.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from secure_fed.data import cells
from secure_fed.data.formats.coded import CodedCells
from secure_fed.data.formats.packed import run_together
from secure_fed.data.formats.source import Block
from secure_fed.errors import InputError

_CAPTION = re.compile(
    r"^ *((grand|sub|overall)[ -]?)?(totals?|totale|totaal|totaux|sum|summe|somme|suma|gesamt\w*"
    r"|insgesamt|ergebnis|overall|mean|average|avg|mittelwert|moyenne|median|count|sd|std ?dev"
    r"|min(imum)?|max(imum)?)( *[:(=].*| of .*)? *$|^.{1,40} (sub)?total *$",
    re.IGNORECASE | re.MULTILINE,
)
# Each caption contains one of these.
_STEMS = (
    *("tota", "sum", "somme", "gesamt", "ergebnis", "overall", "mean", "average", "avg", "mittel"),
    *("moyenne", "median", "count", "sd", "std", "min", "max"),
)
_FOOT = 5  # this many rows at the end may be totals with no caption
_NEARBY = 20  # rows
_MOST_CAPTIONS = 1000

Floats = NDArray[np.float64]


def refusing_totals(path: Path, read: Callable[[], Iterator[Block]]) -> Iterator[Block]:
    """Pass on the blocks that `read` gives, but raise `InputError` if a row sums up the others.

    The file is read a second time only if a caption or a very large number suggests such a row.
    """
    is_cleared = False
    foot: list[Sequence[str]] = []
    for lines, columns in read():
        foot = [*foot, *zip(*(own[-_FOOT - _NEARBY :] for own in columns), strict=True)]
        foot = foot[-_FOOT - _NEARBY :]
        captions = CodedCells.of(columns[0]).distinct, [*chain(*foot[-_FOOT:])]
        if not is_cleared and (any(map(_has_caption, captions)) or _towers(foot)):
            if line := _line_of_totals(read()):
                raise InputError(
                    f"{path}, line {line} is a row of totals or averages, not a patient; "
                    "delete that row"
                )
            is_cleared = True
        yield lines, columns


def _has_caption(texts: Sequence[str]) -> bool:
    letters = run_together(texts).encode(errors="surrogatepass").translate(None, b"0123456789.-")
    if letters.isascii() and not any(map(letters.decode().lower().__contains__, _STEMS)):
        return False  # this is much quicker to see, in a column of numbers or identifiers
    return _CAPTION.search("\n".join(text[:100] for text in texts)) is not None


def _numbers(columns: Sequence[Sequence[str]]) -> Floats:
    """Return the cells as numbers of shape (rows, columns), with NaN for any other text."""
    coded = map(CodedCells.of, columns)
    values = [cells.exact_values(column.distinct)[column.places] for column in coded]
    return np.array(values).T.clip(-1e300, 1e300)


def _towers(rows: Sequence[Sequence[str]]) -> bool:
    """Return whether one of the last rows has a number as large as the sum of those above it."""
    values = np.nan_to_num(_numbers(list(zip(*rows, strict=True))))
    before, filled = values.cumsum(0) - values, (values != 0).cumsum(0)
    return bool(((abs(values) >= 0.99 * abs(before)) & (values != 0) & (filled > 3))[-_FOOT:].any())


@dataclass(frozen=True)
class _Suspect:
    """A row that may be a total. `above` has the sums, counts and non-zero counts before it."""

    line: int
    values: Floats
    above: Floats
    caption: str = ""
    is_among_digits: bool = False  # whether its caption stands among numbers or identifiers

    def sums_up(self, others: Floats) -> bool:
        """Return whether this row holds the sums, means or counts of the rows in `others`."""
        (total, count, filled), known = others, ~np.isnan(self.values)
        sums = np.isclose(self.values, total, rtol=1e-3, atol=0) & (filled >= 3)
        means = np.isclose(self.values, total / count.clip(min=1), rtol=0.01, atol=0.005)
        all_fit = bool((sums | means | (self.values == count))[known].all())
        if self.caption and all_fit and (means & (count >= _NEARBY)).sum() >= 2:
            return True
        many = int((sums & (filled >= 10)).sum())
        is_many = many >= max(2, known.sum() / 20)  # of many columns, two may match by chance
        return is_many or (all_fit and (many > 0 or sums.sum() >= 2 - bool(self.caption)))


def _line_of_totals(blocks: Iterator[Block]) -> int | None:
    captioned, last = list[_Suspect](), list[_Suspect]()
    total: Floats = np.zeros(1)
    for lines, columns in blocks:
        values, foot = _numbers(columns), range(len(lines))[-_FOOT:]
        first = CodedCells.of(columns[0])
        is_caption = np.array([_CAPTION.match(text) is not None for text in first.distinct])
        places = dict.fromkeys(np.flatnonzero(is_caption[first.places]).tolist(), 0)
        places |= {r: n for r in foot for n, own in enumerate(columns) if _CAPTION.match(own[r])}
        parts = np.stack([np.nan_to_num(values), ~np.isnan(values), np.nan_to_num(values) != 0], 1)
        parts[list(places)] = 0
        above, total = total + parts.cumsum(0) - parts, total + parts.sum(0)
        for row, place in sorted(places.items())[: _MOST_CAPTIONS - len(captioned)]:
            caption, column = columns[place][row].strip().casefold(), columns[place]
            others = [t for t in column[max(0, row - _NEARBY) : row + _NEARBY] if t.strip()]
            others = [text for text in others if not _CAPTION.match(text)]
            is_odd = len(set(others)) >= 5 and all(re.search(r"\d", text) for text in others)
            captioned.append(_Suspect(lines[row], values[row], above[row].copy(), caption, is_odd))
        last = [*last, *(_Suspect(lines[row], values[row], above[row]) for row in foot)][-_FOOT:]
    found = [suspect.line for suspect in last if suspect.sums_up(suspect.above)]
    uses, previous = Counter(suspect.caption for suspect in captioned), np.zeros_like(total)
    for suspect in captioned:
        is_rare = uses[suspect.caption] <= max(1, total[1].max() / 8)  # else it is a category
        spans = suspect.above, suspect.above - previous, total
        if (suspect.is_among_digits and uses[suspect.caption] == 1) or (
            is_rare and any(map(suspect.sums_up, spans[: 3 if uses[suspect.caption] == 1 else 2]))
        ):
            found.append(suspect.line)
        previous = suspect.above
    return min(found, default=None)
