"""Read the header and rows of a table in any format. Every cell comes out as text."""

import difflib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from secure_fed.data import cells, dates
from secure_fed.data.formats.coded import CodedCells
from secure_fed.data.formats.delimited import Delimited
from secure_fed.data.formats.grid import Grid
from secure_fed.data.formats.kept_blocks import KeptBlocks
from secure_fed.data.formats.source import Reading, Source
from secure_fed.data.formats.workbook import Workbook
from secure_fed.data.memory_file import MemoryFile
from secure_fed.data.totals import refusing_totals
from secure_fed.errors import CellError, InputError
from secure_fed.extras import needing_extras
from secure_fed.study.keys.data_keys import Data, FileLayout
from secure_fed.study.keys.spelling import listing, normalise

_SEVERAL_CELLS = re.compile(r"[\n\r\t]|([,;|]).*\1")
_SEPARATORS = re.compile(r"[,;|\t]")


@dataclass(frozen=True, repr=False)
class Chunk:
    """Some rows of a table: where each begins in the file, and its cells by column."""

    lines: Sequence[int]
    columns: Mapping[str, Sequence[str]]  # by normalised name

    def __getitem__(self, name: str) -> Sequence[str]:
        return self.columns[normalise(name)]

    def coded(self, name: str) -> CodedCells:
        """Return a column as its distinct cells, and each row's place among them."""
        return CodedCells.of(self[name])

    def where(self, kept: ArrayLike) -> "Chunk":
        """Return the rows whose flag is true."""
        mask = np.asarray(kept, bool)
        if mask.all():
            return self
        columns = {name: CodedCells.of(own).where(mask) for name, own in self.columns.items()}
        return Chunk(list(compress(self.lines, mask.tolist())), columns)


