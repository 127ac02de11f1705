"""Split many lines of a text table at once with Arrow, where each line is plainly one row.

The `csv` module decides what a file means. This gives the same cells many times faster, and
declines any lines on which the two could differ, or which need a closer look.
"""

import csv
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow
import pyarrow.csv

from secure_fed.data.formats.coded import CodedCells

_CODED = pyarrow.dictionary(pyarrow.int32(), pyarrow.string())


def split_lines(text: str, lines: int, separator: str, width: int) -> list[CodedCells] | None:
    """Return the columns of a text, or None unless each of its `lines` is a row, and not blank.

    Each row must have `width` cells, or the same number of further cells that are all blank.
    """
    if not separator.isascii() or separator in " \0" or text[0] == "\ufeff" or "\0" in text:
        return None
    try:
        first = re.split("[\r\n]", text, maxsplit=1)[:1]
        cells = max(width, len(next(csv.reader(first, delimiter=separator))))
        # A quote that the last line leaves open takes in this further row, and so is noticed.
        ending = "\n" * (not text.endswith(("\n", "\r"))) + separator.join(["x"] * cells)
        table = _parsed(f"{text}{ending}\n".encode(), separator, cells)
    except (csv.Error, pyarrow.ArrowException, UnicodeError):
        return None
    if len(table) != lines + 1:
        return None
    columns = [_without_last_row(column.chunk(0)) for column in table.columns]
    for place, column in enumerate(columns):
        if "\n " in "\n".join(["", *column.distinct]):  # `csv` skips such spaces, if not in quotes
            if '"' in text:
                return None
            bare = CodedCells.of([cell.lstrip(" ") for cell in column.distinct])
            columns[place] = CodedCells(bare.distinct, bare.places[column.places])
    is_wider = any(cell.strip() for column in columns[width:] for cell in column.distinct)
    return None if is_wider or _has_blank_row(columns) else columns[:width]


def _parsed(text: bytes, separator: str, cells: int) -> Any:
    names = list(map(str, range(cells)))
    return pyarrow.csv.read_csv(
        pyarrow.BufferReader(text),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=names),
        pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True),
        pyarrow.csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, _CODED)),
    )


def _without_last_row(array: Any) -> CodedCells:
    indices = array.indices  # read from its buffer, since `to_numpy` would import pandas
    places = np.frombuffer(indices.buffers()[1], np.int32, len(array) - 1, 4 * indices.offset)
    return CodedCells(array.dictionary.to_pylist()[: places.max() + 1], places.astype(np.intp))


def _has_blank_row(columns: Sequence[CodedCells]) -> bool:
    is_blank = np.ones(len(columns[0]), bool)
    for column in sorted(columns, key=lambda column: len(column.distinct)):
        is_blank &= np.array([not cell.strip() for cell in column.distinct])[column.places]
        if not is_blank.any():
            return False
    return True
