"""Masks: AES-256-CTR keystreams, added to a vector in Z/2³² one cache-sized block at a time."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from secure_fed.protocols.fixed_point import BLOCK, WORD, Words

_ZEROS = memoryview(bytes(4 * BLOCK))
_BLOCKS_A_THREAD = 16  # with fewer, starting a thread costs more than it saves
_MOST_THREADS = 4  # with more, they mostly wait for the interpreter's lock

Fill = Callable[[Words, int], None]


@dataclass(frozen=True)
class Mask:
    """The keystream of one key, to be added to a vector or subtracted from it."""

    key: bytes  # masks one vector only, so the counter is just the place in that vector
    subtract: bool = False


def apply_masks(words: Words, masks: Sequence[Mask], fill: Fill | None = None) -> None:
    """Add the masks in place. `fill(block, start)` writes each block just before."""
    starts = range(0, len(words), BLOCK)
    threads = min(os.cpu_count() or 1, _MOST_THREADS, len(starts) // _BLOCKS_A_THREAD)
    if threads < 2:
        _apply(words, masks, fill, starts)
        return
    each = -(-len(starts) // threads)
    shares = [starts[first : first + each] for first in range(0, len(starts), each)]
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda share: _apply(words, masks, fill, share), shares))


def _apply(words: Words, masks: Sequence[Mask], fill: Fill | None, starts: range) -> None:
    counter = modes.CTR((starts.start // 4).to_bytes(16, "big"))  # four words to an AES block
    streams = [
        (
            Cipher(algorithms.AES(mask.key), counter).encryptor().update_into,
            np.subtract if mask.subtract else np.add,
        )
        for mask in masks
    ]
    scratch = bytearray(4 * BLOCK + 16)  # `update_into` wants room for one more AES block
    for start in starts:
        block = words[start : start + BLOCK]
        if fill is not None:
            fill(block, start)
        zeros, keystream = _ZEROS[: block.nbytes], np.frombuffer(scratch, WORD, len(block))
        for generate, combine in streams:
            generate(zeros, scratch)
            combine(block, keystream, block)
