"""The `ckks` back end: sites encrypt under a key that they share, and two open the total.

The sites take turns to be the dealer, which is the first site in this sum's order whose shares
arrive. The dealer sends each peer a fresh secret, which unwraps a fresh CKKS key and keys the tags.
The secret's digest is among the dealer's signed keys, so all sites that upload have the same
secret. Every site that could turn out to be first deals, so that no dropout can lose the key.

An opener cannot be used as a decryption oracle. It releases only rounded integers whose tags show
them to be the sum of exactly the signed survivors, and answers `BAD_SUM` to anything else.
"""

import hmac
import os
from collections.abc import Collection
from contextlib import suppress

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from secure_fed.protocols.backend import Backend, BySite, Sites, SumSpec
from secure_fed.protocols.ckks import ciphertexts, workers
from secure_fed.protocols.ckks.ciphertexts import BadCiphertextError, Ciphertext, SecretKey
from secure_fed.protocols.ckks.openers import SumWithOpeners, in_turn
from secure_fed.protocols.ckks.tags import TAG, TAG_BYTES, tags_of
from secure_fed.protocols.derive import derive_key, digest
from secure_fed.protocols.errors import Code, ViolationError
from secure_fed.protocols.fixed_point import Vector, Words
from secure_fed.protocols.messages import Phase
from secure_fed.protocols.sealing import KEY, OVERHEAD, Channel, agree, check_keys, require_length
from secure_fed.protocols.wire import Buffer

_NONCE = bytes(12)  # each wrapping key is used once
_SECRET = 32
_PUBLIC = KEY + 32  # the channel key, and the secret's digest
_ENCRYPTED = _SECRET + OVERHEAD
_WRAPPED = ciphertexts.KEY_BYTES + OVERHEAD


def _dealers(spec: SumSpec, listed: Collection[str]) -> list[str]:
    """List the sites that deal a key: enough that any `threshold` sites include one."""
    return in_turn(spec, listed)[: len(listed) - spec.threshold + 1]


class CkksSite:
    """A site's `Protector`: it deals or takes the key, encrypts, and opens one total at most."""

    def __init__(self, spec: SumSpec, name: str) -> None:
        self._spec, self._name = spec, name
        self._channel_key, self._own_secret = X25519PrivateKey.generate(), os.urandom(_SECRET)
        self._own_key: SecretKey | None = None
        self._keys: BySite = {}
        self._agreed: tuple[SecretKey, bytes] | None = None  # the key, and the tags' secret

    def public_keys(self) -> bytes:
        channel_key = self._channel_key.public_key().public_bytes_raw()
        return channel_key + digest("ckks secret", self._own_secret)

    def _channel(self, peer: str, public: bytes) -> Channel:
        return Channel(agree(self._channel_key, public[:KEY]), self._spec.id, self._name, peer)

    def _wrapper(self, secret: bytes) -> AESGCM:
        return AESGCM(derive_key(secret, "ckks key wrap", self._spec.id))

    def share(self, keys: BySite) -> tuple[dict[str, bytes], bytes]:
        for public in keys.values():
            require_length(public, _PUBLIC, Code.BAD_KEYS, "a site's keys")
        peers, wrapped = sorted(keys.keys() - {self._name}), b""
        encrypted = dict.fromkeys(peers, b"")
        if self._name in _dealers(self._spec, keys):
            encrypted = {p: self._channel(p, keys[p]).seal(self._own_secret) for p in peers}
            self._own_key = SecretKey()
            wrapped = self._wrapper(self._own_secret).encrypt(_NONCE, self._own_key.stored, None)
        self._keys = keys
        return encrypted, wrapped

    def _dealt(
        self, encrypted: BySite, relayed: Buffer
    ) -> tuple[str, tuple[SecretKey, bytes] | None]:
        """Return the dealer's name, with its key and secret if they can be decrypted."""
        dealers = _dealers(self._spec, self._keys)
        for peer, share in encrypted.items():
            length = _ENCRYPTED if peer in dealers else 0
            require_length(share, length, Code.BAD_SHARES, f"the share from {peer}")
        require_length(relayed, _WRAPPED, Code.BAD_SHARES, "the dealt key")
        dealer = in_turn(self._spec, {self._name, *encrypted})[0]
        if dealer == self._name:
            assert self._own_key is not None
            return dealer, (self._own_key, self._own_secret)
        secret = self._channel(dealer, self._keys[dealer]).unseal(encrypted[dealer])
        if secret and digest("ckks secret", secret) == self._keys[dealer][KEY:]:
            with suppress(InvalidTag, BadCiphertextError):
                stored = self._wrapper(secret).decrypt(_NONCE, bytes(relayed), None)
                return dealer, (SecretKey(stored), secret)
        return dealer, None

    def unopened(self, encrypted: BySite, relayed: Buffer) -> list[str]:
        dealer, dealt = self._dealt(encrypted, relayed)
        return [] if dealt else [dealer]

    def protect(self, spec: SumSpec, encrypted: BySite, relayed: Buffer, vector: Vector) -> Buffer:
        dealer, dealt = self._dealt(encrypted, relayed)
        if dealt is None:
            raise ViolationError(Code.BAD_SHARES, f"{dealer}'s key does not open")
        key, secret = dealt
        tag_secret = derive_key(secret, "ckks tags", spec.id, spec.broadcast)
        integers = spec.layout.integers(vector.words())
        tags = tags_of(tag_secret, integers, [self._name]).tobytes()
        self._agreed = key, tag_secret
        return b"".join([tags, *workers.encrypt(key, integers)])

    def reveal(self, survivors: Sites, dropped: Sites, total: Buffer) -> Buffer:
        agreed, self._agreed = self._agreed, None  # a key opens one total at most
        opened = self._open(*agreed, survivors, memoryview(total)) if agreed else None
        if opened is None:
            raise ViolationError(Code.BAD_SUM, "what came to be opened is not the survivors' sum")
        return opened

    def _open(
        self, key: SecretKey, secret: bytes, survivors: Sites, total: memoryview
    ) -> Buffer | None:
        size = self._spec.layout.count
        slots, sound = workers.decrypt(key, total[TAG_BYTES:], ciphertexts.count_for(size))
        integers = slots[:size]  # the tags cover no more, so no more is released
        expected = tags_of(secret, integers, survivors).tobytes()
        if hmac.compare_digest(expected, total[:TAG_BYTES]) and sound:
            return integers.view(np.uint8).data
        return None


