"""Masks: AES-256-CTR keystreams, added to a vector one cache-sized block at a time."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from secure_fed.protocols.fixed_point import (
    BLOCK,
    WORD,
    Layout,
    Unsigned,
    Vector,
    Words,
    block_values,
    blocks,
)

_ZEROS = memoryview(bytes(4 * BLOCK))
_BLOCKS_A_THREAD = 16  # with fewer, starting a thread costs more than it saves
_MOST_THREADS = 4  # with more, they mostly wait for the interpreter's lock

Fill = Callable[[Unsigned, int], None]


@dataclass(frozen=True)
class Mask:
    """The keystream of one key, to be added to a vector or subtracted from it."""

    key: bytes  # masks one vector only, so the counter is just the place in that vector
    subtract: bool = False


def masked(vector: Vector, layout: Layout, masks: Sequence[Mask]) -> memoryview:
    """Return the bytes of an upload. Each block is masked as soon as it has been rounded."""
    words = np.empty(layout.size, WORD)
    apply_masks(words, masks, vector.quantise_into, layout.narrow)
    vector.complete(words)
    return words.view(np.uint8).data


def apply_masks(
    words: Words, masks: Sequence[Mask], fill: Fill | None = None, narrow: int = 0
) -> None:
    """Add the masks in place: modulo 2¹⁶ in the first `narrow` words, and modulo 2³² after them.

    If `fill` is given, `fill(block, start)` writes each block's values just before it is masked.
    """
    cuts = blocks(len(words), narrow)
    threads = min(os.cpu_count() or 1, _MOST_THREADS, len(cuts) // _BLOCKS_A_THREAD)
    if threads < 2:
        _apply(words, masks, fill, narrow, cuts)
        return
    each = -(-len(cuts) // threads)
    shares = [cuts[first : first + each] for first in range(0, len(cuts), each)]
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda share: _apply(words, masks, fill, narrow, share), shares))


def _apply(
    words: Words,
    masks: Sequence[Mask],
    fill: Fill | None,
    narrow: int,
    cuts: Sequence[tuple[int, int]],
) -> None:
    first = cuts[0][0] if cuts else 0
    counter = modes.CTR((first // 4).to_bytes(16, "big"))  # four words to an AES block
    streams = [
        (
            Cipher(algorithms.AES(mask.key), counter).encryptor().update_into,
            np.subtract if mask.subtract else np.add,
        )
        for mask in masks
    ]
    scratch = bytearray(4 * BLOCK + 16)  # `update_into` wants room for one more AES block
    for cut in cuts:
        block, start = block_values(words, narrow, *cut)
        if fill is not None:
            fill(block, start)
        zeros, keystream = _ZEROS[: block.nbytes], np.frombuffer(scratch, block.dtype, len(block))
        for generate, combine in streams:
            generate(zeros, scratch)
            combine(block, keystream, block)
