"""Real tensors as integers of 32 or 16 bits, whose sum over the whole roster cannot wrap.

With n sites and b bits, each may use ⌊(2ᵇ⁻¹-1)/n⌋ steps either side of zero. A segment with
public bound B is scaled so that ±B lands exactly there. 32-bit values are rounded to the nearest
step. A 16-bit step is too coarse for that, so those are rounded up or down at random, with no bias.

So fine a grid can give a total away. If each site adds a fraction with its own denominator, only
one choice of fractions fits the total. A segment with a `resolution` is therefore rounded to
multiples of it, which all sites share, and its total tells only the sum of those whole numbers.

A vector is an array of 32-bit words. The 16-bit segments come first, two values to a word. The
32-bit segments follow, then any tests of small cells, and then the tag (see `checked_totals.py`).
"""

import math
import os
import threading
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Protocol

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import DTypeLike, NDArray

from secure_fed.protocols.derive import digest
from secure_fed.protocols.errors import OutOfBoundsError

Floats = NDArray[np.floating[Any]]
Words = NDArray[np.uint32]
Unsigned = NDArray[np.unsignedinteger[Any]]  # a view of words, with one value to an element

BITS = (16, 32)
WORD, HALF_WORD = np.dtype("<u4"), np.dtype("<u2")
BLOCK = 32_768  # words handled at a time: a block, its keystream and scratch stay in cache
TAG_WORDS = 6

_CACHE_LINE = 64  # bytes
_SPAN = 2 * BLOCK  # 16-bit values in a block
_FINE = 2**16  # a 16-bit step is cut into this many parts, for rounding


def steps_per_site(sites: int, bits: int = 32) -> int:
    """Return the largest integer that a site may send, so that the total cannot wrap."""
    return ((1 << bits - 1) - 1) // sites


@dataclass(frozen=True)
class Segment:
    """One named tensor of a sum, with the public bound on each of its values.

    If it is `modular`, the bound only sets the grid: any finite value is taken, and is reduced
    exactly modulo 2^`bits`. The total is then right as long as it is within ±n·`bound` itself.
    If it has a `resolution`, each value is rounded to the nearest multiple of that. With `least`,
    it holds counts that are only tested, and its total shows which are 0 or at least that.
    """

    name: str
    shape: tuple[int, ...]
    bound: float
    bits: int = 32
    modular: bool = False
    resolution: float | None = None
    least: int | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def trials(self) -> int:
        """The number of small counts that a test tries for each cell."""
        return max(0, (self.least or 0) - 1)

    @property
    def words(self) -> int:
        """The words that a test takes: three numbers of two limbs, for each trial."""
        return 6 * self.trials * self.size

    def stride(self, sites: int) -> int:
        """Return the steps between multiples of `resolution`, or 0 if it is unset or too fine.

        The stride is a whole number, because the remainders of a second rounding would leak values.
        """
        if not self.resolution:
            return 0
        return steps_per_site(sites, self.bits) // math.ceil(self.bound / self.resolution)


