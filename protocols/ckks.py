"""The `ckks` back end: sites encrypt under a key that they share, and one opens the total.

The dealer is the first site, by name, whose boxes arrive. Its boxes hold a fresh secret
for this sum, which unwraps its CKKS key and keys the tags. Every site that could turn out
to be first deals, so that neither a dropout nor a restart can lose the key.

The opener is no decryption oracle: it releases only rounded integers whose tags show them
to be the sum of exactly the signed survivors. Whatever is wrong, it says `BAD_SUM`.
"""

import hmac
import os
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from protocols import ciphertexts
from protocols.backend import Backend, SumSpec
from protocols.ciphertexts import SLOTS, BadCiphertextError, Ciphertext, SecretKey
from protocols.derive import derive_key
from protocols.errors import Code, SumFailedError, ViolationError
from protocols.fixed_point import WORD, Contribution, Words
from protocols.messages import Leg
from protocols.sealing import Channel, agree
from protocols.tags import TAG, TAG_BYTES, tags_of
from protocols.wire import Buffer

_NONCE = bytes(12)  # each wrapping key is used once


class KeyRing:
    """A site's keys for one run, in memory: the one that it deals, and the last one dealt to it."""

    def __init__(self) -> None:
        self._dealt: SecretKey | None = None

    @cached_property
    def own(self) -> SecretKey:
        return SecretKey()

    def dealt(self, stored: bytes) -> SecretKey:
        if self._dealt is None or not hmac.compare_digest(self._dealt.stored, stored):
            self._dealt = SecretKey(stored)
        return self._dealt


def _dealers(spec: SumSpec, advertised: Mapping[str, bytes]) -> list[str]:
    """Any `threshold` of the sites include one of these, and the first of them is one."""
    return sorted(advertised)[: len(advertised) - spec.threshold + 1]


class CkksSite:
    def __init__(self, spec: SumSpec, name: str, ring: KeyRing) -> None:
        self._spec, self._name, self._ring = spec, name, ring
        self._channel_key, self._own_secret = X25519PrivateKey.generate(), os.urandom(32)
        self._keys: Mapping[str, bytes] = {}
        self._agreed: tuple[SecretKey, bytes] | None = None  # the key, and the tags' secret

    def public_keys(self) -> bytes:
        return self._channel_key.public_key().public_bytes_raw()

    def _channel(self, peer: str, public: bytes) -> Channel:
        return Channel(agree(self._channel_key, public), self._spec.id, self._name, peer)

    def _wrapper(self, secret: bytes) -> AESGCM:
        return AESGCM(derive_key(secret, "ckks key wrap", self._spec.id))

    def share(self, keys: Mapping[str, bytes]) -> tuple[dict[str, bytes], bytes]:
        peers, wrapped = sorted(keys.keys() - {self._name}), b""
        boxes = dict.fromkeys(peers, b"")
        if self._name in _dealers(self._spec, keys):
            boxes = {p: self._channel(p, keys[p]).seal(self._own_secret) for p in peers}
            wrapped = self._wrapper(self._own_secret).encrypt(_NONCE, self._ring.own.stored, None)
        self._keys = keys
        return boxes, wrapped

    def protect(
        self, boxes: Mapping[str, bytes], relayed: Buffer, contribution: Contribution
    ) -> Buffer:
        dealer = min(self._name, *boxes)
        if dealer == self._name:
            key, secret = self._ring.own, self._own_secret
        else:
            secret = self._channel(dealer, self._keys[dealer]).unseal(boxes[dealer])
            try:
                key = self._ring.dealt(self._wrapper(secret).decrypt(_NONCE, bytes(relayed), None))
            except (InvalidTag, BadCiphertextError):
                raise ViolationError(Code.BAD_SHARES, f"{dealer}'s key does not open") from None
        tag_secret = derive_key(secret, "ckks tags", self._spec.id, self._spec.broadcast)
        integers = contribution.words().view("<i4")
        upload = bytearray(tags_of(tag_secret, integers, [self._name]).tobytes())
        ciphertexts.dump(key.encrypt(integers), upload)
        self._agreed = key, tag_secret
        return memoryview(upload)

    def reveal(self, survivors: Sequence[str], dropped: Sequence[str], total: Buffer) -> Buffer:
        agreed, self._agreed = self._agreed, None  # one try
        opened = self._open(*agreed, survivors, memoryview(total)) if agreed else None
        if opened is None:
            raise ViolationError(Code.BAD_SUM, "what came to be opened is not the survivors' sum")
        return opened

    def _open(
        self, key: SecretKey, secret: bytes, survivors: Sequence[str], total: memoryview
    ) -> Buffer | None:
        size, in_range = self._spec.layout.size, True
        count = ciphertexts.count_for(size)
        slots = np.empty((count, SLOTS), "<i4")
        try:
            for number, ciphertext in enumerate(ciphertexts.load(total[TAG_BYTES:], count)):
                rounded = key.decrypt(ciphertext)
                fits = np.abs(rounded) < 2**31
                # No early exit: where it stopped would tell the coordinator about the plaintext.
                in_range &= bool(fits.all())
                slots[number] = np.where(fits, rounded, 0)
        except BadCiphertextError:
            return None
        integers = slots.reshape(-1)[:size]  # the tags cover no more, so no more is released
        expected = tags_of(secret, integers, survivors).tobytes()
        if hmac.compare_digest(expected, total[:TAG_BYTES]) and in_range:
            return integers.view(np.uint8).data
        return None