class TableFile:
    """A table in any format. Column names are matched whatever their case and spacing."""

    def __init__(self, path: Path, reading: Reading | str = "utf-8") -> None:
        """Open the file and find its header. `reading` may be just the name of an encoding."""
        self.reading = Reading(reading) if isinstance(reading, str) else reading
        with needing_extras(f"reading {path}"):
            self.path, self._source = path, _open(path, self.reading)
        self.header_line, self._blocks = self._source.header_line, self._source.blocks
        self.header, self.separator = self._source.header, self._source.separator
        self._copies = Counter(normalise(name) for name in self.header if name)
        self._places = {normalise(name): place for place, name in enumerate(self.header) if name}

    @classmethod
    def of(cls, path: Path, data: Data) -> "TableFile":
        """Open a file as this study says. Its header is the line that has the study's columns."""
        names = [*data.columns, *filter(None, [data.image, data.text])]
        if data.label and len(names) == 1:
            names.append(data.label)
        as_stored = data.cells == "stored"
        return cls(path, Reading(data.encoding, data.layout, names, as_stored, data.text))

    def keep_cells(self) -> None:
        """Keep in memory the cells that are read from now on, unless the format is by column."""
        if isinstance(self._source, Grid):
            self._blocks = KeptBlocks(self._source).blocks

    def reopened(self, data: Data) -> "TableFile":
        """Open the file as a study that was drafted from it says, with any cells that were kept."""
        file = TableFile.of(self.path, data)
        layouts = [(each.header, each.header_line, each.separator) for each in (self, file)]
        if layouts[0] == layouts[1]:
            file._blocks = self._blocks
        return file

    def describe(self) -> str:
        """Return a phrase on the file's layout, or "" for a format that has only one layout."""
        if not isinstance(self._source, Grid):
            return ""
        mark = f", and {self.separator!r} separates the cells" if self.separator else ""
        return f"the header is on line {self.header_line}{mark}"

    def shown_header(self) -> str:
        """Return the columns' names for a message, unless they may be a patient's row.

        A table that has no header has its first row in that place.
        """
        if any(name in self for name in self.reading.names):
            return listing(self.header)
        if self.reading.text:
            return "(not shown, since it may be a text; check that the table has a header)"
        if not self._header_is_a_row():
            return listing(self.header)
        return "(not shown, since it looks like a row of data; give the table a header)"

    def _header_is_a_row(self) -> bool:
        parts = (part for name in self.header for part in _SEPARATORS.split(name))
        if any(cells.amount(part) or dates.readings(part) for part in parts):
            return True
        with suppress(InputError):
            for _, columns in self._source.blocks(range(len(self.header))):
                pairs = zip(self.header, columns, strict=True)
                return any(name in map(str.strip, column) for name, column in pairs if name)
        return True

    def __contains__(self, name: str) -> bool:
        return normalise(name) in self._places

    def repeats(self, name: str) -> bool:
        """Return whether several columns have this name, as REDCap's `Complete?` does."""
        return self._copies[normalise(name)] > 1

    def value_labels(self, name: str) -> Mapping[str, str]:
        """Return the words that the file gives for this column's codes, by normalised code."""
        return self._source.value_labels(self._places[normalise(name)])

    def is_single_precision(self, name: str) -> bool:
        return self._source.is_single_precision(self._places[normalise(name)])

    def require(self, names: Sequence[str]) -> None:
        """Raise `InputError` unless each name is that of exactly one column."""
        for name in filter(self.repeats, names):
            line = f" on line {self.header_line}" if self.header_line else ""
            raise InputError(
                f"{self.path} has {self._copies[normalise(name)]} columns named {name!r:.60}"
                f"{line}; rename all but the one that is meant"
            )
        if absent := [name for name in names if name not in self]:
            wanted = {normalise(name) for name in names}
            spare = [name for name in self.header if normalise(name) not in wanted]
            header = self.shown_header()
            is_shown = header == listing(self.header)
            close = difflib.get_close_matches(absent[0], spare, n=1) if is_shown else []
            fix = f"if {close[0]!r} is meant, make the names agree" if close else None
            if self.reading.layout != FileLayout() and len(absent) > len(names) / 2:
                stated = self.reading.layout.model_dump(exclude_none=True)
                fix = f"it was read with {stated}, so correct or remove sites.NAME.layout"
            raise CellError(
                f"{self.path} has no column {listing(absent)}; its header is \0",
                f"{header}; {fix or 'add what is missing'}",
            )

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        """Yield these columns of every row that is not blank, in order."""
        self.require(names)
        keys, is_empty = list(dict.fromkeys(map(normalise, names))), True
        places = [self._places[key] for key in keys]
        captions = [0] if isinstance(self._source, Grid) else []  # a row of totals is named there
        read = partial(self._blocks, captions + places)
        keeps_all = isinstance(self.path, MemoryFile) and self.path.keeps_every_row
        # A text may well begin with `Total:`, and a real row of totals has no text.
        is_plain = self.reading.as_stored or keeps_all or self.reading.text
        blocks = read() if is_plain else refusing_totals(self.path, read)
        for lines, columns in blocks:
            is_empty = False
            yield Chunk(lines, dict(zip(keys, columns[len(captions) :], strict=True)))
        if is_empty:
            raise InputError(f"{self.path} is empty below its header; give a file with rows")

    def spellings(self, names: Sequence[str]) -> Iterable[str]:
        """Return the cells of these columns from the whole file, with few repeats."""
        columns = (column for chunk in self.chunks(names) for column in chunk.columns.values())
        return (cell for column in columns for cell in CodedCells.of(column).distinct)

    def error(self, chunk: Chunk, name: str, text: str, complaint: str) -> CellError:
        """Return an error that locates the first cell of this column that holds `text`.

        It quotes that one cell, unless the cell looks like a whole row, or may be a misplaced text.
        It never quotes a table in memory, since a notebook keeps its errors, and is passed around.
        """
        line = chunk.lines[chunk[name].index(text)]
        if isinstance(self.path, MemoryFile):
            where = f"{self.path}, row {line} (counted from 0), column {name!r:.60}"
            return CellError(f"{where}: the value {complaint}", "")
        quoted = "the cell" if self.reading.text or _is_several_cells(text) else f"{text!r:.60}"
        return CellError(f"{self.path}, line {line}, column {name!r:.60}: \0 {complaint}", quoted)


def _is_several_cells(text: str) -> bool:
    return _SEVERAL_CELLS.search(text[:1000]) is not None and not cells.is_grouped(text)


def _open(path: Path, reading: Reading) -> Source:
    """Return the reader for a file's format, importing only that format's slow library."""
    if isinstance(path, MemoryFile):
        from secure_fed.data.formats.in_memory import MemoryTable

        return MemoryTable(path)
    match path.suffix.lower():
        case ".xlsx" | ".xlsm":
            from secure_fed.data.formats import xlsx

            return Workbook(path, xlsx.sheets_of(path, as_stored=reading.as_stored), reading)
        case ".xls":
            from secure_fed.data.formats import xls

            return Workbook(path, xls.sheets_of(path), reading)
        case ".parquet" | ".pq":
            from secure_fed.data.formats.parquet import Parquet

            return Parquet(path)
        case ".sav" | ".zsav" | ".por" | ".dta" | ".sas7bdat" | ".xpt":
            from secure_fed.data.formats.statistics import StatisticsFile

            return StatisticsFile(path, reading)
        case _:
            return Delimited(path, reading)
