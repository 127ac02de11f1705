"""An Excel workbook with one visible table."""

import re
import warnings
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils.cell import column_index_from_string
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

from secure_fed.data import cells
from secure_fed.data.formats.grid import LINES_TO_FIND_HEADER, Grid, Line, find_header
from secure_fed.data.formats.source import refuse_expansion, text_of
from secure_fed.errors import InputError

MAX_UNPACKED = 2 * 2**30
_MOST_ROWS = 2**20  # Excel's own
_MERGED = re.compile(rb"mergeCell ref=.([A-Z]{1,3})(\d{1,7}):[A-Z]{1,3}(\d{1,7})[\"']")
_TO_BE_CALCULATED = re.compile(rb"fullCalcOnLoad=.(1|true)")
# What openpyxl lets through from a damaged file.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, LookupError, ValueError, SyntaxError, OSError)


class Workbook(Grid):
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as book:
            sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            samples = {sheet.title: self._sample(book, sheet) for sheet in sheets}
        tables = [title for title, sample in samples.items() if _is_table(sample)]
        if len(tables) > 1:
            titles = ", ".join(map(repr, tables))
            raise InputError(f"{path} has tables on the sheets {titles}; hide all but one")
        self._title = tables[0] if tables else None
        _, line, header = find_header(samples.get(self._title, []))
        super().__init__(path, header, line)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        with self.path.open("rb") as file:
            try:
                with zipfile.ZipFile(file) as archive:
                    unpacked = sum(member.file_size for member in archive.infolist())
                if unpacked > MAX_UNPACKED:
                    raise InputError(f"{self.path} unpacks to over 2 GiB; save it as CSV")
                refuse_expansion(self.path, unpacked, 8 * 2**20, 100)
                with warnings.catch_warnings(action="ignore"):  # of styles, which are not read
                    book = openpyxl.load_workbook(file, read_only=True, data_only=True)
                with closing(book):
                    yield book
            except InputError:
                raise
            except (*_DAMAGE, TypeError, OverflowError, RuntimeError) as error:
                raise InputError(
                    f"{self.path} is no readable workbook ({type(error).__name__}); "
                    "save it again as .xlsx, with no password"
                ) from None

    def _sample(self, book: Any, sheet: Any) -> list[Line]:
        with closing(self._stored(book, sheet)) as lines:
            return list(islice(lines, LINES_TO_FIND_HEADER))

    def _lines(self) -> Iterator[Line]:
        """A cell that is merged downward counts for each of its rows, as it looks."""
        with self._open() as book:
            sheet = book[self._title]
            merged, last = _merged_downward(sheet), 0
            held: dict[int, tuple[int, str]] = {}
            for number, row in self._stored(book, sheet):
                if number <= last:
                    raise ValueError("the rows are out of order")
                last = number
                for place, (end, text) in held.items():
                    if number <= end:
                        row += [""] * (place + 1 - len(row))
                        row[place] = row[place] or text
                if number > self.header_line:
                    spans = merged.get(number, ())
                    held |= {place: (end, row[place]) for place, end in spans if place < len(row)}
                yield number, row

    def _stored(self, book: Any, sheet: Any) -> Generator[Line, None, None]:
        """openpyxl's own rows hide which cells are formulas, and spell out every empty row."""
        with sheet._get_source() as source:
            for number, found in _Parser(source, book, sheet).parse():
                if number > _MOST_ROWS:
                    raise InputError(
                        f"{self.path} has a row {number:,}, past the end of any sheet; "
                        "save it again"
                    )
                texts = {cell["column"] - 1: text_of(cell["value"]) for cell in found}
                if filled := [place for place, text in texts.items() if text.strip()]:
                    row = [""] * (max(filled) + 1)
                    for place in filled:
                        row[place] = texts[place]
                    yield number, row

    def _misfit(self, row: list[str]) -> str | None:
        return "name the column, or clear the cell" if len(row) > len(self.header) else None


class _Parser(WorkSheetParser):  # type: ignore[misc]
    """Marks each formula whose value was never worked out."""

    def __init__(self, source: Any, book: Any, sheet: Any) -> None:
        dates = book.epoch, book._date_formats, book._timedelta_formats
        super().__init__(source, sheet._shared_strings, True, *dates)
        # A program that cannot calculate stores nothing, or stores 0 and asks Excel to do it.
        parts = [name for name in book._archive.namelist() if name.endswith("workbook.xml")]
        asks = any(_TO_BE_CALCULATED.search(book._archive.read(name)) for name in parts)
        self._placeholders = (None, 0) if asks else (None,)

    def parse_cell(self, element: Any) -> Any:
        cell = super().parse_cell(element)
        is_placeholder = cell["value"] in self._placeholders and cell["data_type"] == "n"
        if is_placeholder and element.find(FORMULA_TAG) is not None:
            cell["value"] = cells.UNCALCULATED
        return cell


def _is_table(sample: list[Line]) -> bool:
    return any(sum(map(bool, row)) > 1 for _, row in sample)


def _merged_downward(sheet: Any) -> dict[int, set[tuple[int, int]]]:
    """First row -> each merged cell's place and last row. A sheet lists them after its rows."""
    merged, tail = defaultdict(set), b""
    with sheet._get_source() as source:
        while piece := source.read(2**20):
            for letters, first, last in _MERGED.findall(tail + piece):
                merged[int(first)].add((column_index_from_string(letters.decode()) - 1, int(last)))
            tail = piece[-64:]
    return merged
