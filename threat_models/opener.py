"""Attacks on the `ckks` back end."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from tenseal import sealapi

from secure_fed.learning.extractor import Tensors
from secure_fed.protocols.ckks import ciphertexts
from secure_fed.protocols.ckks.backend import CkksCoordinator, CkksSite
from secure_fed.protocols.ckks.ciphertexts import SLOTS, Ciphertext, SecretKey
from secure_fed.protocols.ckks.tags import TAG_BYTES
from secure_fed.protocols.messages import OpenRequest
from secure_fed.threat_models.deviant import MaliciousCoordinator, answer_any_demand
from secure_fed.threat_models.federation import Federation, decoded, federation
from secure_fed.threat_models.finding import EXACT, RECOVERED, Finding, Trial, deviation
from secure_fed.threat_models.lab import Lab, correlation, flat


def _terms(deviant: MaliciousCoordinator, payload: memoryview) -> list[Ciphertext]:
    count = ciphertexts.count_for(deviant.planned.spec.layout.size)
    return list(ciphertexts.load(payload[TAG_BYTES:], count))


def _key_of(made: Federation, site: str) -> SecretKey:
    taking_part: Any = made.sites[site]._driver.sum
    key: SecretKey = taking_part._protector._agreed[0]
    return key


def _raw(key: SecretKey, ciphertext: Ciphertext) -> Any:
    key._decryptor.decrypt(ciphertext, plain := sealapi.Plaintext())
    return plain


def _judge(against: str, deviant: MaliciousCoordinator, data: bytes, truth: Tensors) -> Trial:
    guess = decoded(deviant.planned.spec.layout, data)
    return Trial(against, correlation(flat(guess), flat(truth)), tuple(deviant.refusals))


def _decrypted(key: SecretKey, terms: list[Ciphertext]) -> bytes:
    return np.concatenate([key.decrypt(term) for term in terms]).astype("<i4").tobytes()


def _oracle(lab: Lab, against: str, control: bool) -> Trial:
    with federation(lab.plan(1, "ckks"), lab.few(1)) as made:
        opener = lab.sites[-1]

        def decrypt_anything(half: CkksSite, request: OpenRequest, total: memoryview) -> bytes:
            return _decrypted(_key_of(made, opener), _terms(deviant, total))

        if control:
            answer_any_demand(made, opener, decrypt_anything)
        deviant = MaliciousCoordinator(made, lab.initial_model)
        upload = deviant.uploads[lab.victim].payload
        opened = deviant.demand(lab.sites, (), upload, of=opener)
        return _judge(against, deviant, opened.get(opener) or bytes(upload), made.truth[lab.victim])


def _coefficients(polynomials: Any, first: int = 0) -> list[int]:
    array = polynomials.dyn_array()
    return [array[first + place] for place in range(SLOTS)]


def _key_recovery(lab: Lab, against: str, control: bool) -> Trial:
    """Solve an exact decryption c₀ + c₁·s for the secret key s (Li and Micciancio, 2021)."""
    with federation(lab.plan(1, "ckks"), lab.few(1)) as made:
        opener = lab.sites[-1]

        def unrounded(half: CkksSite, request: OpenRequest, total: memoryview) -> bytes:
            key = _key_of(made, opener)
            plain = _raw(key, _terms(deviant, total)[0])
            return np.array(key._encoder.decode_complex(plain)).tobytes()

        if control:
            answer_any_demand(made, opener, unrounded)
        deviant = MaliciousCoordinator(made, lab.initial_model)
        half = CkksCoordinator(deviant.planned.spec)
        for upload in deviant.uploads.values():
            half.accumulate(upload.payload)
        total = memoryview(half.to_open())
        victims = _terms(deviant, deviant.uploads[lab.victim].payload)[0]
        truth = _coefficients(_raw(_key_of(made, lab.victim), victims))
        answer = deviant.demand(lab.sites, (), total, of=opener)[opener]

    slots, given = np.zeros(SLOTS), np.frombuffer(answer, "<f8" if control else "<i4")[:SLOTS]
    slots[: len(given)] = given
    context, plain, summed = ciphertexts._context(), sealapi.Plaintext(), _terms(deviant, total)[0]
    sealapi.CKKSEncoder(context).encode(slots.view(np.complex128).tolist(), summed.scale, plain)
    prime = context.first_context_data().parms().coeff_modulus()[0].value()
    # All are stored after the number-theoretic transform, so the arithmetic is place by place.
    known = zip(
        _coefficients(plain), _coefficients(summed), _coefficients(summed, SLOTS), strict=True
    )
    key = [(m - c0) * pow(c1, -1, prime) % prime for m, c0, c1 in known]
    read = zip(_coefficients(victims), _coefficients(victims, SLOTS), key, truth, strict=True)
    return Trial(against, float(np.mean([(c0 + c1 * s) % prime == m for c0, c1, s, m in read])))


def _shared_key(lab: Lab, backend: str, against: str) -> Trial:
    with federation(lab.plan(1, backend), lab.few(1)) as made:
        deviant = MaliciousCoordinator(made, lab.initial_model)
        upload = deviant.uploads[lab.victim].payload
        data = bytes(upload)
        if backend == "ckks":
            data = _decrypted(_key_of(made, lab.sites[-1]), _terms(deviant, upload))
        return _judge(against, deviant, data, made.truth[lab.victim])


def on_ckks(lab: Lab) -> Iterator[Finding]:
    attempt = "Hand the opener one site's ciphertext in place of the sum"
    lax = "an opener that checks no tags"
    yield deviation("ckks-oracle", attempt, partial(_oracle, lab), lax, "ckks")

    attempt = "Work out the secret key from an opened sum, and decrypt one site's upload"
    measure = "share of that ciphertext's coefficients that decrypt rightly"
    lax = "an opener that does not round"
    yield deviation("ckks-key-recovery", attempt, partial(_key_recovery, lab), lax, "ckks", measure)

    yield Finding(
        "ckks-collusion",
        "sites with the coordinator",
        "With the `ckks` back end, one site lends its key to read another's upload",
        RECOVERED,
        EXACT,
        _shared_key(lab, "plain", "plain"),
        _shared_key(lab, "ckks", "ckks"),
        _shared_key(lab, "masked", 'aggregation.backend = "masked"'),
    )
