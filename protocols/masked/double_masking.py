"""The `masked` back end: the double masking of Bonawitz et al. (CCS 2017).

Site i uploads   x_i + PRG(seed_i) + Σ_{j > i} PRG(s_ij) - Σ_{j < i} PRG(s_ij)   mod 2³² or 2¹⁶,
where s_ij is agreed from the two sites' mask keys. The pairwise masks cancel in the
total. Each site Shamir-shares its seed and its private mask key, and the coordinator
gets back exactly one of the two:

    a survivor's seed, to remove its self mask;
    a dropout's key, to remove the pairwise masks that it left uncancelled.

With both it could unmask one upload. `site_sum.py` holds the rules that prevent this.

Each peer gets both shares, encrypted, and then a digest of each. It takes only shares that
match. So a revealed share that does not match is its holder's fault, and matching shares that
rebuild the wrong secret are their dealer's. A share has 256 bits, so a digest hides it.
"""

import hashlib
import os
from typing import NamedTuple

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from secure_fed.protocols.backend import Backend, BySite, Sites, SumSpec
from secure_fed.protocols.coordinator_sum import CoordinatorSum
from secure_fed.protocols.derive import derive_key, digest
from secure_fed.protocols.errors import BadDealingError, Code, ViolationError
from secure_fed.protocols.faults import Evidence, Fault
from secure_fed.protocols.fixed_point import Vector, Words
from secure_fed.protocols.masked import shamir
from secure_fed.protocols.masked.keystream import Mask, apply_masks, masked
from secure_fed.protocols.messages import Phase
from secure_fed.protocols.plain import PlainCoordinator
from secure_fed.protocols.sealing import KEY, OVERHEAD, Channel, agree, check_keys, require_length
from secure_fed.protocols.transitions import Form
from secure_fed.protocols.wire import Buffer

_SECRET = 32  # bytes in a seed or a private key
_SHARE = 64  # bytes in one share of either
_DIGEST = 32
_SEALED = 2 * _SHARE + OVERHEAD
_ENCRYPTED = _SEALED + 2 * _DIGEST
ABSENT = b"\xff" * _SHARE  # revealed in place of a share that did not open; no share looks so


class _Public(NamedTuple):
    """The public keys and the seed's digest that a site advertises for one sum."""

    channel_key: bytes
    mask_key: bytes
    seed_digest: bytes  # lets the coordinator tell a rebuilt seed from one spoilt by a bad share

    @classmethod
    def parse(cls, public: bytes) -> "_Public":
        require_length(public, 2 * KEY + _DIGEST, Code.BAD_KEYS, "a site's keys")
        return cls(public[:KEY], public[KEY : 2 * KEY], public[2 * KEY :])


def _commitment(share: bytes) -> bytes:
    return hashlib.sha256(b"secure-fed/1/share\0" + share).digest()


def _commitments(pair: bytes) -> bytes:
    return _commitment(pair[:_SHARE]) + _commitment(pair[_SHARE:])


def self_mask(spec: SumSpec, seed: bytes, *, subtract: bool = False) -> Mask:
    """Derive the mask that a site adds from its own seed, for this sum and broadcast."""
    return Mask(derive_key(seed, "self mask", spec.id, spec.broadcast), subtract)


def pair_mask(spec: SumSpec, key: X25519PrivateKey, own: str, peer: str, public: bytes) -> Mask:
    """Derive the mask that `own` shares with `peer`. One adds it, and the other subtracts it."""
    # Keyed by the broadcast too: between sites that saw different models, masks do not cancel.
    secret = agree(key, _Public.parse(public).mask_key)
    context = (spec.id, spec.broadcast, sorted((own, peer)))
    return Mask(derive_key(secret, "pair mask", *context), subtract=peer < own)


class MaskedSecrets(NamedTuple):
    """The private keys, seed and shares of a `MaskedSite`, in a form that can be saved."""

    channel_key: bytes
    mask_key: bytes
    seed: bytes
    keys: dict[str, bytes]
    held: dict[str, bytes]