class CkksCoordinator:
    """The `Accumulator` that adds ciphertexts and tags. It never holds the key."""

    def __init__(self, spec: SumSpec) -> None:
        self._spec, self._count = spec, ciphertexts.count_for(spec.layout.count)
        self._advertised: set[bytes] = set()
        self._dealers: list[str] = []
        self._wrapped: dict[str, bytes] = {}
        self._tags = np.zeros(2, TAG)
        self._total: list[Ciphertext] | None = None

    def payload_limit(self, phase: Phase) -> int:
        return {
            Phase.SHARE_KEYS: _WRAPPED,
            Phase.MASKED_INPUT: TAG_BYTES + self._count * ciphertexts.FRESH_BYTES,
            Phase.UNMASKING: 4 * self._spec.layout.count,
        }.get(phase, 0)

    def take_keys(self, public: bytes) -> None:
        require_length(public, _PUBLIC, Code.BAD_KEYS, "its keys")
        check_keys([public[:KEY]], self._advertised)
        self._advertised.add(public[:KEY])

    def begin_shares(self, listed: Sites) -> None:
        self._dealers = _dealers(self._spec, listed)

    def take_shares(self, site: str, encrypted: BySite, payload: memoryview) -> None:
        deals = site in self._dealers
        for share in encrypted.values():
            require_length(share, _ENCRYPTED * deals, Code.BAD_SHARES, "a share")
        require_length(payload, _WRAPPED * deals, Code.BAD_SHARES, "its dealt key")
        self._wrapped[site] = bytes(payload)

    def begin_uploads(self, members: Sites) -> Buffer:
        self._tags, self._total = np.zeros(2, TAG), None
        return self._wrapped[in_turn(self._spec, members)[0]]

    def accumulate(self, upload: memoryview) -> None:
        # Only seeded ciphertexts have this length, and no seed can be chosen to cancel a total.
        require_length(upload, self.payload_limit(Phase.MASKED_INPUT), Code.MALFORMED, "its upload")
        try:  # all are loaded before any is added, so a bad upload leaves the total as it was
            terms = list(ciphertexts.load(upload[TAG_BYTES:], self._count))
        except BadCiphertextError:
            raise ViolationError(Code.MALFORMED, "its upload is not valid ciphertexts") from None
        if self._total is None:
            self._total = terms
        else:
            ciphertexts.add_into(self._total, terms)
        self._tags += np.frombuffer(upload[:TAG_BYTES], TAG, 2)

    def to_open(self) -> Buffer:
        """Return the summed ciphertexts and tags. A single tag would let an opener test guesses."""
        total, self._total = self._total or [], None
        payload = bytearray(self._tags.tobytes())
        ciphertexts.dump(total, payload)
        return memoryview(payload)

    def check_reveal(
        self, site: str, reveal: memoryview, survivors: Sites, dropped: Sites, accused: Sites
    ) -> None:
        length = self.payload_limit(Phase.UNMASKING)
        require_length(reveal, length, Code.MALFORMED, "its opened total")

    def open(self, keys: BySite, survivors: Sites, dropped: Sites, reveals: BySite) -> Words:
        (total,) = reveals.values()
        return self._spec.layout.words(np.frombuffer(total, "<i4"))


CKKS = Backend("ckks", CkksSite, CkksCoordinator, SumWithOpeners)
