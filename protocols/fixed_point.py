"""Real tensors as 32-bit integers whose sum over the whole roster cannot wrap.

With n sites, each may use ⌊(2³¹-1)/n⌋ steps either side of zero. A segment with
public bound B is scaled so that ±B lands exactly there.
"""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secure_fed.protocols.errors import OutOfBoundsError

Floats = NDArray[np.floating[Any]]
Words = NDArray[np.uint32]

WORD = np.dtype("<u4")
BLOCK = 32_768  # words handled at a time: a block, its keystream and scratch stay in cache


def steps_per_site(sites: int) -> int:
    """The largest integer a site may send. As a bound, it carries whole numbers exactly."""
    return (2**31 - 1) // sites


@dataclass(frozen=True)
class Segment:
    """One named tensor of a sum, with the public bound on each of its values."""

    name: str
    shape: tuple[int, ...]
    bound: float

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Layout:
    """Where each segment lies in the summed vector, and at what scale."""

    def __init__(self, segments: Sequence[Segment], sites: int) -> None:
        self.segments = tuple(segments)
        self.scales = tuple(steps_per_site(sites) / segment.bound for segment in segments)
        self.offsets = tuple(accumulate((segment.size for segment in segments), initial=0))
        self.size = self.offsets[-1]

    def decode(self, words: Words) -> dict[str, Floats]:
        integers = words.view("<i4")
        return {
            segment.name: (integers[start : start + segment.size] / scale).reshape(segment.shape)
            for segment, scale, start in zip(self.segments, self.scales, self.offsets, strict=False)
        }


class Contribution:
    """One site's values, checked against a layout and quantised on demand."""

    def __init__(self, layout: Layout, values: Mapping[str, Floats]) -> None:
        shapes = {name: value.shape for name, value in values.items()}
        if shapes != {segment.name: segment.shape for segment in layout.segments}:
            raise ValueError(f"the tensors {shapes} are not those of this sum")
        self.layout = layout
        self._flat = [values[segment.name].reshape(-1) for segment in layout.segments]
        for segment, flat in zip(layout.segments, self._flat, strict=True):
            for extreme in (float(flat.min(initial=0)), float(flat.max(initial=0))):
                if not abs(extreme) <= segment.bound:  # also true of NaN
                    raise OutOfBoundsError(
                        segment.name, segment.bound, finite=math.isfinite(extreme)
                    )

    def quantise_into(self, block: Words, start: int) -> None:
        """Fill `block` with the words from position `start` on."""
        offsets, stop = self.layout.offsets, start + len(block)
        integers = block.view("<i4")
        for index in range(bisect_right(offsets, start) - 1, len(self._flat)):
            first = offsets[index]
            if first >= stop:
                break
            low, high = max(start, first), min(stop, offsets[index + 1])
            # float32 has 24 bits: in it, B times the scale could round past the limit.
            source = self._flat[index][low - first : high - first]
            scaled = np.multiply(source, self.layout.scales[index], dtype=np.float64)
            np.rint(scaled, out=integers[low - start : high - start], casting="unsafe")

    def words(self) -> Words:
        words = np.empty(self.layout.size, WORD)
        for start in range(0, len(words), BLOCK):
            self.quantise_into(words[start : start + BLOCK], start)
        return words

    def as_summed(self, name: str) -> Floats:
        """A segment after rounding: exactly what it adds to the total."""
        index = [segment.name for segment in self.layout.segments].index(name)
        scale = self.layout.scales[index]
        rounded: Floats = np.rint(np.multiply(self._flat[index], scale, dtype=np.float64)) / scale
        return rounded.reshape(self.layout.segments[index].shape)
