"""Split many lines of a text table at once, where each line is plainly one row.

The `csv` module decides what a file means. This finds the cells' ends in arrays, has `csv` read
each distinct cell that has a quote or a leading space, and declines any lines that need more.
"""

import csv
from collections.abc import Sequence
from functools import cache
from itertools import chain

import numpy as np

from secure_fed.data.formats.coded import CodedCells
from secure_fed.data.formats.packed import LONGEST, Indices, PackedTexts, any_has, distinct_among

_FEWEST_PACKED = 2000  # distinct cells; fewer are handled sooner as strings
_MASKS = 255 * np.tri(LONGEST + 1, LONGEST, -1, np.uint8)  # of a cell's bytes, by its length


class _NotPlainError(Exception):
    """The lines must be read one by one."""


def split_lines(
    text: str, lines: int, separator: str, width: int, places: Sequence[int]
) -> list[Sequence[str]] | None:
    """Return some columns of a text, or None unless each of its `lines` is a row, and not blank.

    Each row must have `width` cells, or the same number of further cells that are all blank.
    """
    if not separator.isascii() or separator == " " or "\0" in text:
        return None
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")

    @cache
    def column(place: int) -> CodedCells:
        starts = ends[place - 1] + 1 if place else np.append(0, ends[-1, :-1] + 1)
        return _as_csv_reads(_coded(data, starts, ends[place] - starts), separator)

    try:
        data = text.encode() + b"\n" * (not text.endswith("\n")) + bytes(LONGEST)
        ends = _ends_of_cells(data, lines, separator)
        further = (column(place).distinct for place in range(width, len(ends)))
        if len(ends) < width or any(cell.strip() for own in further for cell in own):
            return None
        for place in range(width) if '"' in text else ():
            column(place)  # a stray quote in any column would move the cells' ends
        is_blank = np.ones(lines, bool)
        fewest_first = sorted(map(column, places), key=lambda own: len(own.distinct))
        for own in chain(fewest_first, map(column, range(width))):
            is_blank &= np.array([not cell.strip() for cell in own.distinct])[own.places]
            if not is_blank.any():
                return [column(place) for place in places]
    except (_NotPlainError, csv.Error, UnicodeError):
        pass
    return None


def _ends_of_cells(data: bytes, lines: int, separator: str) -> Indices:
    """Return where each cell ends, as (cells, lines). A separator within quotes ends none."""
    codes = np.frombuffer(data, np.uint8)
    is_end = (codes == ord(separator)) | (codes == ord("\n"))
    if b'"' in data:
        is_end &= ~np.logical_xor.accumulate(codes == ord('"'))
    ends = np.flatnonzero(is_end)
    if not len(ends) or len(ends) % lines:
        raise _NotPlainError
    by_column = ends.reshape(lines, -1).T.copy()
    if (codes[by_column[-1]] != ord("\n")).any():
        raise _NotPlainError
    return by_column


def _coded(data: bytes, starts: Indices, lengths: Indices) -> CodedCells:
    """Return the cells that lie at these places in `data`, just as they are written."""
    if (longest := int(lengths.max())) <= LONGEST:
        size = max(8, longest + -longest % 8)
        at_each_byte = np.ndarray(len(data) - size + 1, f"S{size}", data, strides=(1,))
        written = PackedTexts(at_each_byte[starts])
        np.bitwise_and(written.codes, _MASKS[:, :size].take(lengths, axis=0), out=written.codes)
        if found := distinct_among(written):
            texts, places = found
            return CodedCells(texts if len(texts) >= _FEWEST_PACKED else texts[:], places)
    spans = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
    return CodedCells.of([data[start:end].decode() for start, end in spans])


def _has_leading_space(texts: Sequence[str]) -> bool:
    if isinstance(texts, PackedTexts):
        return bool((texts.codes[:, 0] == ord(" ")).any())
    return "\n " in "\n".join(["", *texts])


def _as_csv_reads(written: CodedCells, separator: str) -> CodedCells:
    """Return the cells without their quotes and leading spaces. Each must be just one cell."""
    if not any_has(written.distinct, '"') and not _has_leading_space(written.distinct):
        return written
    # A quote that is left open takes in the next line, so there is one after the last.
    *rows, _ = csv.reader([*written.distinct, ""], delimiter=separator, skipinitialspace=True)
    if len(rows) != len(written.distinct) or max(map(len, rows)) > 1:
        raise _NotPlainError
    read = CodedCells.of(list(map("".join, rows)))
    return CodedCells(read.distinct, read.places[written.places])