class CkksCoordinator:
    one_opener = True

    def __init__(self, spec: SumSpec) -> None:
        self._spec, self._count = spec, ciphertexts.count_for(spec.layout.size)
        self._first_dealt: tuple[str, bytes] | None = None
        self._tags = np.zeros(2, TAG)
        self._total: list[Ciphertext] | None = None

    def payload_limit(self, leg: Leg) -> int:
        return {
            Leg.SHARES: ciphertexts.KEY_BYTES + 16,
            Leg.UPLOAD: TAG_BYTES + self._count * ciphertexts.FRESH_BYTES,
            Leg.OPEN: 4 * self._spec.layout.size,
        }.get(leg, 0)

    def check_keys(self, public: bytes) -> None:
        agree(X25519PrivateKey.generate(), public)

    def take_shares(self, site: str, payload: memoryview, keys: Mapping[str, bytes]) -> None:
        if len(payload) > self.payload_limit(Leg.SHARES) or bool(payload) != (
            site in _dealers(self._spec, keys)
        ):
            raise ViolationError(Code.BAD_SHARES, f"{site} did not deal as it should")
        if payload and (self._first_dealt is None or site < self._first_dealt[0]):
            self._first_dealt = site, bytes(payload)

    def relayed(self) -> Buffer:
        return self._first_dealt[1] if self._first_dealt else b""

    def fold(self, upload: memoryview) -> None:
        try:  # all are loaded before any is added, so a bad upload leaves the total as it was
            terms = list(ciphertexts.load(upload[TAG_BYTES:], self._count))
            tags = np.frombuffer(upload[:TAG_BYTES], TAG, 2)
        except (BadCiphertextError, ValueError):
            raise ViolationError(Code.MALFORMED, "an upload is not valid ciphertexts") from None
        if self._total is None:
            self._total = terms
        else:
            try:
                ciphertexts.add_into(self._total, terms)
            except RuntimeError:
                raise SumFailedError("an upload cancels the ciphertexts before it") from None
        self._tags += tags

    def to_open(self) -> Buffer:
        """Only the tags' sum: with one site's own, the opener could test guesses at its vector."""
        total, self._total = self._total or [], None
        payload = bytearray(self._tags.tobytes())
        ciphertexts.dump(total, payload)
        return memoryview(payload)

    def check_reveal(self, reveal: memoryview, members: int) -> None:
        if len(reveal) != 4 * self._spec.layout.size:
            raise ViolationError(Code.MALFORMED, "the opened total has the wrong length")

    def open(
        self,
        keys: Mapping[str, bytes],
        survivors: Sequence[str],
        dropped: Sequence[str],
        reveals: Mapping[str, bytes],
    ) -> Words:
        (total,) = reveals.values()
        return np.frombuffer(total, WORD)


def new_backend() -> Backend:
    ring = KeyRing()
    return Backend("ckks", lambda spec, name: CkksSite(spec, name, ring), CkksCoordinator)
