"""Masks: AES-256 keystreams, added to a vector one cache-sized block at a time.

A vector is cut into stretches of 4 MiB, and each stretch's nonce is the number of its first word.
So threads can mask different stretches, and no nonce comes near the end of its counter.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from secure_fed.protocols.fixed_point import (
    BLOCK,
    WORD,
    Layout,
    Unsigned,
    Vector,
    Words,
    aligned,
    block_values,
    blocks,
)
from secure_fed.protocols.prg import generator

STRETCH = 32 * BLOCK  # words under one nonce; it is part of the wire format
_ZEROS = memoryview(bytes(4 * BLOCK))
_MOST_THREADS = 4  # with more, they mostly wait for the interpreter's lock

Fill = Callable[[Unsigned, int], None]


@dataclass(frozen=True)
class Mask:
    """The keystream of one key, to be added to a vector or subtracted from it."""

    key: bytes  # masks one vector only, so the nonce is just a place in that vector
    subtract: bool = False


def masked(vector: Vector, layout: Layout, masks: Sequence[Mask]) -> memoryview:
    """Return the bytes of an upload. Each block is masked as soon as it has been rounded."""
    words = aligned(layout.size, WORD)
    apply_masks(words, masks, vector.quantise_into, layout.narrow)
    vector.complete(words)
    return words.view(np.uint8).data


def apply_masks(
    words: Words, masks: Sequence[Mask], fill: Fill | None = None, narrow: int = 0
) -> None:
    """Add the masks in place: modulo 2¹⁶ in the first `narrow` words, and modulo 2³² after them.

    If `fill` is given, `fill(block, start)` writes each block's values just before it is masked.
    """
    apply = partial(_mask_stretch, words, masks, fill, narrow)
    stretches = blocks(len(words), narrow, STRETCH)
    threads = min(_cores(), _MOST_THREADS, len(words) // STRETCH)
    if threads < 2:
        for stretch in stretches:
            apply(stretch)
        return
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(apply, stretches))


def _mask_stretch(
    words: Words, masks: Sequence[Mask], fill: Fill | None, narrow: int, stretch: tuple[int, int]
) -> None:
    first, end = stretch
    streams = [
        (generator(mask.key, first).update_into, np.subtract if mask.subtract else np.add)
        for mask in masks
    ]
    scratch = aligned(4 * BLOCK + 16, np.uint8).data  # `update_into` wants one more AES block
    for cut in range(first, end, BLOCK):
        block, start = block_values(words, narrow, cut, min(cut + BLOCK, end))
        if fill is not None:
            fill(block, start)
        zeros, keystream = _ZEROS[: block.nbytes], np.frombuffer(scratch, block.dtype, len(block))
        for generate, combine in streams:
            generate(zeros, scratch)
            combine(block, keystream, block)


def _cores() -> int:
    """Count the cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
