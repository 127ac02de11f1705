"""Find and read a table within lines of cells, as text files and workbooks have them."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from secure_fed.data import cells
from secure_fed.data.formats.source import CELLS_AT_A_TIME, Block, Reading, Source
from secure_fed.errors import InputError
from secure_fed.study.keys.spelling import normalise

Line = tuple[int, list[str]]  # its number in the file, and its cells

_LINES_TO_FIND_HEADER = 50
_MOST_COMMENTS = 10_000


class Grid(Source):
    """A table that is stored line by line, perhaps below a title or comments."""

    @abstractmethod
    def _lines(self) -> Iterator[Line]:
        """Yield each line that is not blank, from the top of the file."""

    @abstractmethod
    def _misfit(self, row: list[str]) -> str | None:
        """Return advice for a row that is not as wide as the header, or None if it is readable."""

    @property
    def _rows_in_a_block(self) -> int:
        return max(1, CELLS_AT_A_TIME // len(self.header))

    def blocks(self, places: Sequence[int]) -> Iterator[Block]:
        return self._blocks_of(self._lines(), places)

    def _blocks_of(self, lines: Iterable[Line], places: Sequence[int]) -> Iterator[Block]:
        width, size = len(self.header), self._rows_in_a_block
        numbers: list[int] = []
        texts: list[str] = []  # in one list, since a list for each row slows the garbage collector
        for number, row in lines:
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
            texts += row
            if len(numbers) == size:
                yield numbers, [texts[place::width] for place in places]
                numbers, texts = [], []
        if numbers:
            yield numbers, [texts[place::width] for place in places]


def top_lines(lines: Iterable[Line], reading: Reading) -> list[Line]:
    """Return the first lines, in which to look for the header. Comments do not count as lines."""
    found, comments = list[Line](), 0
    for line in lines:
        if line[0] >= (reading.layout.header_line or 0):
            found.append(line)
            comments += is_comment(line[1])
        if len(found) - comments == _LINES_TO_FIND_HEADER or comments == _MOST_COMMENTS:
            break
    return found


def is_comment(row: Sequence[str]) -> bool:
    return row[0].lstrip().startswith("#")


def find_header(sample: Sequence[Line], reading: Reading) -> tuple[tuple[int, int], int, list[str]]:
    """Return a score for how well these lines read as a table, the header's line, and its cells."""
    rows = [(line, [cell.strip() for cell in row]) for line, row in sample]
    if not rows:
        return (0, 0), 0, []
    names = set(map(normalise, reading.names))
    held = {n: len(names.intersection(map(normalise, row))) if names else 0 for n, row in rows}
    table = _without_comments(rows)
    widths = Counter(len(row) for _, row in table)
    usual = max(widths, key=lambda width: (widths[width], width))
    # With no names to go by, it is the first row that is about as full as the rest.
    fullest = max(sum(map(bool, row)) for _, row in table if len(row) == usual)
    line, header = next((n, row) for n, row in table if sum(map(bool, row)) > 2 * fullest / 3)
    if reading.layout.header_line:
        line, header = rows[0]
    elif max(held.values()) > max(held[line], len(names) / 2):
        line, header = max(rows, key=lambda row: (held[row[0]], not is_comment(row[1])))
    while not header[-1]:
        header.pop()
    # Decimal commas also split rows evenly, but then the fullest row does not hold names.
    # A cell that holds tabs is no name either: it is a whole row, split at the wrong separator.
    named = sum(any(map(str.isalpha, cell)) and "\t" not in cell for cell in header)
    fit = len(header) if 2 * named >= len(header) else min(named, 1) + (usual > 1)
    return (held[line], fit), line, header


def _without_comments(rows: Sequence[Line]) -> Sequence[Line]:
    """Drop the lines above the header that begin with `#`. The header itself may begin so too."""
    plain = next((place for place in range(len(rows)) if _is_plain(rows, place)), None)
    if not plain:
        return rows
    first, others = rows[plain][1], [row for _, row in rows[plain + 1 :]]
    numbers = sum(cells.amount(cell) is not None for cell in first)
    repeats = any(a and a == b for row in others for a, b in zip(first, row, strict=False))
    is_data = repeats or (numbers > 0 and (numbers > len(first) / 3 or len(first) < 4))
    return rows[plain - is_data :]


def _is_plain(rows: Sequence[Line], place: int) -> bool:
    """Return whether a row is neither a comment nor a title that stands above comments."""
    row = rows[place][1]
    is_title = sum(map(bool, row)) == 1 and any(is_comment(r) for _, r in rows[place : place + 3])
    return not is_comment(row) and not is_title
