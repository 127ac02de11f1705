"""What every format of table offers."""

import datetime
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from secure_fed.errors import InputError
from secure_fed.schema.data_keys import MAX_COLUMNS

Block = tuple[Sequence[int], list[Sequence[str]]]  # the rows' line numbers, and their columns

CELLS_AT_A_TIME = 500_000


class Source(ABC):
    """A table in one format. Columns are known by their place in `header`."""

    separator: str | None = None  # of a text file

    def __init__(self, path: Path, header: list[str], header_line: int = 0) -> None:
        if not header:
            raise InputError(f"{path} is empty; give a table with a header and rows")
        if len(header) > MAX_COLUMNS:
            raise InputError(f"{path} has {len(header)} columns; keep at most {MAX_COLUMNS}")
        self.path, self.header, self.header_line = path, header, header_line

    @abstractmethod
    def blocks(self, places: Sequence[int]) -> Iterator[Block]:
        """These columns, in this order, of every row that has anything in any column."""

    def value_labels(self, place: int) -> Mapping[str, str]:
        """The words that the file gives for a column's codes, by normalised code."""
        return {}

    def is_single_precision(self, place: int) -> bool:
        """Whether the column holds float32 numbers, whose text is the shortest that fits."""
        return False


def text_of(value: object) -> str:
    """A stored value as a CSV file would spell it."""
    if isinstance(value, datetime.date):
        return value.isoformat()
    return "" if value is None else str(value)


def refuse_expansion(path: Path, unpacked: int, harmless: int, most_times: int) -> None:
    """Refuse a file that unpacks to over `harmless` bytes and to `most_times` its own size."""
    stored = path.stat().st_size
    if unpacked > max(harmless, most_times * stored):
        raise InputError(
            f"{path} is {stored:,} bytes and unpacks to {unpacked:,}, far more than data does; "
            "if that is right, save it without compression, or a table as CSV"
        )
