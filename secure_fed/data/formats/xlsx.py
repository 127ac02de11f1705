"""Read the sheets of an `.xlsx` file, in either dialect of Office Open XML.

python-calamine reads the values. It does not give number formats, errors or formulas, so one
pass over each sheet's XML notes those, and checks the sheet's size before it is loaded.
"""

import posixpath
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from xml.parsers import expat

import python_calamine as calamine

from secure_fed.data import cells
from secure_fed.data.formats.grid import Line
from secure_fed.data.formats.source import refuse_expansion
from secure_fed.data.formats.workbook import Sheet, cell_text, changes_meaning
from secure_fed.errors import InputError

MAX_UNPACKED = 2 * 2**30
MAX_CELLS = 50_000_000  # in the rectangle around a sheet's values, which is held in memory
_MOST_ROWS = 2**20  # Excel's own limit
_BUILT_IN_FORMATS = {"9": "0%", "10": "0.00%"}
_ADDRESS = re.compile(r"([A-Z]{1,3})(\d+)")
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, expat.ExpatError, calamine.CalamineError, EOFError),
    *(LookupError, ValueError, OSError, TypeError, OverflowError, RuntimeError),
)

Attributes = dict[str, str]


def sheets_of(path: Path, *, as_stored: bool) -> list[Sheet]:
    """Return the visible sheets. With `as_stored`, number formats and escapes are not applied."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                unpacked = sum(member.file_size for member in archive.infolist())
                if unpacked > MAX_UNPACKED:
                    raise InputError(f"{path} unpacks to over 2 GiB; save it as CSV")
                refuse_expansion(path, unpacked, 8 * 2**20, 100)
                notes = dict(_notes_on_sheets(path, archive, as_stored=as_stored))
            file.seek(0)
            with calamine.CalamineWorkbook.from_filelike(file) as book:
                found = {title: book.get_sheet_by_name(title) for title in notes}
        except InputError:
            raise
        except _DAMAGE as error:
            raise InputError(
                f"{path} is no readable workbook ({type(error).__name__}); "
                "save it again as .xlsx, with no password"
            ) from None
    return [
        Sheet(title, partial(_rows, sheet, notes[title], as_stored), notes[title].merged)
        for title, sheet in found.items()
    ]


def _rows(sheet: calamine.CalamineSheet, notes: "_Notes", as_stored: bool) -> Iterator[Line]:
    if sheet.start is None:
        return
    blank, last = [""] * sheet.start[1], 0
    for last, found in enumerate(sheet.iter_rows(), 1):
        values = [*blank, *found]
        row = list(map(cell_text, values))
        for place, format_ in notes.formats.get(last, ()):
            row[place : place + 1] = [cell_text(v, format_) for v in values[place : place + 1]]
        if as_stored:
            row = [text.replace("\r", "_x000D_") for text in row]
        yield last, notes.overwrite(last, row)
    for number in sorted(number for number in notes.texts if number > last):
        yield number, notes.overwrite(number, [])


def _parse(
    archive: zipfile.ZipFile,
    part: str,
    start: Callable[[str, Attributes], None],
    text: Callable[[str], None] | None = None,
) -> None:
    parser = expat.ParserCreate()
    parser.buffer_text = True
    parser.StartElementHandler, parser.CharacterDataHandler = start, text
    with archive.open(part) as source:
        parser.ParseFile(source)


def _elements(archive: zipfile.ZipFile, part: str) -> list[tuple[str, Attributes]]:
    """Return a small XML part's tags and attributes, without their namespaces."""
    found: list[tuple[str, Attributes]] = []

    def start(tag: str, attributes: Attributes) -> None:
        found.append((_local(tag), {_local(key): value for key, value in attributes.items()}))

    _parse(archive, part, start)
    return found


@cache
def _local(name: str) -> str:
    return name.rpartition(":")[2]


def _links(archive: zipfile.ZipFile, part: str) -> dict[str, str]:
    """Return the parts that this one refers to, by the link's identifier and by its type."""
    folder, name = posixpath.split(part)
    found = {}
    for tag, link in _elements(archive, posixpath.join(folder, "_rels", f"{name}.rels")):
        if tag == "Relationship":
            target = posixpath.normpath(posixpath.join(folder, link["Target"])).lstrip("/")
            found[link["Id"]] = found[posixpath.basename(link["Type"])] = target
    return found


