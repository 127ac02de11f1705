"""A sum in one round trip, where the threshold is all n sites.

Every two sites agree a secret once, from signed ephemeral keys. Site i then uploads

    x_i + Σ_{j > i} PRG(k_ij) - Σ_{j < i} PRG(k_ij),

where k_ij is derived from their secret, the sum's id, and the digests of the broadcast, the key
list and the sites' common secret. There is no self mask, and there are no shares: nothing ever
takes a mask off but the peer's own upload. So the masks cancel only in the sum of all n, and only
if all saw one broadcast and one key list. If a site is missing, nothing opens. The n equal receipts
are its quorum proof.

Masks are a function of the sum's id, so two uploads under one id would give away their difference.
The caller records each id on disk before the upload leaves, and keeps no secret past that record.
"""

import os

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from msgspec import Struct

from secure_fed.protocols.backend import SumSpec
from secure_fed.protocols.derive import derive_key, digest, expand_key
from secure_fed.protocols.errors import Code, ViolationError
from secure_fed.protocols.exclusions import Exclusions
from secure_fed.protocols.fixed_point import Vector
from secure_fed.protocols.masked.keystream import Mask, masked
from secure_fed.protocols.messages import (
    Body,
    KeyList,
    PairKey,
    Phase,
    Position,
    QuorumProof,
    Receipt,
)
from secure_fed.protocols.phases import PhasedSum, Total
from secure_fed.protocols.plain import PlainCoordinator
from secure_fed.protocols.sealing import agree, check_keys
from secure_fed.protocols.site_sum import Contribute, SiteMachine, from_sites, keys_digest
from secure_fed.protocols.transitions import Form
from secure_fed.protocols.wire import Buffer, Outgoing, Payload, RunContext


class PairSecrets(Struct):
    """A site's pairwise secrets. Call `offer`, then `agree`, and then `upload` for each sum."""

    name: str
    position: Position  # of the first sum that they may mask, for which the keys are signed
    private_key: bytes  # erased once the secrets are agreed
    key_list: bytes = b""  # its digest
    secrets: dict[str, bytes] = {}
    used: Position | None = None  # the last sum that they masked

    def __repr__(self) -> str:
        return f"PairSecrets({self.name!r})"

    @classmethod
    def generate(cls, name: str, position: Position) -> "PairSecrets":
        """Make a fresh private key, for the sums from `position` on."""
        return cls(name, position, os.urandom(32))

    def offer(self) -> PairKey:
        """Return the public key that the site puts on the key list."""
        key = X25519PrivateKey.from_private_bytes(self.private_key)
        return PairKey(key.public_key().public_bytes_raw())

    def agree(self, context: RunContext, listed: KeyList) -> None:
        """Verify the key list and derive the secrets. An empty list means the one taken before."""
        if self.key_list and not listed.keys:
            return
        offers = from_sites(context, self.position, listed.keys, PairKey)
        if len(offers) < len(context.sites):
            raise ViolationError(Code.TOO_FEW, "the key list is not the whole roster")
        keys = {site: offer.public for site, offer in offers.items()}
        if not self.key_list:
            self._derive_secrets(keys)
        elif keys_digest(keys.items()) != self.key_list:
            raise ViolationError(Code.DIFFERENT_KEYS, "this site has taken another key list")

    def _derive_secrets(self, keys: dict[str, bytes]) -> None:
        own = X25519PrivateKey.from_private_bytes(self.private_key)
        if keys[self.name] != own.public_key().public_bytes_raw():
            raise ViolationError(Code.BAD_KEYS, "the key list lacks this site's own key")
        if len(set(keys.values())) < len(keys):
            raise ViolationError(Code.BAD_KEYS, "two sites advertise the same key")
        self.secrets = {
            peer: derive_key(agree(own, key), "pair secret", sorted((self.name, peer)))
            for peer, key in keys.items()
            if peer != self.name
        }
        self.private_key, self.key_list = b"", keys_digest(keys.items())

    def check_is_new(self, position: Position) -> None:
        """Raise `ViolationError` if the secrets have masked this sum, or a later one."""
        if position < self.position or (self.used is not None and position <= self.used):
            raise ViolationError(Code.REPLAYED, "this sum, or a later one, was begun before")

    def masks(self, spec: SumSpec) -> list[Mask]:
        """Derive this sum's pairwise masks, one for each peer."""
        label = digest("one-trip mask", spec.id, spec.broadcast, self.key_list, spec.secret)
        return [
            Mask(expand_key(secret, label), subtract=peer < self.name)
            for peer, secret in self.secrets.items()
        ]

    def upload(self, spec: SumSpec, contribution: Vector) -> Outgoing:
        """Mask the vector, and return it with its receipt. No sum can be masked twice."""
        if not len(self.secrets) + 1 == spec.threshold == len(spec.context.sites):
            raise ViolationError(Code.POLICY, "one round trip needs a threshold of all the sites")
        self.check_is_new(spec.position)
        self.used = spec.position
        upload = masked(contribution, spec.layout, self.masks(spec))
        return Outgoing(Receipt(spec.broadcast, self.key_list, spec.secret), Payload(upload))


class OneTripSite(SiteMachine):
    """A site in a sum of one trip. It calls `contribute` once, when the key list has passed."""

    form = Form.ONE_TRIP

    def __init__(self, spec: SumSpec, pairs: PairSecrets, contribute: Contribute) -> None:
        super().__init__(spec)
        self._pairs, self._contribute = pairs, contribute

    def advertise(self) -> Outgoing:
        return Outgoing(self._pairs.offer())

    def _respond(self, request: Body, payload: Buffer) -> Outgoing:
        assert isinstance(request, KeyList)
        self._pairs.agree(self.spec.context, request)
        upload = self._pairs.upload(self.spec, self._contribute())
        self._state.cohort = self.spec.context.sites
        return upload


class OneTripSum(PhasedSum):
    """The coordinator's side of a sum in one trip. It agrees keys first if `key_list` is None."""

    form = Form.ONE_TRIP

    def __init__(self, spec: SumSpec, exclusions: Exclusions, key_list: bytes | None) -> None:
        super().__init__(spec, exclusions, PlainCoordinator(spec))
        self.key_list = key_list

    def first(self) -> dict[str, Outgoing]:
        if self.key_list is None:
            return super().first()
        self._enter_next_phase()
        return dict.fromkeys(self._asked, Outgoing(KeyList(())))

    def _take(self, site: str, body: Body, payload: memoryview) -> None:
        match body:
            case PairKey():
                check_keys([body.public], set(self._keys.values()))
                self._keys[site] = body.public
            case Receipt():
                if body != Receipt(self.spec.broadcast, self.key_list or b"", self.spec.secret):
                    raise ViolationError(Code.DIFFERENT_KEYS, "its receipt does not match")
                self._accumulator.accumulate(payload)
            case _:
                raise ViolationError(Code.MALFORMED, "a sum in one round trip has no such answer")

    def advance(self) -> dict[str, Outgoing]:
        sites = self.spec.context.sites
        with self._judging_failure():
            signed = tuple(self._close_phase(len(sites)).values())
        if self.phase is Phase.MASKED_INPUT:
            self._proof = QuorumProof(self.spec.position, sites, signed)
            self._asked = ()
            return {}
        self._enter_next_phase()
        self.key_list = keys_digest(self._keys.items())
        return dict.fromkeys(sites, Outgoing(KeyList(signed)))

    def open(self) -> Total:
        if not self._proof.survivors:
            raise RuntimeError("a sum cannot be opened before all its uploads are in")
        return self._opened(self._accumulator.open(self._keys, self._proof.survivors, (), {}))
