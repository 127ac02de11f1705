"""The header and rows of a delimited text file, as people save them."""

import csv
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TextIO

from secure_fed.errors import CellError, InputError
from secure_fed.study.settings import MAX_COLUMNS
from secure_fed.study.spelling import fold

_SEPARATORS = ("\t", ";", "|", ",")  # on a tie the comma loses, since it may be a decimal mark
_LINES_TO_FIND_HEADER = 50
_CELLS_AT_A_TIME = 500_000


@dataclass(frozen=True)
class Chunk:
    lines: list[int]  # the line of the file on which each row ends
    columns: list[tuple[str, ...]]


class CsvFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as file:
            sample = list(islice(file, _LINES_TO_FIND_HEADER))
            guesses = {separator: _find_header(sample, separator) for separator in _SEPARATORS}
        self._separator = max(guesses, key=lambda separator: guesses[separator][0])
        _, self._header_line, self.header = guesses[self._separator]
        if not self.header:
            raise InputError(f"{path} is empty; give a table with a header and rows")
        if len(self.header) > MAX_COLUMNS:
            raise InputError(f"{path} has {len(self.header)} columns; keep at most {MAX_COLUMNS}")
        self.index = {fold(name): number for number, name in enumerate(self.header) if name}
        for name, count in Counter(fold(name) for name in self.header if name).items():
            if count > 1:
                raise CellError(
                    f"{path} has {count} columns named \0 on line {self._header_line}; "
                    "give the table a header with distinct names",
                    f"{name!r:.60}",
                )

    @contextmanager
    def _open(self) -> Iterator[TextIO]:
        try:
            with self.path.open(encoding="utf-8-sig", newline="") as file:
                yield file
        except UnicodeDecodeError:
            raise InputError(f"{self.path} is not UTF-8 text; save it as CSV in UTF-8") from None
        except csv.Error as error:
            raise InputError(
                f"{self.path} is not a valid CSV ({error}); check its quotes"
            ) from None

    def chunks(self) -> Iterator[Chunk]:
        rows = self._rows()
        while batch := list(islice(rows, max(1, _CELLS_AT_A_TIME // len(self.header)))):
            columns = list(zip(*(row for _, row in batch), strict=True))
            yield Chunk([line for line, _ in batch], columns)

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        width, found = len(self.header), False
        with self._open() as file:
            reader = csv.reader(file, delimiter=self._separator, skipinitialspace=True)
            for row in reader:
                if reader.line_num <= self._header_line or not "".join(row).strip():
                    continue
                if len(row) < width or "".join(row[width:]).strip():
                    raise InputError(
                        f"{self.path}, line {reader.line_num} has {len(row)} cells under a header "
                        f"of {width}; mend the line, and quote any cell that holds "
                        f"{self._separator!r}"
                    )
                found = True
                yield reader.line_num, row[:width]
        if not found:
            raise InputError(f"{self.path} is empty below its header; give a file with rows")


def _find_header(sample: list[str], separator: str) -> tuple[int, int, list[str]]:
    """The table's width with this separator, the header's line, and its cells.

    The header is the first row that is about as full as the rest; a title is much emptier.
    """
    reader = csv.reader(sample, delimiter=separator, skipinitialspace=True)
    rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    rows = [(line, row) for line, row in rows if any(row)]
    if not rows:
        return 0, 0, []
    widths = Counter(len(row) for _, row in rows)
    usual = max(widths, key=lambda width: (widths[width], width))
    fullest = max(sum(map(bool, row)) for _, row in rows if len(row) == usual)
    # Decimal commas also split rows evenly, but leave the header in one piece.
    line, header = next((n, row) for n, row in rows if sum(map(bool, row)) > 2 * fullest / 3)
    named = sum(any(character.isalpha() for character in cell) for cell in header)
    while not header[-1]:
        header.pop()
    return (len(header) if 2 * named >= len(header) else min(named, 1) + (usual > 1)), line, header
