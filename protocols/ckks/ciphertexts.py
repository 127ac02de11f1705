"""Integers as packed CKKS ciphertexts, through TenSEAL's binding of Microsoft SEAL.

N = 4096 with primes of 60 and 49 bits is 128-bit secure, which SEAL itself enforces. The
real and imaginary parts of the 2,048 slots carry 4,096 integers. At scale 2²⁷ a total of
±2³¹ in every slot stays below half of the 60-bit prime, and the noise of 256 sites stays
far below the ½ that rounding forgives.

Keys and ciphertexts travel as bare coefficients, of one exact length. SEAL's own format is
compressed and names its parameters, so 2 kB of it can unpack to gigabytes: none of it is sent.
The receiver puts its own headers around the coefficients, and SEAL checks their range.
"""

import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import tenseal
import zstandard
from numpy.typing import NDArray
from tenseal import sealapi

SLOTS = 4096
_POLYNOMIAL = 8 * SLOTS  # bytes, for one prime
_SEED = 64
FRESH_BYTES = _POLYNOMIAL + _SEED  # the second polynomial grows from the seed
SUMMED_BYTES = 2 * _POLYNOMIAL
KEY_BYTES = 2 * _POLYNOMIAL

_PRIMES = [60, 49]
_SCALE = 2.0**27
# SEAL's header: 5 bytes of magic and version, the compression, 2 spare, and 8 of total size.
_HEADER = 16
_SEED_HEADER = _HEADER + 1  # and the generator's type

Ciphertext = Any


class BadCiphertextError(Exception):
    """The bytes are not a key or ciphertexts with this module's parameters."""


