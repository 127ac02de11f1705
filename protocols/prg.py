"""The pseudorandom generator behind masks and tags: AES-256 in counter mode.

Its counter blocks are a 12-byte nonce and a 4-byte count from 2. AES-GCM encrypts with just those
blocks, so its ciphertext of zeros is the same keystream. OpenSSL's GCM uses the vector AES
instructions where its CTR does not, and is then nearly twice as fast. Elsewhere it is slower, so
each process times both once. GCM's authentication tag is never computed.
"""

import time
from collections.abc import Callable
from functools import cache

from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes

_Mode = Callable[[bytes], modes.CTR | modes.GCM]

MODES: tuple[_Mode, ...] = (lambda nonce: modes.CTR(nonce + (2).to_bytes(4, "big")), modes.GCM)


def generator(key: bytes, nonce: int = 0) -> CipherContext:
    """Return a cipher that turns zeros into the keystream. It is good for just under 64 GiB."""
    return _started(_faster_mode(), key, nonce)


def keystream(key: bytes, size: int) -> bytes:
    """Return the first `size` bytes of a key's keystream, under the nonce zero."""
    return generator(key).update(bytes(size))


def _started(mode: _Mode, key: bytes, nonce: int) -> CipherContext:
    return Cipher(algorithms.AES(key), mode(nonce.to_bytes(12, "big"))).encryptor()


@cache
def _faster_mode() -> _Mode:
    """Time each mode for a fraction of a millisecond. The choice changes no byte."""
    zeros, scratch = bytes(2**17), bytearray(2**17 + 16)

    def seconds(cipher: CipherContext) -> float:
        started = time.perf_counter()
        cipher.update_into(zeros, scratch)
        return time.perf_counter() - started

    ciphers = {mode: _started(mode, bytes(32), 0) for mode in MODES}
    trials = [(seconds(cipher), mode) for _ in range(8) for mode, cipher in ciphers.items()]
    return min(trials, key=lambda trial: trial[0])[1]