class Layout:
    """Where each segment lies in the summed vector, and at what scale.

    The vector has `size` words, of which the first `narrow` hold 16-bit values, padded with zeros
    to a whole AES block. That makes `count` values, and `starts` has each segment's first. The tag
    covers the first `tagged` words, which hold all but the `tests`.
    """

    def __init__(self, segments: Sequence[Segment], sites: int) -> None:
        self.segments = tuple(segments)
        self.strides = tuple(s.stride(sites) for s in segments)
        self.scales = tuple(
            stride / s.resolution
            if stride and s.resolution
            else steps_per_site(sites, s.bits) / s.bound
            for s, stride in zip(segments, self.strides, strict=True)
        )
        self.tests = tuple(s for s in segments if s.least is not None)
        sizes = [(s.bits, s.size * (s.least is None)) for s in segments]
        halves, wholes = ([size * (own == bits) for own, size in sizes] for bits in BITS)
        self.narrow = -(-sum(halves) // 8) * 4
        self.tagged = self.narrow + sum(wholes)
        self.size = self.tagged + sum(test.words for test in self.tests) + TAG_WORDS
        self.count = self.narrow + self.size
        firsts = accumulate(halves, initial=0), accumulate(wholes, initial=2 * self.narrow)
        self.starts = tuple(
            half if segment.bits == 16 else whole
            for segment, half, whole in zip(segments, *firsts, strict=False)
        )

    def add(self, total: Words, words: Words) -> None:
        """Add in place, each value modulo its own width."""
        for into, term in zip(self._signed(total), self._signed(words), strict=True):
            into += term

    def tests_in(self, words: Words) -> list[tuple[Segment, Words]]:
        """Return each test, with a view of its words."""
        edges = pairwise(accumulate((test.words for test in self.tests), initial=self.tagged))
        return [(test, words[a:b]) for test, (a, b) in zip(self.tests, edges, strict=True)]

    def integers(self, words: Words) -> NDArray[np.int32]:
        """Unpack the words into all `count` values, as signed integers."""
        halves, wholes = self._signed(words)
        return np.concatenate((halves, wholes)) if self.narrow else wholes

    def words(self, integers: NDArray[np.int32]) -> Words:
        """Pack signed integers into words. This is the inverse of `integers`."""
        halves, wholes = np.split(integers, [2 * self.narrow])
        return np.concatenate((halves.astype(HALF_WORD).view(WORD), wholes.view(WORD)))

    def decode(self, words: Words) -> dict[str, Floats]:
        """Convert the words to real numbers, and return all segments but tests in float64."""
        halves, wholes = self._signed(words)
        values = {}
        for segment, scale, start in zip(self.segments, self.scales, self.starts, strict=True):
            if segment.least is None:
                rest = halves[start:] if segment.bits == 16 else wholes[start - len(halves) :]
                values[segment.name] = (rest[: segment.size] / scale).reshape(segment.shape)
        return values

    def _signed(self, words: Words) -> tuple[NDArray[Any], NDArray[Any]]:
        return words[: self.narrow].view("<i2"), words[self.narrow :].view("<i4")


def aligned(size: int, dtype: DTypeLike) -> NDArray[Any]:
    """Allocate an array that begins a cache line, so that no vector instruction straddles two."""
    spare = np.empty(size + _CACHE_LINE, dtype)
    first = -spare.ctypes.data % _CACHE_LINE // spare.itemsize
    return spare[first : first + size]


class _Scratch(threading.local):
    """A block of float64 for each thread. It stays in cache, where a new one would not."""

    def __init__(self) -> None:
        self.floats = aligned(_SPAN, np.float64)


_SCRATCH = _Scratch()


def in_scratch(values: NDArray[Any]) -> NDArray[np.float64]:
    """Convert at most one block's values to float64. This thread's next call overwrites them."""
    floats = _SCRATCH.floats[: len(values)]
    np.copyto(floats, values)
    return floats


def blocks(size: int, narrow: int, length: int = BLOCK) -> list[tuple[int, int]]:
    """Cut a vector into (start, stop) blocks of words, none of which mixes the two widths."""
    starts = [*range(0, narrow, length), *range(narrow, size, length)]
    return list(zip(starts, [*starts[1:], size], strict=False))


def block_values(words: Words, narrow: int, start: int, stop: int) -> tuple[Unsigned, int]:
    """Return a view of a block with one value to an element, and the index of its first value."""
    block = words[start:stop]
    return (block.view(HALF_WORD), 2 * start) if start < narrow else (block, start + narrow)


def peak(values: Floats) -> float:
    """Return the largest magnitude among the values, or NaN if any of them is NaN."""
    flat = values.reshape(-1)
    parts = (flat[start : start + 4 * BLOCK] for start in range(0, len(flat), 4 * BLOCK))
    return float(np.max([(part.max(), -part.min()) for part in parts], initial=0))


class Vector(Protocol):
    """The integers that a site adds to a sum."""

    def quantise_into(self, block: Unsigned, start: int) -> None:
        """Fill one of the layout's `blocks`, whose first value has the number `start`."""

    def complete(self, words: Words) -> None:
        """Add the tests and the tag to the words, masked or not, once every block is filled."""

    def words(self) -> Words:
        """Return the whole vector."""


def all_words(layout: Layout, vector: Vector) -> Words:
    """Return a vector's words, with no mask."""
    words = np.empty(layout.size, WORD)
    for start, stop in blocks(layout.size, layout.narrow):
        vector.quantise_into(*block_values(words, layout.narrow, start, stop))
    vector.complete(words)
    return words


class Rounded:
    """A `Vector` that has been rounded already."""

    def __init__(self, layout: Layout, words: Words) -> None:
        self._narrow, self._words = layout.narrow, words

    def quantise_into(self, block: Unsigned, start: int) -> None:
        if start < 2 * self._narrow:
            rest: Unsigned = self._words.view(HALF_WORD)[start:]
        else:
            rest = self._words[start - self._narrow :]
        block[:] = rest[: len(block)]

    def complete(self, words: Words) -> None:
        pass  # its blocks had the tests and the tag

    def words(self) -> Words:
        return self._words


class Contribution:
    """One site's values, checked against a layout. Each rounding of them gives the same integers.

    Each value counts `weight` times, from 0 to 1. The dither that rounds 16-bit values is secret:
    whoever knew each site's could tell from a few totals which site's values crossed a step. Its
    key comes from the operating system, unless a test gives a `seed`. If it `is_void`, some
    values are random stand-ins, and the total cannot be checked.
    """

    def __init__(
        self,
        layout: Layout,
        values: Mapping[str, Floats],
        *,
        weight: float = 1.0,
        seed: int | None = None,
        is_void: bool = False,
    ) -> None:
        shapes = {name: value.shape for name, value in values.items()}
        if shapes != {segment.name: segment.shape for segment in layout.segments}:
            raise ValueError(f"the tensors {shapes} are not those of this sum")
        self.layout, self.is_void = layout, is_void
        self.counts = {test.name: values[test.name] for test in layout.tests}
        self._flat = [values[segment.name].reshape(-1) for segment in layout.segments]
        self._scales = [weight * scale for scale in layout.scales]
        self._peaks = [peak(flat) for flat in self._flat]
        for segment, largest, scale in zip(layout.segments, self._peaks, self._scales, strict=True):
            fits = math.isfinite(largest * scale) if segment.modular else largest <= segment.bound
            if not fits:  # also true of NaN
                raise OutOfBoundsError(segment.name, segment.bound, finite=math.isfinite(largest))
        filled = (n for n, each in enumerate(layout.segments) if each.size and each.least is None)
        self._order = sorted(filled, key=layout.starts.__getitem__)
        self._ends = [layout.starts[index] + len(self._flat[index]) for index in self._order]
        self._dither_key = os.urandom(32) if seed is None else digest("dither", str(seed))

    def quantise_into(self, block: Unsigned, start: int) -> None:
        stop, filled = start + len(block), start
        for index in self._order[bisect_right(self._ends, start) :]:
            first = self.layout.starts[index]
            if first >= stop:
                break
            low, filled = max(start, first), min(stop, first + len(self._flat[index]))
            rounded = self._rounded(index, low, filled)
            if rounded.dtype.kind == "f" and self.layout.segments[index].modular:
                rounded = np.fmod(rounded, 2.0**32).astype(np.int64)  # exact, unlike a bare cast
            signed = block[low - start : filled - start].view(f"<i{block.itemsize}")
            np.copyto(signed, rounded, casting="unsafe")
        block[filled - start :] = 0

    def _rounded(self, index: int, low: int, high: int) -> NDArray[Any]:
        """Round a segment's values from index `low` to `high`, which must lie in one block.

        The result may be `in_scratch`, and must be used at once.
        """
        first, scale = self.layout.starts[index], self._scales[index]
        source = self._flat[index][low - first : high - first]
        if stride := self.layout.strides[index]:
            multiples: NDArray[Any] = np.multiply(source, scale / stride, dtype=np.float64)
            return np.rint(multiples, out=multiples) * stride  # type: ignore[no-any-return]
        if self.layout.segments[index].bits == 32:
            # float32 has 24 bits: in it, B times the scale could round past the limit.
            scaled = in_scratch(source)
            scaled *= scale
            return np.rint(scaled, out=scaled)
        dither = dither_of(self._dither_key, low, high)
        if self._peaks[index] * scale >= 2**15 - 1:  # only in a modular segment
            whole, part = np.divmod(np.multiply(source, scale, dtype=np.float64), 1)
            return whole + (part + dither / _FINE >= 1)
        fine: NDArray[Any] = (source * _just_below(scale * _FINE, source)).astype(np.int32)
        fine += dither
        fine >>= 16
        return fine

    def complete(self, words: Words) -> None:
        pass  # only a `TaggedVector` has the keys for that

    def words(self) -> Words:
        return all_words(self.layout, self)

    def lost_in_wrapping(self) -> Floats | None:
        """Return what each of the layout's integers lost by wrapping, or None if none can wrap."""
        layout, lost = self.layout, None
        for index in self._order:
            segment, first = layout.segments[index], layout.starts[index]
            half = 2.0 ** (segment.bits - 1)
            if segment.modular and self._peaks[index] * self._scales[index] >= half - 2:
                lost = np.zeros(layout.count) if lost is None else lost
                turns = np.floor((self._integers(index) + half) / (2 * half))
                lost[first : first + segment.size] = 2 * half * turns
        return lost

    def as_summed(self, name: str) -> Floats:
        """Return a segment after rounding, which is exactly what it adds to the total."""
        layout = self.layout
        index = [segment.name for segment in layout.segments].index(name)
        rounded: Floats = self._integers(index) / layout.scales[index]
        return rounded.reshape(layout.segments[index].shape)

    def _integers(self, index: int) -> Floats:
        first, size = self.layout.starts[index], len(self._flat[index])
        cuts = [first, *range((first // _SPAN + 1) * _SPAN, first + size, _SPAN), first + size]
        parts = [self._rounded(index, *cut).copy() for cut in pairwise(cuts) if size]
        return np.concatenate([np.empty(0), *parts])


def dither_of(key: bytes, low: int, high: int) -> NDArray[np.uint16]:
    """Return the dither of the values from index `low` to `high`, from an AES-CTR keystream."""
    block, skipped = divmod(low, 8)  # eight values to an AES block
    stream = Cipher(algorithms.AES(key), modes.CTR(block.to_bytes(16, "big"))).encryptor()
    return np.frombuffer(stream.update(bytes(2 * (skipped + high - low))), HALF_WORD)[skipped:]


def _just_below(factor: float, values: Floats) -> np.floating[Any]:
    """Round `factor` down in the values' precision, so that no product can exceed the limit."""
    kind = np.float32 if values.itemsize <= 4 and 2.0**-100 < factor < 2.0**100 else np.float64
    below: np.floating[Any] = np.nextafter(kind(factor * (1 - 2.0**-50)), kind(0))
    return below