def count_for(values: int) -> int:
    """Return how many ciphertexts are needed for this many integers."""
    return -(-values // SLOTS)


@cache
def _context() -> Any:
    parameters = sealapi.EncryptionParameters(sealapi.SCHEME_TYPE.CKKS)
    parameters.set_poly_modulus_degree(SLOTS)
    parameters.set_coeff_modulus(sealapi.CoeffModulus.Create(SLOTS, _PRIMES))
    return sealapi.SEALContext(parameters, True, sealapi.SEC_LEVEL_TYPE.TC128)


@contextmanager
def _scratch() -> Iterator[tuple[BinaryIO, str]]:
    """Yield a temporary file for ciphertexts, since SEAL saves and loads by path only."""
    if sys.platform == "linux":
        with os.fdopen(os.memfd_create("ciphertext"), "r+b", buffering=0) as memory:
            yield memory, f"/proc/self/fd/{memory.fileno()}"
    else:
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            yield file, file.name


def _unpacked(saved: bytes) -> bytes:
    """Decompress a SEAL object that this process saved, and correct its header."""
    packed = saved[_HEADER : int.from_bytes(saved[8:_HEADER], "little")]
    body = zstandard.ZstdDecompressor().decompressobj().decompress(packed)
    return saved[:5] + bytes(3) + (_HEADER + len(body)).to_bytes(8, "little") + body


def _saved(ciphertexts: Iterable[Ciphertext]) -> Iterator[bytes]:
    with _scratch() as (file, path):
        for ciphertext in ciphertexts:
            ciphertext.save(path)
            file.seek(0)
            yield _unpacked(file.read())


def _new_holder() -> Any:
    return tenseal.context(
        tenseal.SCHEME_TYPE.CKKS,
        SLOTS,
        coeff_mod_bit_sizes=_PRIMES,
        encryption_type=tenseal.ENCRYPTION_TYPE.SYMMETRIC,
        n_threads=1,
    )


def _serialised(holder: Any, *, with_key: bool) -> bytes:
    stored: bytes = holder.serialize(
        save_public_key=False,
        save_secret_key=with_key,
        save_galois_keys=False,
        save_relin_keys=False,
    )
    return stored


def _saved_key(holder: Any) -> bytes:
    """Extract the key from TenSEAL's record, where it follows the parameters at byte 2."""
    stored = _serialised(holder, with_key=True)
    return _unpacked(stored[stored.index(stored[2:7], 2 + stored[1]) :])


def _field(number: int, size: int) -> bytes:
    """Encode the protobuf header of a field of `size` bytes, for sizes from 2¹⁴ to 2²¹."""
    return bytes([number << 3 | 2, size & 127 | 128, size >> 7 & 127 | 128, size >> 14])


class _Headers(NamedTuple):
    """The bytes of each kind of saved object, other than its coefficients and its seed."""

    fresh: bytes
    seed: bytes
    summed: bytes
    key: bytes


@cache
def _headers() -> _Headers:
    """Take the headers from sample objects, so that they match the installed SEAL."""
    holder, plain, summed = _new_holder(), sealapi.Plaintext(), sealapi.Ciphertext()
    sealapi.CKKSEncoder(_context()).encode(0.0, _SCALE, plain)
    encryptor = sealapi.Encryptor(_context(), holder.secret_key().data)
    encryptor.encrypt_symmetric(plain, summed)
    seeded, whole = _saved([encryptor.encrypt_symmetric(plain), summed])
    key = _saved_key(holder)
    inner = _field(1, len(key))
    record = _serialised(holder, with_key=False) + _field(3, len(inner) + len(key)) + inner
    return _Headers(
        fresh=seeded[: -FRESH_BYTES - _SEED_HEADER],
        seed=seeded[-_SEED - _SEED_HEADER : -_SEED],
        summed=whole[:-SUMMED_BYTES],
        key=record + key[:-KEY_BYTES],
    )


def dump(ciphertexts: Iterable[Ciphertext], into: bytearray) -> None:
    """Append each ciphertext to `into`: `FRESH_BYTES` if it is seeded, or else `SUMMED_BYTES`."""
    headers = _headers()
    for saved in _saved(ciphertexts):
        if saved.startswith(headers.fresh):
            into += saved[len(headers.fresh) :][:_POLYNOMIAL] + saved[-_SEED:]
        elif saved.startswith(headers.summed):
            into += saved[-SUMMED_BYTES:]
        else:
            raise BadCiphertextError


def load(data: memoryview, count: int) -> Iterator[Ciphertext]:
    """Yield exactly `count` ciphertexts, all fresh or all summed, or raise `BadCiphertextError`."""
    if len(data) not in (count * FRESH_BYTES, count * SUMMED_BYTES):
        raise BadCiphertextError
    headers = _headers()
    size = FRESH_BYTES if len(data) == count * FRESH_BYTES else SUMMED_BYTES
    with _scratch() as (file, path):
        for start in range(0, len(data), size):
            bare = data[start : start + size]
            parts = (
                (headers.fresh, bare[:-_SEED], headers.seed, bare[-_SEED:])
                if size == FRESH_BYTES
                else (headers.summed, bare)
            )
            file.seek(0)
            file.write(b"".join(parts))
            found = sealapi.Ciphertext()
            try:
                found.load(_context(), path)
            except (RuntimeError, ValueError):
                raise BadCiphertextError from None
            yield found


def add_into(totals: list[Ciphertext], terms: list[Ciphertext]) -> None:
    """Add each term to its total, in place."""
    evaluator = sealapi.Evaluator(_context())
    for total, term in zip(totals, terms, strict=True):
        evaluator.add_inplace(total, term)


class SecretKey:
    """A CKKS key, either new or loaded from `stored`. It is never written to a file."""

    def __init__(self, stored: bytes | None = None) -> None:
        if stored is not None and len(stored) != KEY_BYTES:
            raise BadCiphertextError
        try:
            self._holder = (
                _new_holder()
                if stored is None
                else tenseal.context_from(_headers().key + stored, n_threads=1)
            )
            key = self._holder.secret_key().data
            self._encryptor = sealapi.Encryptor(_context(), key)
            self._decryptor = sealapi.Decryptor(_context(), key)
        except (RuntimeError, ValueError):
            raise BadCiphertextError from None
        self._encoder = sealapi.CKKSEncoder(_context())
        self.stored: bytes = stored or _saved_key(self._holder)[-KEY_BYTES:]

    def encrypt(self, integers: NDArray[np.int32]) -> Iterator[Ciphertext]:
        """Yield seeded ciphertexts, which must be dumped and loaded before they are added."""
        plain = sealapi.Plaintext()
        for start in range(0, len(integers), SLOTS):
            slots, part = np.zeros(SLOTS), integers[start : start + SLOTS]
            slots[: len(part)] = part
            self._encoder.encode(slots.view(np.complex128).tolist(), _SCALE, plain)
            yield self._encryptor.encrypt_symmetric(plain)

    def decrypt(self, ciphertext: Ciphertext) -> NDArray[np.float64]:
        """Decrypt and round, since a raw decryption reveals the key (Li and Micciancio, 2021)."""
        plain = sealapi.Plaintext()
        self._decryptor.decrypt(ciphertext, plain)
        return np.rint(np.array(self._encoder.decode_complex(plain)).view(np.float64))