class MaskedSite:
    """A site's `Protector`: fresh keys and a seed, which mask one upload and are then of no use."""

    def __init__(self, spec: SumSpec, name: str, saved: MaskedSecrets | None = None) -> None:
        saved = saved or MaskedSecrets(
            os.urandom(_SECRET), os.urandom(_SECRET), os.urandom(_SECRET), {}, {}
        )
        self._spec, self._name = spec, name
        self._channel_key = X25519PrivateKey.from_private_bytes(saved.channel_key)
        self._mask_key = X25519PrivateKey.from_private_bytes(saved.mask_key)
        self._seed, self._keys = saved.seed, saved.keys
        self._channels: dict[str, Channel] = {}
        self._held = saved.held  # site -> our share of its seed, then of its key

    def secrets(self) -> MaskedSecrets:
        """Return the site's secrets, so that another process can continue the sum."""
        private = self._channel_key.private_bytes_raw(), self._mask_key.private_bytes_raw()
        return MaskedSecrets(*private, self._seed, self._keys, self._held)

    def _channel(self, peer: str, public: bytes) -> Channel:
        return Channel(agree(self._channel_key, public[:KEY]), self._spec.id, self._name, peer)

    def public_keys(self) -> bytes:
        return b"".join(
            _Public(
                self._channel_key.public_key().public_bytes_raw(),
                self._mask_key.public_key().public_bytes_raw(),
                digest("seed", self._seed),
            )
        )

    def share(self, keys: BySite) -> tuple[dict[str, bytes], bytes]:
        publics = {site: _Public.parse(public) for site, public in keys.items()}
        if len({key for public in publics.values() for key in public[:2]}) != 2 * len(keys):
            raise ViolationError(Code.BAD_KEYS, "two sites advertise the same key")
        sites = self._spec.context.sites
        self._channels = {
            peer: self._channel(peer, public) for peer, public in keys.items() if peer != self._name
        }
        secrets = self._seed + self._mask_key.private_bytes_raw()
        rows = shamir.split(secrets, self._spec.threshold, len(sites))
        shares = {site: row.tobytes() for site, row in zip(sites, rows, strict=True)}
        self._keys, self._held = dict(keys), {self._name: shares[self._name]}
        encrypted = {
            peer: channel.seal(shares[peer]) + _commitments(shares[peer])
            for peer, channel in self._channels.items()
        }
        return encrypted, b""

    def _pair(self, peer: str, share: bytes) -> bytes | None:
        require_length(share, _ENCRYPTED, Code.BAD_SHARES, f"the share from {peer}")
        if peer not in self._channels:  # they are not saved
            self._channels[peer] = self._channel(peer, self._keys[peer])
        pair = self._channels[peer].unseal(share[:_SEALED])
        return pair if pair and _commitments(pair) == share[_SEALED:] else None

    def unopened(self, encrypted: BySite, relayed: Buffer) -> list[str]:
        require_length(relayed, 0, Code.BAD_SHARES, "what comes with the shares")
        return [peer for peer, share in encrypted.items() if self._pair(peer, share) is None]

    def protect(self, spec: SumSpec, encrypted: BySite, relayed: Buffer, vector: Vector) -> Buffer:
        # A pair mask needs only the peer's signed key, so a bad share removes none.
        held = {peer: self._pair(peer, share) or 2 * ABSENT for peer, share in encrypted.items()}
        masks = [self_mask(spec, self._seed)] + [
            pair_mask(spec, self._mask_key, self._name, peer, self._keys[peer])
            for peer in encrypted
        ]
        self._held |= held
        return masked(vector, spec.layout, masks)

    def reveal(self, survivors: Sites, dropped: Sites, total: Buffer) -> Buffer:
        # Each pair of shares is taken out as it is read, so its other half can never follow.
        seeds = [self._held.pop(site)[:_SHARE] for site in survivors]
        keys = [self._held.pop(site)[_SHARE:] for site in dropped]
        return b"".join(seeds + keys)


