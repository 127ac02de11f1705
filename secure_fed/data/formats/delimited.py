"""Read CSV and other delimited text files."""

import csv
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import dropwhile, islice
from pathlib import Path

from secure_fed.data import cells, headings
from secure_fed.data.formats.grid import Grid, Line, find_header, is_comment, top_lines
from secure_fed.data.formats.plain_lines import split_lines
from secure_fed.data.formats.source import Block, Reading
from secure_fed.data.formats.text_lines import TextLines, lines_in
from secure_fed.errors import InputError
from secure_fed.study.keys.spelling import normalise

MAX_LINE = 4 * 2**20  # characters
csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))  # a cell may be a long text
_PIECE = 2**13  # characters that are decoded at a time
_MOST_AHEAD = 2**24  # characters that are read before they are split into cells
_FEWEST_LINES = 500  # fewer are read sooner one by one
_SEPARATORS = ("\t", ";", "|", ",")  # on a tie the comma loses, since it may be a decimal mark
_QUOTED_NAMES = re.compile(r'"[^"]*"( "[^"]*")+\s*')  # as R's write.table begins a file


class Delimited(Grid):
    """A text table. Its separator and header are detected, unless the layout states them."""

    separator: str

    def __init__(self, path: Path, reading: Reading) -> None:
        self.path, self._encoding, stated = path, reading.encoding, reading.layout.separator
        self._free_text = reading.text and normalise(reading.text)
        with closing(self._text()) as text:
            top = list(islice(text, 2))
        spaces = [" "] if top and _QUOTED_NAMES.fullmatch(top[0]) else []
        quoted = len(top) == 2 and top[1].startswith('"')
        found = {}
        for separator in [stated] if stated else [*spaces, *_SEPARATORS]:
            with closing(self._loose_lines(separator)) as lines:
                sample = top_lines(lines, reading)
            found[separator] = find_header(sample, reading)
            table = list(dropwhile(lambda line: is_comment(line[1]), sample))
            if _has_row_names([row for _, row in table], quoted=quoted):
                (line, names), held = table[0], found[separator][0][0]
                header = [headings.ROW_NAME, *map(str.strip, names)]
                found[separator] = (held, len(names)), line, header
        self.separator = max(found, key=lambda separator: found[separator][0])
        _, line, header = found[self.separator]
        if not header and top:
            self.header, self.header_line = [], 0
            list(islice(self._lines(), 1))  # raises the error that cut the sample short, if any
        super().__init__(path, header, line)

    def _text(self) -> Generator[str, None, None]:
        with closing(self._pieces()) as pieces:
            for piece in pieces:
                yield from lines_in(piece)

    def _pieces(self) -> Generator[str, None, None]:
        name = "utf-8-sig" if self._encoding == "utf-8" else self._encoding
        try:
            with self.path.open(encoding=name, newline="") as file:
                while piece := file.read(_PIECE) + file.readline(MAX_LINE):
                    if len(piece) >= MAX_LINE and len(lines_in(piece)[-1]) >= MAX_LINE:
                        raise InputError(
                            f"{self.path} has a line of over {MAX_LINE:,} characters; "
                            "give a table with one row on each line"
                        )
                    yield piece
        except UnicodeError:
            raise InputError(
                f"{self.path} is not {self._encoding.upper()} text; name its encoding, such as "
                "cp1252 or utf-16, in data.encoding or sites.NAME.encoding (for init and predict, "
                "--encoding)"
            ) from None
        except LookupError:
            raise InputError(
                f"{self._encoding!r} is not a text encoding; use a name such as cp1252"
            ) from None

    def _loose_lines(self, separator: str) -> Generator[Line, None, None]:
        with closing(self._text()) as text, suppress(csv.Error):  # the separator may be wrong
            reader, end = csv.reader(text, delimiter=separator, skipinitialspace=True), 0
            for row in reader:
                start, end = end + 1, reader.line_num
                if any(map(str.strip, row)):
                    yield start, row

    def blocks(self, places: Sequence[int]) -> Iterator[Block]:
        """Split each block's lines all at once where that is safe, and otherwise row by row."""
        with closing(self._pieces()) as pieces:
            lines = TextLines(pieces)
            next((row for row in self._rows(lines, 1) if row[0] >= self.header_line), None)
            while (ahead := lines.peek(self._rows_in_a_block, _MOST_AHEAD))[1]:
                start = lines.taken + 1
                if columns := self._split_at_once(*ahead, places):
                    lines.skip()
                    yield range(start, lines.taken + 1), columns
                else:
                    yield from islice(self._blocks_of(self._rows(lines, start), places), 1)

    def _split_at_once(
        self, text: str, lines: int, places: Sequence[int]
    ) -> list[Sequence[str]] | None:
        if lines < _FEWEST_LINES or len(text) >= _MOST_AHEAD:
            return None
        return split_lines(text, lines, self.separator, len(self.header), places)

    def _lines(self) -> Iterator[Line]:
        return self._rows(self._text(), 1)

    def _rows(self, text: Iterable[str], start: int) -> Iterator[Line]:
        """Yield the rows in these lines of the file, the first of which has the number `start`."""
        written: list[str] = []  # the lines of the file that make up the row in hand

        def noted() -> Iterator[str]:
            for line in text:
                written.append(line)
                yield line

        try:
            for row in csv.reader(noted(), delimiter=self.separator, skipinitialspace=True):
                taken = len(written)
                if taken > 1 and start >= self.header_line and self._swallows_rows(written, row):
                    raise InputError(
                        f"{self.path}, line {start} opens a quote that takes in the rows down to "
                        f'line {start + taken - 1}; remove it, or write it as "" in a quoted cell'
                    )
                # In a file of nothing but texts, `""` is an empty text and no blank line.
                if any(map(str.strip, row)) or (row and self._free_text and len(self.header) == 1):
                    yield start, row
                start += taken
                written.clear()
        except csv.Error as error:
            raise InputError(
                f"{self.path}, line {start} is not valid CSV ({error}); check its quotes"
            ) from None

    def _swallows_rows(self, written: list[str], row: list[str]) -> bool:
        """Return whether a row of several lines comes from a stray quote, not from a long note."""
        if not any(map(str.strip, written[1:])):
            return False
        padding = re.compile(f'" +(?={re.escape(self.separator)}|[\r\n]|$)')
        tight = [padding.sub('"', line) for line in written]
        try:
            list(csv.reader(tight, delimiter=self.separator, skipinitialspace=True, strict=True))
        except csv.Error:
            return True
        broken = {
            normalise(n)
            for n, cell in zip(self.header, row, strict=False)
            if "\n" in cell or "\r" in cell
        }
        if broken == {self._free_text}:  # any line of a text may look like a row
            return False
        first, *others = written
        return self._stands_alone(first, row) and any(self._stands_alone(o, row) for o in others)

    def _stands_alone(self, line: str, row: list[str]) -> bool:
        """Return whether the line, read by itself, has numbers in the columns where `row` does."""
        ended = line.rstrip("\r\n") + "\n"
        own = next(csv.reader([ended], delimiter=self.separator, skipinitialspace=True))
        if own and own[-1].endswith("\n"):
            own[-1:] = own[-1].split(self.separator)
        width = len(self.header)
        numbers = [place for place, its in enumerate(row[:width]) if cells.number(its) is not None]
        ways = [own] if len(own) >= width and not any(map(str.strip, own[width:])) else []
        if numbers and len(own) > width:  # a note with a stray quote may well have commas too
            note = next((place for place, its in enumerate(row) if {*its} & {*"\r\n"}), 0)
            ways.append(own[: note + 1] + own[note + 1 + len(own) - width :])
        return any(all(_is_numeric(way[n].strip('"\n ')) for n in numbers) for way in ways)

    def _misfit(self, row: list[str]) -> str | None:
        if len(row) > len(self.header) and not any(map(str.strip, row[len(self.header) :])):
            return None
        return f"fix the line, and quote any cell that holds {self.separator!r}"


