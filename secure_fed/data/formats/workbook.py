"""Read an Excel workbook's table, whether it is stored as `.xlsx` or as `.xls`."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path

from secure_fed.data.formats.grid import Grid, Line, find_header, top_lines
from secure_fed.data.formats.source import Reading, percent_text, text_of
from secure_fed.errors import InputError

_LITERAL = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]')  # the parts of a format that are not digits


@dataclass(frozen=True)
class Sheet:
    """A visible sheet. `merged` has each merged cell's first line, last line and column."""

    title: str
    rows: Callable[[], Iterable[Line]]
    merged: Sequence[tuple[int, int, int]]

    def lines(self) -> Iterator[Line]:
        """Yield each row that is not blank, up to its last filled cell."""
        for number, row in self.rows():
            while row and not row[-1].strip():
                row.pop()
            if row:
                yield number, row


class Workbook(Grid):
    """A workbook that has a table on only one of its visible sheets."""

    def __init__(self, path: Path, sheets: Iterable[Sheet], reading: Reading) -> None:
        tables = [sheet for sheet in sheets if _is_table(sheet)]
        if len(tables) > 1:
            titles = ", ".join(repr(sheet.title) for sheet in tables)
            raise InputError(f"{path} has tables on the sheets {titles}; hide all but one")
        self._sheet = tables[0] if tables else Sheet("", list, ())
        _, line, header = find_header(top_lines(self._sheet.lines(), reading), reading)
        super().__init__(path, header, line)

    def _lines(self) -> Iterator[Line]:
        """Yield the rows, repeating a vertically merged cell in each row that it covers."""
        merged, held = defaultdict(list), dict[int, tuple[int, str]]()
        for first, last, place in self._sheet.merged:
            merged[first].append((place, last))
        for number, row in self._sheet.lines():
            for place, (end, text) in held.items():
                if number <= end:
                    row += [""] * (place + 1 - len(row))
                    row[place] = row[place] or text
            if number > self.header_line:
                spans = merged.get(number, ())
                held |= {place: (end, row[place]) for place, end in spans if place < len(row)}
            yield number, row

    def _misfit(self, row: list[str]) -> str | None:
        return "name the column, or clear the cell" if len(row) > len(self.header) else None


def _is_table(sheet: Sheet) -> bool:
    return any(sum(map(bool, row)) > 1 for _, row in islice(sheet.lines(), 200))


@cache
def changes_meaning(format_: str) -> bool:
    """Return whether a number's format shows it as a percentage, or with leading zeros."""
    return re.search(r"%|^0{2,}$", _LITERAL.sub("", format_).split(";")[0]) is not None


def cell_text(value: object, format_: str = "") -> str:
    """Return a cell as the sheet shows it, but with all of a number's digits."""
    if not isinstance(value, float):
        return text_of(value)
    is_whole = value.is_integer() and abs(value) < 1e16
    if format_ and changes_meaning(format_):
        digits = _LITERAL.sub("", format_).split(";")[0]
        if "%" in digits:
            return percent_text(value)
        if is_whole:
            return f"{value:0{len(digits)}.0f}"
    return str(int(value) if is_whole else value)
