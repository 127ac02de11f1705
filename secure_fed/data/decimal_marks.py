"""Refuse a number such as `1,250` unless it is plain which mark is the decimal one.

A mark is never read as grouping digits, so the other cells decide only whether a cell is refused.
"""

import math
from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from secure_fed.data import cells
from secure_fed.data.formats.packed import any_has
from secure_fed.data.table_file import Chunk, TableFile

Floats = NDArray[np.float64]

_NAMES = {",": "comma", ".": "point"}


class DecimalMarks:
    """Checks the decimal marks in one file. `numbers` names its numeric columns."""

    def __init__(self, file: TableFile, numbers: Collection[str]) -> None:
        self._file, self._numbers = file, list(numbers)
        self._stated = file.reading.layout.decimal if file.separator else None

    def check(
        self,
        chunk: Chunk,
        name: str,
        texts: Sequence[str],
        values: Floats,
        span: Sequence[float] | None,
    ) -> None:
        """Raise if a mark is ambiguous. `texts` are read as `values`, and `span` is their range."""
        for mark in ",." if self._file.separator else ",":
            if mark == self._stated or not any_has(texts, mark):
                continue
            first = next(text for text in texts if mark in text)
            if self._stated:
                complaint = (
                    f"has a {_NAMES[mark]}, but this file's decimal mark is the "
                    f"{_NAMES[self._stated]}; save numbers with no thousands separator, or correct "
                    "sites.NAME.layout.decimal"
                )
                raise self._file.error(chunk, name, first, complaint)
            if cells.shows_decimal_mark(mark, texts):
                continue
            usual = self._nearest_mark(chunk, name) or self._mark_elsewhere(mark)
            is_checked = not self._file.reading.as_stored
            if usual != mark or (is_checked and fit_as_thousands(mark, texts, values, span)):
                complaint = (
                    f"may hold a decimal {_NAMES[mark]} or a thousands separator; save numbers "
                    "with a decimal point and no grouping, or state sites.NAME.layout.decimal"
                )
                raise self._file.error(chunk, name, first, complaint)

    def _nearest_mark(self, chunk: Chunk, name: str) -> str | None:
        """Return the decimal mark that this column shows or, failing that, another numeric one."""
        for names in ([name], self._numbers):
            for mark in ".,":
                if any(
                    cells.shows_decimal_mark(mark, chunk.coded(other).distinct) for other in names
                ):
                    return mark
        return None

    def _mark_elsewhere(self, doubtful: str) -> str:
        """Return the file's decimal mark. In a comma-separated file, a point is never doubted."""
        if doubtful == "." and self._file.separator == ",":
            return "."
        return "," if self._has_decimal_commas else "."

    @cached_property
    def _has_decimal_commas(self) -> bool:
        names = [name for name in self._file.header if name and not self._file.repeats(name)]
        return cells.shows_decimal_mark(",", self._file.spellings(names))


def fit_as_thousands(
    mark: str, texts: Sequence[str], values: Floats, span: Sequence[float] | None
) -> bool:
    """Return whether the marked numbers fit the others, or the range, far better as thousands."""
    has_mark = np.array([mark in text for text in texts])
    marked, others = np.abs(values[has_mark]), np.abs(values[~has_mark & (values != 0)])
    usual = np.median(others) if len(others) else max(map(abs, span or [0]))
    return bool(100 * np.median(marked) < usual < math.inf)
