"""A site's CKKS work on a whole vector, over several cores if it is large.

TenSEAL holds the interpreter's lock, so threads would gain nothing. Each worker is a process that
runs this module. It reads the key and its share from a pipe, and writes the result to another.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from secure_fed.protocols.ckks import ciphertexts
from secure_fed.protocols.ckks.ciphertexts import KEY_BYTES, SLOTS, BadCiphertextError, SecretKey
from secure_fed.protocols.wire import Buffer

_CIPHERTEXTS_A_WORKER = 1024  # with fewer, starting a process costs much of what it saves
_MOST_WORKERS = 8


def encrypt(key: SecretKey, integers: NDArray[np.int32]) -> list[Buffer]:
    """Encrypt the integers, and return the ciphertexts' bytes in pieces."""
    data = integers.astype("<i4", copy=False).view(np.uint8).data
    return _share_out("encrypt", key, data, 4 * SLOTS)


def decrypt(key: SecretKey, data: memoryview, count: int) -> tuple[NDArray[np.int32], bool]:
    """Decrypt `count` ciphertexts. Also return whether all were valid and held 32-bit integers."""
    size = len(data) // max(count, 1)
    if len(data) != size * count or size not in (ciphertexts.FRESH_BYTES, ciphertexts.SUMMED_BYTES):
        return np.zeros(count * SLOTS, "<i4"), not (data or count)
    pieces = [memoryview(piece) for piece in _share_out(str(size), key, data, size)]
    slots = np.concatenate([np.frombuffer(piece[:-1], "<i4") for piece in pieces])
    return slots, all(piece[-1] for piece in pieces)


def _work(job: str, key: SecretKey, data: memoryview) -> Buffer:
    """Encrypt, or decrypt ciphertexts of `job` bytes each and append a byte for their validity."""
    out = bytearray()
    if job == "encrypt":
        ciphertexts.dump(key.encrypt(np.frombuffer(data, "<i4")), out)
        return memoryview(out)
    count, sound = len(data) // int(job), True
    try:
        for ciphertext in ciphertexts.load(data, count):
            rounded = key.decrypt(ciphertext)
            fits = np.abs(rounded) < 2**31
            # No early exit: where it stopped would tell the coordinator about the plaintext.
            sound &= bool(fits.all())
            out += np.where(fits, rounded, 0).astype("<i4").data
    except BadCiphertextError:
        out, sound = bytearray(4 * SLOTS * count), False
    out.append(sound)
    return memoryview(out)


def _share_out(job: str, key: SecretKey, data: memoryview, unit: int) -> list[Buffer]:
    count = -(-len(data) // unit)
    workers = min(os.cpu_count() or 1, _MOST_WORKERS, count // _CIPHERTEXTS_A_WORKER)
    if workers < 2:
        return [_work(job, key, data)]
    each = -(-count // workers) * unit

    def in_a_process(start: int) -> Buffer:
        return subprocess.run(  # noqa: S603
            [sys.executable, "-P", "-m", __name__, job],
            input=key.stored + data[start : start + each],
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            check=True,
        ).stdout

    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(in_a_process, range(0, len(data), each)))


if __name__ == "__main__":
    given = memoryview(sys.stdin.buffer.read())
    own_key = SecretKey(bytes(given[:KEY_BYTES]))
    sys.stdout.buffer.write(_work(sys.argv[1], own_key, given[KEY_BYTES:]))
