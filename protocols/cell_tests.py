"""Test whether a total count c lies between 1 and k - 1, so that nobody learns more than that.

For each j from 1 to k - 1, in a secretly rotated order, the sites add up to

    v = f·(c - j),   s·v,   s'·v      mod 2³¹ - 1,

where f ≠ 0, s and s' are fresh draws from their common secret. If c = j, all three are zero.
Otherwise they are uniformly random, and tell the coordinator nothing about c.

These totals never go to the sites, which know f and could read c. The coordinator divides by v
instead, and shows a hash of every s and s' of the cells that passed. In a small cell one v is zero,
so the coordinator would have to guess that s and s', and succeeds with probability 2⁻⁶¹ or less.
It can call any cell small, but it cannot make a small cell pass.

A number travels as two 16-bit limbs, which add without wrapping. Each site adds a pad, and the pads
add up to zero, so the limbs' carries are random too.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secure_fed.protocols.derive import derive_key
from secure_fed.protocols.fixed_point import WORD, Segment, Words
from secure_fed.protocols.prg import keystream

PRIME = 2**31 - 1

Numbers = NDArray[np.int64]
Verdicts = NDArray[np.bool_]


def encode(
    key: bytes, test: Segment, counts: NDArray[Any], site: str, cohort: Sequence[str]
) -> Words:
    """Return a site's words for one test. They open only in a sum that has all of `cohort`."""
    if site not in cohort or not test.words:
        return np.zeros(test.words, WORD)
    place, trials = cohort.index(site), test.trials
    own = np.rint(counts).astype(np.int64).reshape(-1, 1)
    if place == 0:
        own = own - 1 - (np.arange(trials) + _draw(key, test, "turn", (test.size, 1))) % trials
    factors = 1 + _draw(key, test, "factor", (test.size, trials), PRIME - 1)
    v = own * factors % PRIME
    values = np.stack([v, *(v * _secrets(key, test) % PRIME)])
    values += _draw(key, test, ("pad", site), values.shape)
    values -= _draw(key, test, ("pad", cohort[place - 1]), values.shape)
    limbs: Words = (values % PRIME).astype(WORD).view("<u2").astype(WORD)
    return limbs.ravel()


def decode(tests: Sequence[tuple[Segment, Words]]) -> tuple[dict[str, Verdicts], bytes]:
    """At the coordinator, return which cells of each test's total pass, and the proof of that."""
    verdicts, proof = {}, hashlib.sha256()
    for test, words in tests:
        limbs = words.astype(np.int64).reshape(3, test.size, test.trials, 2)
        values = (limbs[..., 0] + (limbs[..., 1] << 16)) % PRIME
        passed = verdicts[test.name] = values[0].all(axis=1)
        proof.update(_bytes(values[1:, passed] * _inverse(values[0, passed]) % PRIME))
    return verdicts, proof.digest()


def proof_of(key: bytes, tests: Sequence[Segment], verdicts: Mapping[str, Verdicts]) -> bytes:
    """At a site, return the proof that a coordinator must show for these verdicts."""
    proof = hashlib.sha256()
    for test in tests:
        proof.update(_bytes(_secrets(key, test)[:, verdicts[test.name]]))
    return proof.digest()


def _secrets(key: bytes, test: Segment) -> Numbers:
    return _draw(key, test, "proof", (2, test.size, test.trials))


def _draw(
    key: bytes, test: Segment, purpose: object, shape: tuple[int, ...], below: int = PRIME
) -> Numbers:
    drawn = keystream(derive_key(key, "cell test", test.name, purpose), 8 * int(np.prod(shape)))
    numbers: Numbers = (np.frombuffer(drawn, "<u8") % np.uint64(below)).astype(np.int64)
    return numbers.reshape(shape)


def _inverse(values: Numbers) -> Numbers:
    """Raise to the power p - 2, which inverts by Fermat's little theorem."""
    inverse = np.ones_like(values)
    for bit in f"{PRIME - 2:b}":
        inverse = inverse * inverse % PRIME
        if bit == "1":
            inverse = inverse * values % PRIME
    return inverse


def _bytes(values: Numbers) -> bytes:
    return values.astype(WORD).tobytes()
