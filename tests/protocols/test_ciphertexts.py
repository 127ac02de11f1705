"""A peer chooses a key's or a ciphertext's coefficients, and nothing else about it."""

import numpy as np
import pytest
import tenseal
from hypothesis import given
from hypothesis import strategies as st

from secure_fed.protocols.ckks import ciphertexts
from secure_fed.protocols.ckks.ciphertexts import (
    FRESH_BYTES,
    KEY_BYTES,
    SLOTS,
    SUMMED_BYTES,
    BadCiphertextError,
    SecretKey,
)

KEY, INTEGERS = SecretKey(), np.arange(SLOTS, dtype="<i4")


def dumped(terms):
    ciphertexts.dump(terms, data := bytearray())
    return bytes(data)


def loaded(data):
    return list(ciphertexts.load(memoryview(data), 1))


def test_keys_and_ciphertexts_have_exact_lengths_and_one_encoding():
    fresh = dumped(KEY.encrypt(INTEGERS))
    summed = dumped(loaded(fresh))
    assert (len(KEY.stored), len(fresh), len(summed)) == (KEY_BYTES, FRESH_BYTES, SUMMED_BYTES)
    assert dumped(loaded(summed)) == summed
    for data in (fresh, summed):
        np.testing.assert_array_equal(SecretKey(KEY.stored).decrypt(loaded(data)[0]), INTEGERS)
        assert not np.array_equal(SecretKey().decrypt(loaded(data)[0]), INTEGERS)


@pytest.mark.parametrize("padded", [False, True])
def test_a_record_that_names_its_own_parameters_is_never_parsed(monkeypatch, padded):
    """Such a record can ask TenSEAL for gigabytes of keys, from a few kilobytes."""
    record = tenseal.context(tenseal.SCHEME_TYPE.CKKS, 2048, coeff_mod_bit_sizes=[27, 27])
    stored = record.serialize(save_public_key=False, save_secret_key=True, save_relin_keys=False)
    assert tenseal.context_from(stored).is_private()
    parsed, parse = [], tenseal.context_from
    monkeypatch.setattr(
        tenseal, "context_from", lambda data, **more: parsed.append(data) or parse(data, **more)
    )
    with pytest.raises(BadCiphertextError):
        SecretKey(stored.ljust(KEY_BYTES, b"\0") if padded else stored)
    assert [data[:-KEY_BYTES] for data in parsed] == [ciphertexts._headers().key] * padded


def test_a_ciphertext_in_seals_compressed_format_is_refused(tmp_path):
    next(KEY.encrypt(INTEGERS)).save(str(tmp_path / "saved"))
    saved = (tmp_path / "saved").read_bytes()
    for data in (saved, saved[:FRESH_BYTES], saved.ljust(SUMMED_BYTES, b"\0")):
        with pytest.raises(BadCiphertextError):
            loaded(data)


@given(st.integers(0, SLOTS - 1), st.integers(2**60, 2**64 - 1))
def test_a_coefficient_past_its_prime_is_refused(place, value):
    def spoilt(data):
        return data[: 8 * place] + value.to_bytes(8, "little") + data[8 * place + 8 :]

    with pytest.raises(BadCiphertextError):
        loaded(spoilt(bytes(FRESH_BYTES)))
    with pytest.raises(BadCiphertextError):
        SecretKey(spoilt(KEY.stored))
