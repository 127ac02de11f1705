"""The interface that the reader of every table format implements."""

import datetime
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path

from secure_fed.errors import InputError
from secure_fed.study.keys.data_keys import MAX_COLUMNS, FileLayout

Block = tuple[Sequence[int], list[Sequence[str]]]  # the rows' line numbers, and their columns

CELLS_AT_A_TIME = 500_000


@dataclass(frozen=True)
class Reading:
    """What is known of a file before it is opened.

    Where `layout` is silent, the header is the line that has the columns in `names`. Only `init`
    knows no names, and guesses. `as_stored` is the study's `data.cells = "stored"`. `text` names a
    column of free text, whose cells may hold anything, and which no message may quote.
    """

    encoding: str = "utf-8"
    layout: FileLayout = field(default_factory=FileLayout)
    names: Collection[str] = ()
    as_stored: bool = False
    text: str | None = None


class Source(ABC):
    """A table in one format. Columns are known by their index in `header`."""

    separator: str | None = None  # of a text file

    def __init__(self, path: Path, header: list[str], header_line: int = 0) -> None:
        if not header:
            raise InputError(f"{path} is empty; give a table with a header and rows")
        if len(header) > MAX_COLUMNS:
            raise InputError(f"{path} has {len(header)} columns; keep at most {MAX_COLUMNS}")
        self.path, self.header, self.header_line = path, header, header_line

    @abstractmethod
    def blocks(self, places: Sequence[int]) -> Iterator[Block]:
        """Yield these columns, in this order, of every row that is not entirely blank."""

    def value_labels(self, place: int) -> Mapping[str, str]:
        """Return the words that the file gives for a column's codes, by normalised code."""
        return {}

    def is_single_precision(self, place: int) -> bool:
        """Return whether the column holds float32 numbers, written with the fewest digits."""
        return False


def text_of(value: object) -> str:
    """Return a stored value as a CSV file would spell it."""
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        minutes, milliseconds = divmod(round(abs(value.total_seconds()) * 1000), 60_000)
        seconds = f"{milliseconds / 1000:06.3f}".removesuffix(".000")
        return f"{'-' * (value.days < 0)}{minutes // 60:02}:{minutes % 60:02}:{seconds}"
    return "" if value is None else str(value)


def percent_text(value: float) -> str:
    """Return a fraction as a percentage: `45%` for 0.45."""
    return f"{Decimal(repr(value)).scaleb(2):f}%"


def refuse_expansion(path: Path, unpacked: int, harmless: int, most_times: int) -> None:
    """Refuse a file that unpacks to over `harmless` bytes and to `most_times` its own size."""
    stored = path.stat().st_size
    if unpacked > max(harmless, most_times * stored):
        raise InputError(
            f"{path} is {stored:,} bytes and unpacks to {unpacked:,}, far more than data does; "
            "if that is right, save it without compression, or a table as CSV"
        )