def _is_numeric(cell: str) -> bool:
    return cells.amount(cell) is not None or cells.is_missing(cell)


def _has_row_names(sample: Sequence[list[str]], *, quoted: bool) -> bool:
    """Return whether each row starts with a name that has no heading, as R writes it."""
    if len(sample) < 3 or len(sample[0]) < 2 or not all(map(str.strip, sample[0])):
        return False
    header, *rows = sample
    if any(len(row) != len(header) + 1 for row in rows):
        return False
    columns = [[cell.strip() for cell in column] for column in zip(*rows, strict=True)]
    if not any(columns[-1]) or not _are_distinct(columns[0]):
        return False
    # The first line may be a title instead, and the second the header.
    numeric = [column for column in columns if any(cells.number(c) is not None for c in column[1:])]
    repeats = any(column[0] in column[1:] for column in columns if column[0])
    if not (repeats or (numeric and all(_is_numeric(column[0]) for column in numeric))):
        return False
    # Or the first cells are the identifiers that the header names, and a later name is absent.
    are_numbered = all(map(str.isdigit, columns[0])) and _are_distinct(columns[1])
    return quoted or not headings.names_identifier(header[0]) or are_numbered


def _are_distinct(column: Sequence[str]) -> bool:
    return all(column) and len(set(column)) == len(column)
