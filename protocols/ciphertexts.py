"""Integers as packed CKKS ciphertexts, through TenSEAL's binding of Microsoft SEAL.

N = 4096 with primes of 60 and 49 bits is 128-bit secure, which SEAL itself enforces. The
real and imaginary parts of the 2,048 slots carry 4,096 integers. At scale 2²⁷ a total of
±2³¹ in every slot stays below half of the 60-bit prime, and the noise of 256 sites stays
far below the ½ that rounding forgives.
"""

import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, BinaryIO

import numpy as np
import tenseal
from numpy.typing import NDArray
from tenseal import sealapi

SLOTS = 4096
# Upper bounds on stored sizes, with the length in front. Half of a fresh ciphertext is a seed.
FRESH_BYTES = 8 * SLOTS + 1024
SUMMED_BYTES = 16 * SLOTS + 1024
KEY_BYTES = 16 * SLOTS + 4096

_PRIMES = [60, 49]
_SCALE = 2.0**27

Ciphertext = Any


class BadCiphertextError(Exception):
    pass


def count_for(values: int) -> int:
    return -(-values // SLOTS)


@cache
def _context() -> Any:
    parameters = sealapi.EncryptionParameters(sealapi.SCHEME_TYPE.CKKS)
    parameters.set_poly_modulus_degree(SLOTS)
    parameters.set_coeff_modulus(sealapi.CoeffModulus.Create(SLOTS, _PRIMES))
    return sealapi.SEALContext(parameters, True, sealapi.SEC_LEVEL_TYPE.TC128)


@contextmanager
def _scratch() -> Iterator[tuple[BinaryIO, str]]:
    """SEAL saves and loads by path only. Nothing but ciphertexts goes through this file."""
    if sys.platform == "linux":
        with os.fdopen(os.memfd_create("ciphertext"), "r+b", buffering=0) as memory:
            yield memory, f"/proc/self/fd/{memory.fileno()}"
    else:
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            yield file, file.name


def dump(ciphertexts: Iterable[Ciphertext], into: bytearray) -> None:
    with _scratch() as (file, path):
        for ciphertext in ciphertexts:
            ciphertext.save(path)
            file.seek(0)
            stored = file.read()
            into += len(stored).to_bytes(4, "big")
            into += stored


def load(data: memoryview, count: int) -> Iterator[Ciphertext]:
    """Exactly `count` ciphertexts of our one form, or `BadCiphertextError`."""
    context, offset = _context(), 0
    form = (2, _SCALE, True, context.first_parms_id())
    with _scratch() as (file, path):
        for _ in range(count):
            size = int.from_bytes(data[offset : offset + 4], "big")
            offset += 4 + size
            if not 0 < size <= SUMMED_BYTES or offset > len(data):
                raise BadCiphertextError
            file.seek(0)
            file.truncate(file.write(data[offset - size : offset]))
            found = sealapi.Ciphertext()
            try:
                found.load(context, path)
            except (RuntimeError, ValueError, IndexError, MemoryError):
                raise BadCiphertextError from None
            if (found.size(), found.scale, found.is_ntt_form(), found.parms_id()) != form:
                raise BadCiphertextError
            yield found
    if offset != len(data):
        raise BadCiphertextError


def add_into(totals: list[Ciphertext], terms: list[Ciphertext]) -> None:
    evaluator = sealapi.Evaluator(_context())
    for total, term in zip(totals, terms, strict=True):
        evaluator.add_inplace(total, term)


class SecretKey:
    """It is made, sent and loaded as bytes in memory, and never by way of a file."""

    def __init__(self, stored: bytes | None = None) -> None:
        try:
            self._holder = (
                tenseal.context(
                    tenseal.SCHEME_TYPE.CKKS,
                    SLOTS,
                    coeff_mod_bit_sizes=_PRIMES,
                    encryption_type=tenseal.ENCRYPTION_TYPE.SYMMETRIC,
                    n_threads=1,
                )
                if stored is None
                else tenseal.context_from(stored, n_threads=1)
            )
            # Used with our own context, which refuses a key that has other parameters.
            key = self._holder.secret_key().data
            self._encryptor = sealapi.Encryptor(_context(), key)
            self._decryptor = sealapi.Decryptor(_context(), key)
        except (RuntimeError, ValueError, TypeError):
            raise BadCiphertextError from None
        self._encoder = sealapi.CKKSEncoder(_context())
        self.stored: bytes = stored or self._holder.serialize(
            save_public_key=False,
            save_secret_key=True,
            save_galois_keys=False,
            save_relin_keys=False,
        )

    def encrypt(self, integers: NDArray[np.int32]) -> Iterator[Ciphertext]:
        plain = sealapi.Plaintext()
        for start in range(0, len(integers), SLOTS):
            slots, part = np.zeros(SLOTS), integers[start : start + SLOTS]
            slots[: len(part)] = part
            self._encoder.encode(slots.view(np.complex128).tolist(), _SCALE, plain)
            yield self._encryptor.encrypt_symmetric(plain)

    def decrypt(self, ciphertext: Ciphertext) -> NDArray[np.float64]:
        """Rounded: a raw decryption gives away the key (Li and Micciancio, 2021)."""
        plain = sealapi.Plaintext()
        self._decryptor.decrypt(ciphertext, plain)
        return np.rint(np.array(self._encoder.decode_complex(plain)).view(np.float64))
