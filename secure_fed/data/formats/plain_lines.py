"""Split many lines of a text table at once, where each line is plainly one row.

The `csv` module decides what a file means. This finds the cells' ends in arrays, has `csv` read
each distinct cell that has a quote or a leading space, and declines any lines that need more.
"""

import csv
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from secure_fed.data.formats.coded import CodedCells, Indices

_LONGEST = 64  # bytes in a cell that is compared as words of 8; a longer one is made a string
_MASKS = np.array([2 ** (8 * size) - 1 for size in range(9)], "<u8")  # of a word's first bytes
_MIXER = 0x9E3779B97F4A7C15  # odd, and so are its powers
_TRIES = 12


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
        data = text.encode() + b"\n" * (not text.endswith("\n")) + bytes(_LONGEST)
        ends = _ends_of_cells(data, lines, separator)
        further = (column(place).distinct for place in range(width, len(ends)))
        if len(ends) < width or any(cell.strip() for own in further for cell in own):
            return None
        for place in range(width) if '"' in text else ():
            column(place)  # a stray quote in any column would move the cells' ends
        is_blank = np.ones(lines, bool)
        for own in map(column, [*reversed(places), *range(width)]):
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
    if (longest := int(lengths.max())) <= _LONGEST:
        at_each_byte = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
        words = np.empty((max(1, -(-longest // 8)), len(starts)), "<u8")
        for place, own in enumerate(words):
            masks = _MASKS.take(lengths - 8 * place, mode="clip")
            np.bitwise_and(at_each_byte[starts + 8 * place], masks, out=own)
        if (twins := _first_twins(words)) is not None:
            firsts, numbers = np.flatnonzero(twins == np.arange(len(twins))), np.empty_like(twins)
            numbers[firsts] = np.arange(len(firsts))
            written = words.T[firsts].copy().view(f"S{8 * len(words)}").ravel().tolist()
            return CodedCells(b"\n".join(written).decode().split("\n"), numbers[twins])
    spans = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
    return CodedCells.of([data[start:end].decode() for start, end in spans])


def _first_twins(words: NDArray[np.uint64]) -> Indices | None:
    """Return, for each cell, the first row that has the same words, or None if that takes long.

    Each cell is compared with the first one that has its hash. Those that differ are hashed anew.
    """
    rows, twins = np.arange(words.shape[1]), np.empty(words.shape[1], np.intp)
    bits, own = len(rows).bit_length() + 1, words
    first_with = np.empty(2**bits, np.intp)
    for attempt in range(1, _TRIES):
        mixer = np.uint64(pow(_MIXER, attempt, 2**64))
        hashes = own[0] * mixer
        for word in own[1:]:
            hashes = (hashes ^ hashes >> 32 ^ word) * mixer
        slots = (hashes >> 64 - bits).view(np.int64)
        first_with[slots[::-1]] = rows[::-1]  # of several values for one place, the last stays
        twins[rows] = found = first_with[slots]
        rows = rows[(words.take(found, axis=1) != own).any(0)]
        if not len(rows):
            return twins
        own = words.take(rows, axis=1)
    return None


def _as_csv_reads(written: CodedCells, separator: str) -> CodedCells:
    """Return the cells without their quotes and leading spaces. Each must be just one cell."""
    joined = "\n".join(["", *written.distinct])
    if '"' not in joined and "\n " not in joined:
        return written
    # A quote that is left open takes in the next line, so there is one after the last.
    *rows, _ = csv.reader([*written.distinct, ""], delimiter=separator, skipinitialspace=True)
    if len(rows) != len(written.distinct) or max(map(len, rows)) > 1:
        raise _NotPlainError
    read = CodedCells.of(list(map("".join, rows)))
    return CodedCells(read.distinct, read.places[written.places])
