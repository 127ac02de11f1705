"""Masks: AES-256-CTR keystreams, added to a vector in Z/2³² one cache-sized block at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from protocols.fixed_point import BLOCK, WORD, Words

_ZEROS = memoryview(bytes(4 * BLOCK))


@dataclass(frozen=True)
class Mask:
    key: bytes  # masks one vector only, so the counter may start at zero
    subtract: bool = False


def apply_masks(
    words: Words, masks: Sequence[Mask], fill: Callable[[Words, int], None] | None = None
) -> None:
    """Add the masks in place. `fill(block, start)` writes each block just before."""
    streams = [
        (
            Cipher(algorithms.AES(mask.key), modes.CTR(bytes(16))).encryptor(),
            np.subtract if mask.subtract else np.add,
        )
        for mask in masks
    ]
    scratch = bytearray(4 * BLOCK + 16)  # `update_into` wants room for one more AES block
    for start in range(0, len(words), BLOCK):
        block = words[start : start + BLOCK]
        if fill is not None:
            fill(block, start)
        zeros, keystream = _ZEROS[: block.nbytes], np.frombuffer(scratch, WORD, len(block))
        for stream, combine in streams:
            stream.update_into(zeros, scratch)
            combine(block, keystream, out=block)
