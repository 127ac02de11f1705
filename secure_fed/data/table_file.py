"""The header and rows of a table, as people save it. Every cell comes out as text."""

import csv
import datetime
import zipfile
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from secure_fed.errors import CellError, InputError
from secure_fed.schema.data_keys import MAX_COLUMNS
from secure_fed.schema.spelling import normalise

Line = tuple[int, list[str]]  # its number in the file, and its cells

MAX_WORKBOOK = 2 * 2**30  # unpacked
_SEPARATORS = ("\t", ";", "|", ",")  # on a tie the comma loses, since it may be a decimal mark
_LINES_TO_FIND_HEADER = 50
_CELLS_AT_A_TIME = 500_000


@dataclass(frozen=True)
class Chunk:
    lines: list[int]
    columns: list[tuple[str, ...]]


class TableFile:
    def __init__(self, path: Path, encoding: str = "utf-8") -> None:
        self.path, self._encoding, self._separator = path, encoding, ","
        self._kind = path.suffix.lower()
        self._delimited = self._kind not in (".xlsx", ".xlsm", ".parquet")
        guesses = {}
        for separator in _SEPARATORS if self._delimited else (",",):
            self._separator = separator
            with closing(self._lines()) as lines:
                sample = list(
                    islice(lines, 1 if self._kind == ".parquet" else _LINES_TO_FIND_HEADER)
                )
            guesses[separator] = _find_header(sample)
        self._separator = max(guesses, key=lambda separator: guesses[separator][0])
        _, self._header_line, self.header = guesses[self._separator]
        if not self.header:
            raise InputError(f"{path} is empty; give a table with a header and rows")
        if len(self.header) > MAX_COLUMNS:
            raise InputError(f"{path} has {len(self.header)} columns; keep at most {MAX_COLUMNS}")
        self.index = {normalise(name): number for number, name in enumerate(self.header) if name}
        for name, count in Counter(normalise(name) for name in self.header if name).items():
            if count > 1:
                raise CellError(
                    f"{path} has {count} columns named \0 on line {self._header_line}; "
                    "give the table a header with distinct names",
                    f"{name!r:.60}",
                )

    def chunks(self) -> Iterator[Chunk]:
        rows = self._rows()
        while batch := list(islice(rows, max(1, _CELLS_AT_A_TIME // len(self.header)))):
            columns = list(zip(*(row for _, row in batch), strict=True))
            yield Chunk([line for line, _ in batch], columns)

    def _rows(self) -> Iterator[Line]:
        width, found = len(self.header), False
        for number, row in self._lines():
            if number <= self._header_line:
                continue
            if not self._delimited:  # a workbook does not store a row's last empty cells
                row += [""] * (width - len(row))
            if len(row) < width or "".join(row[width:]).strip():
                fix = f", and quote any cell that holds {self._separator!r}" * self._delimited
                raise InputError(
                    f"{self.path}, line {number} has {len(row)} cells under a header of {width}; "
                    f"fix the line{fix}"
                )
            found = True
            yield number, row[:width]
        if not found:
            raise InputError(f"{self.path} is empty below its header; give a file with rows")

    def _lines(self) -> Generator[Line, None, None]:
        """All but the empty ones."""
        if self._delimited:
            lines = _delimited(self.path, self._encoding, self._separator)
        else:
            lines = _parquet(self.path) if self._kind == ".parquet" else _workbook(self.path)
        with closing(lines):
            yield from (line for line in lines if "".join(line[1]).strip())


def _delimited(path: Path, encoding: str, separator: str) -> Generator[Line, None, None]:
    try:
        with path.open(
            encoding="utf-8-sig" if encoding == "utf-8" else encoding, newline=""
        ) as file:
            reader = csv.reader(file, delimiter=separator, skipinitialspace=True)
            for row in reader:
                yield reader.line_num, row
    except UnicodeError:
        raise InputError(
            f"{path} is not {encoding.upper()} text; name its encoding, such as cp1252 or utf-16, "
            "in data.encoding or sites.NAME.encoding (for init and predict, --encoding)"
        ) from None
    except LookupError:
        raise InputError(f"{encoding!r} is no text encoding; use a name such as cp1252") from None
    except csv.Error as error:
        raise InputError(f"{path} is not a valid CSV ({error}); check its quotes") from None


def _workbook(path: Path) -> Generator[Line, None, None]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK:
                raise InputError(f"{path} unpacks to over 2 GiB; save it as CSV or Parquet")
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
            tables: list[Any] = [sheet for sheet in book.worksheets if _holds_a_table(sheet)]
            if len(tables) > 1:
                titles = ", ".join(repr(sheet.title) for sheet in tables)
                raise InputError(f"{path} has tables on the sheets {titles}; hide all but one")
            for sheet in tables:
                for number, row in enumerate(sheet.iter_rows(values_only=True), 1):
                    yield number, [_text(value) for value in row]
    except InputError:
        raise
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise InputError(f"{path} is no readable workbook ({error}); save it again") from None


def _holds_a_table(sheet: Any) -> bool:
    sheet.reset_dimensions()  # some programs store a wrong size, which would cut rows off
    rows = islice(sheet.iter_rows(values_only=True), _LINES_TO_FIND_HEADER)
    wide = any(sum(value is not None for value in row) > 1 for row in rows)
    return wide and sheet.sheet_state == "visible"


def _parquet(path: Path) -> Generator[Line, None, None]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            names = file.schema_arrow.names
            yield 0, ["" if name.startswith("__index_level_") else name for name in names]
            number = 0
            for batch in file.iter_batches(max(1, _CELLS_AT_A_TIME // max(1, len(names)))):
                for row in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                    number += 1
                    yield number, [_text(value) for value in row]
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is no readable Parquet file ({error}); save it again") from None


def _text(value: object) -> str:
    if isinstance(value, datetime.date):
        return value.isoformat()
    return "" if value is None else str(value)


def _find_header(sample: Sequence[Line]) -> tuple[int, int, list[str]]:
    """How well these lines read as a table, the header's line, and its cells.

    The header is the first row that is about as full as the rest; a title is much emptier.
    """
    rows = [(line, [cell.strip() for cell in row]) for line, row in sample]
    if not rows:
        return 0, 0, []
    widths = Counter(len(row) for _, row in rows)
    usual = max(widths, key=lambda width: (widths[width], width))
    fullest = max(sum(map(bool, row)) for _, row in rows if len(row) == usual)
    line, header = next((n, row) for n, row in rows if sum(map(bool, row)) > 2 * fullest / 3)
    while not header[-1]:
        header.pop()
    # Decimal commas also split rows evenly, but then the fullest row is no row of names.
    named = sum(any(character.isalpha() for character in cell) for cell in header)
    return (len(header) if 2 * named >= len(header) else min(named, 1) + (usual > 1)), line, header
