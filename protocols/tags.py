"""Tags that add up as the vectors do, and that only the sites can make or check.

Cut a vector of integers into the rows of a matrix X. A site's tag is

    ⟨r, X·K⟩ + pad(site)   mod 2⁸⁹ - 1,

where K has eight columns of random bytes, and r has a random 64-bit number for each entry of X·K.
The tags of a sum's survivors add up to the tag of their total, with all their pads. The pads hide
K and r, so whoever changes the total has to guess. A changed row of X leaves its eight products as
they were with probability at most 2⁻⁶⁴, and a changed product gives the guessed tag with
probability at most 2⁻⁶⁴. A forgery therefore passes with probability at most 2⁻⁶³.

X·K is computed in float64, for speed. Every partial sum is a whole number below 2⁵³, so the result
is exact on any machine, in any order of addition.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secure_fed.protocols.derive import derive_key
from secure_fed.protocols.fixed_point import TAG_WORDS, WORD, Layout, Words, in_scratch
from secure_fed.protocols.prg import keystream

PRIME = 2**89 - 1
LARGEST = 2**34  # of the integers that a `Tagger` takes
_ROW, _COLUMNS = 4096, 8
_PAD = 32  # bytes, so many that a pad is uniform modulo the prime


class Tagger:
    """Computes one vector's tag, from its blocks. They may come in any order, from any thread."""

    def __init__(self, key: bytes, layout: Layout) -> None:
        self._key, self._halves = key, 2 * layout.narrow
        self._count = layout.narrow + layout.tagged
        drawn = keystream(derive_key(key, "tag rows"), min(_ROW, self._count) * _COLUMNS)
        matrix = np.frombuffer(drawn, np.int8).reshape(-1, _COLUMNS)
        self._matrix = matrix.astype(np.float64, order="F")  # BLAS is twice as fast by columns
        self._products = np.zeros((self._row_of(self._count) + 1, _COLUMNS))

    def _row_of(self, index: int) -> int:
        if index < self._halves:
            return index // _ROW
        return -(-self._halves // _ROW) + (index - self._halves) // _ROW

    def add(self, integers: NDArray[Any], start: int) -> None:
        """Take the signed integers of one of the layout's `blocks`, whose first is at `start`."""
        values = in_scratch(integers[: max(0, self._count - start)])
        rows, rest = divmod(len(values), _ROW)
        first = self._row_of(start)
        if rows:
            whole = values[: rows * _ROW].reshape(rows, _ROW)
            np.matmul(whole, self._matrix, out=self._products[first : first + rows])
        if rest:
            self._products[first + rows] = values[-rest:] @ self._matrix[:rest]

    def tag(self) -> int:
        """Return the tag of the blocks that were added, without any pad."""
        products = self._products.astype(np.int64).ravel()
        drawn = keystream(derive_key(self._key, "tag products"), 8 * len(products))
        # Limbs of 18 and 16 bits keep the inner products within int64, up to 2³⁷ values.
        left = np.stack([products & 2**18 - 1, products >> 18 & 2**18 - 1, products >> 36])
        inner = left @ np.frombuffer(drawn, "<u2").reshape(-1, 4)
        return sum(int(part) << 18 * i + 16 * j for (i, j), part in np.ndenumerate(inner)) % PRIME


def pad_of(key: bytes, sites: Iterable[str], roster: Sequence[str]) -> int:
    """Return the sum of these sites' pads. One keystream holds the pads of the whole `roster`."""
    drawn = keystream(derive_key(key, "tag pads"), _PAD * len(roster))
    pads = {site: drawn[_PAD * place : _PAD * (place + 1)] for place, site in enumerate(roster)}
    return sum(int.from_bytes(pads[site]) for site in sites) % PRIME


def as_words(tag: int) -> Words:
    """Cut a tag into 16-bit limbs, one to a word, so that the sites' limbs add without wrapping."""
    return np.frombuffer((tag % PRIME).to_bytes(2 * TAG_WORDS, "little"), "<u2").astype(WORD)


def from_words(limbs: Words) -> int:
    """Return the sum of the tags whose limbs add up to these."""
    return sum(int(limb) << 16 * place for place, limb in enumerate(limbs)) % PRIME