def _formats(styles: list[tuple[str, Attributes]]) -> dict[str, str]:
    """Return each format that changes what a number means, by the number of its style."""
    codes, used, section = dict(_BUILT_IN_FORMATS), [], ""
    for tag, attributes in styles:
        if tag in ("numFmts", "cellStyleXfs", "cellXfs", "dxfs"):
            section = tag
        elif (section, tag) == ("numFmts", "numFmt"):
            codes[attributes["numFmtId"]] = attributes["formatCode"]
        elif (section, tag) == ("cellXfs", "xf"):
            used.append(codes.get(attributes.get("numFmtId", ""), ""))
    return {str(style): code for style, code in enumerate(used) if changes_meaning(code)}


def _notes_on_sheets(
    path: Path, archive: zipfile.ZipFile, *, as_stored: bool
) -> Iterator[tuple[str, "_Notes"]]:
    main = _links(archive, "")["officeDocument"]
    book, links = _elements(archive, main), _links(archive, main)
    has_styles = "styles" in links and not as_stored
    formats = _formats(_elements(archive, links["styles"])) if has_styles else {}
    # A program that cannot calculate stores nothing, or stores 0 and asks Excel to do it.
    asks = any(own.get("fullCalcOnLoad") in ("1", "true") for _, own in book)
    for tag, sheet in book:
        if tag == "sheet" and sheet.get("state", "visible") == "visible":
            notes = _Notes(path, formats, "0" if asks else "")
            _parse(archive, links[sheet["id"]], notes.start, notes.text)
            if notes.has_cells:
                yield sheet["name"], notes


class _Notes:
    """Collects a sheet's formats, errors and merged cells. Lines count from 1, columns from 0."""

    def __init__(self, path: Path, styles: dict[str, str], placeholder: str) -> None:
        self._path, self._styles, self._placeholder = path, styles, placeholder
        self.formats = defaultdict[int, list[tuple[int, str]]](list)
        self.texts = defaultdict[int, dict[int, str]](dict)  # errors, and formulas with no value
        self.merged: list[tuple[int, int, int]] = []
        self._line, self._place, self._width = 0, -1, 0
        self._tag, self._type, self._is_formula = "", "n", False

    @property
    def has_cells(self) -> bool:
        return self._width > 0

    def start(self, tag: str, attributes: Attributes) -> None:
        """Handle an opening tag, for the XML parser."""
        self._tag = tag = _local(tag)
        if tag == "c":
            line, self._place = _cell(attributes.get("r")) or (self._line, self._place + 1)
            if line != self._line:
                raise ValueError("a cell is outside its row")
            self._type, self._is_formula = attributes.get("t", "n"), False
            if format_ := self._styles.get(attributes.get("s", "")):
                self.formats[line].append((self._place, format_))
        elif tag in ("v", "is", "f"):
            self._width = max(self._width, self._place + 1)
            if self._width * self._line > MAX_CELLS:
                raise InputError(
                    f"{self._path} has a sheet that spans over {MAX_CELLS:,} cells; clear any "
                    "cell that is far from the table, or save it as CSV"
                )
            if tag == "f" and self._type == "n":
                self._is_formula = True
                self.texts[self._line][self._place] = cells.UNCALCULATED
        elif tag == "row":
            self._begin_row(int(attributes.get("r", self._line + 1)))
        elif tag == "mergeCell":
            first, _, last = attributes["ref"].partition(":")
            (top, place), (bottom, _) = (_cell(each) or (0, 0) for each in (first, last))
            self.merged.append((top, bottom, place))

    def _begin_row(self, line: int) -> None:
        if line > _MOST_ROWS:
            raise InputError(
                f"{self._path} has a row {line:,}, past the end of any sheet; save it again"
            )
        if line <= self._line:
            raise ValueError("the rows are out of order")
        self._line, self._place = line, -1

    def text(self, text: str) -> None:
        """Handle the text within a tag, for the XML parser."""
        if self._tag != "v" or not text.strip():
            return
        if self._type == "e":
            self.texts[self._line][self._place] = text
        elif self._is_formula and text != self._placeholder:
            self.texts[self._line].pop(self._place, None)

    def overwrite(self, line: int, row: list[str]) -> list[str]:
        """Return the row with its errors and its uncalculated formulas filled in."""
        for place, text in self.texts.get(line, {}).items():
            row += [""] * (place + 1 - len(row))
            row[place] = text
        return row


def _cell(address: str | None) -> tuple[int, int] | None:
    """Return the line and the column index of an address such as `B7`."""
    if not address:
        return None
    if (match := _ADDRESS.fullmatch(address)) is None:
        raise ValueError("a cell has no sound address")
    return int(match[2]), _place_of(match[1])


@cache
def _place_of(letters: str) -> int:
    return sum(26**power * (ord(each) - 64) for power, each in enumerate(letters[::-1])) - 1
