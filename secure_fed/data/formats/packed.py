"""Hold many short texts in one array, so that no string is made until it is needed.

The functions here take any sequence of texts, and are quick if it is packed.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import reduce
from itertools import chain
from typing import overload

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.intp]

LONGEST = 64  # bytes in a text that is packed
_AT_A_TIME = 1024  # strings, since a loop may well stop at one of the first
_MIXER = 0x9E3779B97F4A7C15  # odd, and so are its powers
_TRIES = 12
_LARGEST_TABLE = 18  # bits of a hash; sorting is quicker than a table that outgrows the cache


class PackedTexts(Sequence[str]):
    """Texts that have no line feed and no NUL.

    Attributes:
        array: Each text in UTF-8, padded with zeros to a multiple of 8 bytes.
    """

    def __init__(self, array: NDArray[np.bytes_]) -> None:
        self.array = np.ascontiguousarray(array)

    @property
    def codes(self) -> NDArray[np.uint8]:
        """The bytes, as (texts, width)."""
        return self.array.view(np.uint8).reshape(len(self), self.array.itemsize)

    @property
    def words(self) -> NDArray[np.uint64]:
        """The bytes in words of 8, as (texts, words)."""
        return self.codes.view("<u8")

    def __len__(self) -> int:
        return len(self.array)

    def __iter__(self) -> Iterator[str]:
        starts = range(0, len(self), _AT_A_TIME)
        return chain.from_iterable(self[start : start + _AT_A_TIME] for start in starts)

    def __contains__(self, text: object) -> bool:
        return isinstance(text, str) and bool(among(self, [text]).any())

    @overload
    def __getitem__(self, rows: int) -> str: ...
    @overload
    def __getitem__(self, rows: slice) -> list[str]: ...
    def __getitem__(self, rows: int | slice) -> str | list[str]:
        if isinstance(rows, slice):
            written = self.array[rows].tolist()
            return b"\n".join(written).decode().split("\n") if written else []
        return bytes(self.array[rows]).decode()


def taken(texts: Sequence[str], places: Indices) -> Sequence[str]:
    """Return the texts at these places."""
    if isinstance(texts, PackedTexts):
        return PackedTexts(texts.array.take(places))
    return list(map(texts.__getitem__, places.tolist()))


def run_together(texts: Sequence[str]) -> str:
    """Return the texts as one, with nothing between them."""
    if isinstance(texts, PackedTexts):
        return texts.array.tobytes().translate(None, b"\0").decode()
    return "".join(texts)


def any_has(texts: Sequence[str], character: str) -> bool:
    """Return whether some text has this character, which must be printable ASCII."""
    if isinstance(texts, PackedTexts):
        return bool((texts.codes == ord(character)).any())
    return character in "".join(texts)


def among(texts: Sequence[str], chosen: Collection[str]) -> NDArray[np.bool_]:
    """Return whether each text is one of a few chosen ones."""
    if not isinstance(texts, PackedTexts):
        return np.array(list(map(chosen.__contains__, texts)), bool)
    starts = np.array([text.encode(errors="replace") for text in chosen], "S8").view("<u8")
    found = np.isin(texts.words[:, 0].copy(), starts, kind="sort")
    found[found] = [text in chosen for text in taken(texts, np.flatnonzero(found))]
    return found


def concatenated(pieces: Sequence[Sequence[str]]) -> Sequence[str]:
    """Return the pieces' texts in order. They are packed if some piece is, and the rest can be."""
    if any(isinstance(piece, PackedTexts) for piece in pieces):
        arrays = [array for array in map(_as_array, pieces) if array is not None]
        if len(arrays) == len(pieces):
            return PackedTexts(np.concatenate(arrays))
    return list(chain.from_iterable(pieces))


def _as_array(texts: Sequence[str]) -> NDArray[np.bytes_] | None:
    if isinstance(texts, PackedTexts):
        return texts.array
    if not "".join(texts).isprintable():
        return None
    written = list(map(str.encode, texts))
    longest = max(map(len, written), default=0)
    return np.array(written, f"S{max(8, longest + -longest % 8)}") if longest <= LONGEST else None


def distinct_among(texts: PackedTexts) -> tuple[Sequence[str], Indices] | None:
    """Return the distinct texts as they first occur, and each text's index among them.

    The result is None if finding them would take long.
    """
    if (twins := _first_twins(texts.words)) is None:
        return None
    firsts, numbers = np.flatnonzero(twins == np.arange(len(twins))), np.empty_like(twins)
    numbers[firsts] = np.arange(len(firsts))
    return taken(texts, firsts), numbers[twins]


def _first_twins(words: NDArray[np.uint64]) -> Indices | None:
    """Return, for each text, the place of the first that has the same words, or None.

    Each text is compared with the first one that has its hash. Those that differ are hashed anew.
    """
    rows = np.arange(len(words))
    own, twins = words, np.empty(len(rows), np.intp)
    for attempt in range(1, _TRIES):
        mixer = np.uint64(pow(_MIXER, attempt, 2**64))
        hashes = own[:, 0] * mixer
        for word in own.T[1:]:
            hashes ^= hashes >> 32
            hashes ^= word
            hashes *= mixer
        alike = _first_alike(hashes)
        twins[rows] = rows.take(alike)
        rows = rows[reduce(np.logical_or, (own.take(alike, axis=0) != own).T)]
        if not len(rows):
            return twins
        own = words.take(rows, axis=0)
    return None


def _first_alike(hashes: NDArray[np.uint64]) -> Indices:
    """Return, for each hash, the place of the first that begins with the same bits."""
    places, bits = np.arange(len(hashes)), len(hashes).bit_length() + 1
    if bits <= _LARGEST_TABLE:
        slots, first_with = (hashes >> 64 - bits).view(np.int64), np.empty(2**bits, np.intp)
        first_with[slots[::-1]] = places[::-1]  # of several values for one place, the last stays
        return first_with.take(slots)
    keys = np.sort(hashes.view(np.int64) >> bits << bits | places)  # the low bits hold the place
    repeats = np.flatnonzero((keys[1:] ^ keys[:-1]) >> bits == 0) + 1
    firsts = np.maximum.accumulate((repeats - 1) * (np.diff(repeats, prepend=-1) > 1))
    places[keys[repeats] % 2**bits] = keys[firsts] % 2**bits
    return places
