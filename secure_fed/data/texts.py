"""Read a column of texts from a table, as rows of tokens. No message ever quotes a text."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from secure_fed.arrays import as_array
from secure_fed.data import cells
from secure_fed.data.rows import ArrayRows, Labels, Rows
from secure_fed.data.table_file import Chunk, TableFile
from secure_fed.data.tables import RecordReader
from secure_fed.data.tokens import Tokeniser
from secure_fed.errors import InputError
from secure_fed.study.keys.data_keys import Data

_TEXTS_AT_A_TIME = 1024
_LONGEST_MARKER = 20  # characters, with any spaces around it


def is_empty(text: str) -> bool:
    """Return whether a cell is blank, or is a marker for a missing value, such as R's `NA`."""
    return cells.is_missing(text) if len(text) <= _LONGEST_MARKER else text.isspace()


def read_texts(path: Path, data: Data, labels: Labels) -> Iterator[ArrayRows]:
    """Yield a table's texts in order, a piece at a time.

    Where labels are required, a row with no text is left out and counted. Elsewhere it is kept, and
    read as a text of no words, so that there is a prediction for every row.
    """
    reader, tokeniser, column = RecordReader(path, data, labels), Tokeniser(data), str(data.text)
    has_text = False
    for whole in reader.chunks(column):
        check_cells(reader.file, whole, column)
        for chunk in _pieces(whole):
            filled = [not is_empty(text) for text in chunk[column]]
            has_text, empty = has_text or any(filled), filled.count(False)
            chunk = chunk.where(filled) if labels == "required" else chunk
            records = reader.records(chunk)
            x, own = tokeniser.rows(as_read(chunk[column]))
            left_out = empty * (labels == "required")
            own = replace(own, left_out=left_out, empty=empty - left_out)
            counts = replace(records.tally(), texts=own)
            yield Rows(as_array(x), records.y, tuple(records.names), records.patients, counts)
    if labels != "ignored" and not has_text:
        raise no_text_in(reader.file, column)


def as_read(texts: Sequence[str]) -> list[str]:
    """Return the texts, with "" for each that `is_empty`."""
    return ["" if is_empty(text) else text for text in texts]


def check_cells(file: TableFile, chunk: Chunk, column: str) -> None:
    """Raise `InputError` if a cell holds something other than text, such as a formula or a list."""
    for placeholder, complaint in cells.UNREADABLE.items():
        if placeholder in chunk[column]:
            raise file.error(chunk, column, placeholder, complaint)


def no_text_in(file: TableFile, column: str) -> InputError:
    """Return the error for a file in which every text is empty."""
    return InputError(
        f"{file.path}, column {column!r:.60} has no text in any row that is used; fill it in, or "
        "name another column"
    )


def _pieces(chunk: Chunk) -> Iterator[Chunk]:
    for start in range(0, len(chunk.lines), _TEXTS_AT_A_TIME):
        part = slice(start, start + _TEXTS_AT_A_TIME)
        yield Chunk(chunk.lines[part], {name: own[part] for name, own in chunk.columns.items()})
