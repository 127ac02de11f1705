"""A table within lines of cells, as text files and workbooks have them."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence

from secure_fed.data.formats.source import CELLS_AT_A_TIME, Block, Source
from secure_fed.errors import InputError

Line = tuple[int, list[str]]  # its number in the file, and its cells

LINES_TO_FIND_HEADER = 50


class Grid(Source):
    @abstractmethod
    def _lines(self) -> Iterator[Line]:
        """From the top of the file, each line that has anything in it."""

    @abstractmethod
    def _misfit(self, row: list[str]) -> str | None:
        """For a row that is not as wide as the header: the fix, or None if it can be read."""

    def blocks(self, places: Sequence[int]) -> Iterator[Block]:
        width, size = len(self.header), max(1, CELLS_AT_A_TIME // len(self.header))
        numbers: list[int] = []
        cells: list[str] = []  # in one list, since a list for each row keeps the collector busy
        for number, row in self._lines():
            if number <= self.header_line:
                continue
            if len(row) != width:
                if fix := self._misfit(row):
                    raise InputError(
                        f"{self.path}, line {number} has {len(row)} cells under a header of "
                        f"{width}; {fix}"
                    )
                row = row[:width] + [""] * (width - len(row))
            numbers.append(number)
            cells += row
            if len(numbers) == size:
                yield numbers, [cells[place::width] for place in places]
                numbers, cells = [], []
        if numbers:
            yield numbers, [cells[place::width] for place in places]


def find_header(sample: Sequence[Line]) -> tuple[int, int, list[str]]:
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