class MaskedCoordinator(PlainCoordinator):
    """Adds uploads as a plain sum does, then takes off the masks that did not cancel."""

    def __init__(self, spec: SumSpec) -> None:
        super().__init__(spec)
        self._advertised: set[bytes] = set()
        self._encrypted: dict[str, BySite] = {}  # dealer -> holder -> share
        self._numbers = {site: number for number, site in enumerate(spec.context.sites)}

    def payload_limit(self, phase: Phase) -> int:
        shares = _SHARE * len(self._spec.context.sites)
        return shares if phase is Phase.UNMASKING else super().payload_limit(phase)

    def take_keys(self, public: bytes) -> None:
        keys = _Public.parse(public)[:2]
        check_keys(keys, self._advertised)
        self._advertised.update(keys)

    def take_shares(self, site: str, encrypted: BySite, payload: memoryview) -> None:
        for share in encrypted.values():
            require_length(share, _ENCRYPTED, Code.BAD_SHARES, "a share")
        self._encrypted[site] = encrypted

    def check_reveal(
        self, site: str, reveal: memoryview, survivors: Sites, dropped: Sites, accused: Sites
    ) -> None:
        owners = [*survivors, *dropped]
        require_length(reveal, len(owners) * _SHARE, Code.BAD_SHARES, "its shares")
        for place, owner in enumerate(owners):
            share = _share_at(place, reveal)
            if owner == site:
                valid = share != ABSENT
            elif share == ABSENT and owner in accused:
                valid = True
            else:
                start = _SEALED if place < len(survivors) else _SEALED + _DIGEST
                valid = _commitment(share) == self._encrypted[owner][site][start : start + _DIGEST]
            if not valid:
                raise ViolationError(Code.BAD_SHARES, "it reveals a share that it was not dealt")

    def open(self, keys: BySite, survivors: Sites, dropped: Sites, reveals: BySite) -> Words:
        spec, secrets, faults, lacking = self._spec, {}, [], []
        for place, site in enumerate([*survivors, *dropped]):
            is_seed, public = place < len(survivors), _Public.parse(keys[site])
            secret = self.rebuild(place, reveals)
            if secret is None:
                lacking.append(site)
                continue
            if not _is_advertised(secret, public, is_seed=is_seed):
                # Nothing commits a site to its own share, and the others' may do without it.
                others = {holder: given for holder, given in reveals.items() if holder != site}
                secret = self.rebuild(place, others) or secret
            if not _is_advertised(secret, public, is_seed=is_seed):
                what = f"{site} dealt shares that do not give the secret that it advertised"
                faults.append(Fault(site, what, Evidence.PROVEN))
            secrets[site] = secret
        if faults or lacking:
            raise BadDealingError(faults, lacking)
        masks = [self_mask(spec, secrets[site], subtract=True) for site in survivors]
        for site in dropped:
            key = X25519PrivateKey.from_private_bytes(secrets[site])
            # The masks that the dropout would have added cancel those of the survivors.
            masks += [pair_mask(spec, key, site, peer, keys[peer]) for peer in survivors]
        apply_masks(self._total, masks, narrow=spec.layout.narrow)
        return self._total

    def rebuild(self, place: int, reveals: BySite) -> bytes | None:
        """Rebuild the secret shared at index `place` of each reveal, or None if shares are few."""
        shares = ((site, _share_at(place, reveals[site])) for site in sorted(reveals))
        held = [(site, share) for site, share in shares if share != ABSENT][: self._spec.threshold]
        if len(held) < self._spec.threshold:
            return None
        rows = np.frombuffer(b"".join(share for _, share in held), shamir.SHARE)
        holders = [self._numbers[site] for site, _ in held]
        return shamir.combine(holders, rows.reshape(len(held), -1))


def _share_at(place: int, reveal: Buffer) -> bytes:
    return bytes(reveal[place * _SHARE : (place + 1) * _SHARE])


def _is_advertised(secret: bytes, public: _Public, *, is_seed: bool) -> bool:
    if is_seed:
        return digest("seed", secret) == public.seed_digest
    key = X25519PrivateKey.from_private_bytes(secret)
    return key.public_key().public_bytes_raw() == public.mask_key


MASKED = Backend("masked", MaskedSite, MaskedCoordinator, CoordinatorSum, tuple(Form))
