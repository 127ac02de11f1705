"""Read the sheets of an `.xls` file (Excel 97 to 2003) with xlrd, which gives their formats too."""

import datetime
import io
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import xlrd

from secure_fed.data.formats.grid import Line
from secure_fed.data.formats.workbook import Sheet, cell_text
from secure_fed.errors import InputError

_ELAPSED = re.compile(r"\[(h+|m+|s+)\]", re.IGNORECASE)  # as in [h]:mm


def sheets_of(path: Path) -> list[Sheet]:
    """Return the visible sheets."""
    stored = path.read_bytes()
    try:
        book = xlrd.open_workbook(
            file_contents=stored or b"\0", formatting_info=True, logfile=io.StringIO()
        )
        formats = [book.format_map[style.format_key].format_str or "" for style in book.xf_list]
    except Exception as error:  # xlrd lets through whatever a damaged file makes it raise
        raise InputError(
            f"{path} is no readable .xls workbook ({type(error).__name__}); open it in Excel or "
            "LibreOffice, and save it as .xlsx with no password"
        ) from None
    return [
        Sheet(
            sheet.name,
            partial(_rows, sheet, formats, book.datemode),
            [(first + 1, end, place) for first, end, place, _ in sheet.merged_cells],
        )
        for sheet in book.sheets()
        if not sheet.visibility
    ]


def _rows(sheet: Any, formats: list[str], calendar: int) -> Iterator[Line]:
    by_style = dict(enumerate(formats))
    for number, row in enumerate(sheet.get_rows(), 1):
        yield number, [_text(cell, by_style.get(cell.xf_index, ""), calendar) for cell in row]


def _text(cell: Any, format_: str, calendar: int) -> str:
    value = cell.value
    if cell.ctype == xlrd.XL_CELL_BOOLEAN:
        value = bool(value)
    elif cell.ctype == xlrd.XL_CELL_ERROR:
        value = xlrd.error_text_from_code.get(value, "#N/A")
    elif cell.ctype == xlrd.XL_CELL_DATE and 0 <= value < 2_957_000:  # the year 9999 ends there
        is_length = value < 1 or _ELAPSED.search(format_)
        value = datetime.timedelta(value) if is_length else xlrd.xldate_as_datetime(value, calendar)
    return cell_text(value, format_)
