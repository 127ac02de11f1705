"""The `masked` back end: the double masking of Bonawitz et al. (CCS 2017).

Site i uploads   x_i + PRG(seed_i) + Σ_{j > i} PRG(s_ij) - Σ_{j < i} PRG(s_ij)   mod 2³²,
where s_ij is agreed from the two sites' mask keys. The pairwise masks cancel in the
total. Each site Shamir-shares its seed and its private mask key, and the coordinator
gets back exactly one of the two:

    a survivor's seed, to remove its self mask;
    a dropout's key, to remove the pairwise masks that it left uncancelled.

With both it could unmask one upload. `site_sum.py` holds the rules that prevent this.
"""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from protocols import shamir
from protocols.backend import Backend, SumSpec
from protocols.derive import derive_key, digest
from protocols.errors import Code, SumFailedError, ViolationError
from protocols.fixed_point import WORD, Contribution, Words
from protocols.keystream import Mask, apply_masks
from protocols.messages import Leg
from protocols.plain import PlainCoordinator
from protocols.sealing import Channel, agree
from protocols.wire import Buffer

_SECRET = 32  # bytes in a seed or a private key
_SHARE = 64  # bytes in one share of either


class _Public(NamedTuple):
    channel_key: bytes
    mask_key: bytes
    seed_digest: bytes  # lets the coordinator tell a rebuilt seed from one spoilt by a bad share

    @classmethod
    def parse(cls, public: bytes) -> "_Public":
        if len(public) != 96:
            raise ViolationError(Code.BAD_KEYS, "a site's public keys have the wrong length")
        return cls(public[:32], public[32:64], public[64:])


def self_mask(spec: SumSpec, seed: bytes, *, subtract: bool = False) -> Mask:
    return Mask(derive_key(seed, "self mask", spec.id, spec.broadcast), subtract)


def pair_mask(spec: SumSpec, key: X25519PrivateKey, own: str, peer: str, public: bytes) -> Mask:
    # Keyed by the broadcast too: between sites that saw different models, masks do not cancel.
    secret = agree(key, _Public.parse(public).mask_key)
    context = (spec.id, spec.broadcast, sorted((own, peer)))
    return Mask(derive_key(secret, "pair mask", *context), subtract=peer < own)


class MaskedSite:
    def __init__(self, spec: SumSpec, name: str) -> None:
        self._spec, self._name = spec, name
        self._channel_key = X25519PrivateKey.generate()
        self._mask_key = X25519PrivateKey.generate()
        self._seed = os.urandom(_SECRET)
        self._keys: Mapping[str, bytes] = {}
        self._channels: dict[str, Channel] = {}
        self._held: dict[str, bytes] = {}  # site -> our share of its seed, then of its key

    def public_keys(self) -> bytes:
        return b"".join(
            _Public(
                self._channel_key.public_key().public_bytes_raw(),
                self._mask_key.public_key().public_bytes_raw(),
                digest("seed", self._seed),
            )
        )

    def share(self, keys: Mapping[str, bytes]) -> tuple[dict[str, bytes], bytes]:
        publics = {site: _Public.parse(public) for site, public in keys.items()}
        if len({key for public in publics.values() for key in public[:2]}) != 2 * len(keys):
            raise ViolationError(Code.BAD_KEYS, "two sites advertise the same key")
        sum_id, sites = self._spec.id, self._spec.context.sites
        self._channels = {
            peer: Channel(agree(self._channel_key, public.channel_key), sum_id, self._name, peer)
            for peer, public in publics.items()
            if peer != self._name
        }
        secrets = self._seed + self._mask_key.private_bytes_raw()
        rows = shamir.split(secrets, self._spec.threshold, len(sites))
        shares = {site: row.tobytes() for site, row in zip(sites, rows, strict=True)}
        self._keys, self._held = keys, {self._name: shares[self._name]}
        return {peer: channel.seal(shares[peer]) for peer, channel in self._channels.items()}, b""

    def protect(
        self, boxes: Mapping[str, bytes], relayed: Buffer, contribution: Contribution
    ) -> Buffer:
        held = {peer: self._channels[peer].unseal(box) for peer, box in boxes.items()}
        if any(len(share) != 2 * _SHARE for share in held.values()):
            raise ViolationError(Code.BAD_SHARES, "a share has the wrong length")
        masks = [self_mask(self._spec, self._seed)] + [
            pair_mask(self._spec, self._mask_key, self._name, peer, self._keys[peer])
            for peer in boxes
        ]
        self._held |= held
        upload = np.empty(self._spec.layout.size, WORD)
        apply_masks(upload, masks, fill=contribution.quantise_into)
        return upload.view(np.uint8).data

    def reveal(self, survivors: Sequence[str], dropped: Sequence[str], total: Buffer) -> Buffer:
        # Each pair of shares is taken out as it is read, so its other half can never follow.
        seeds = [self._held.pop(site)[:_SHARE] for site in survivors]
        keys = [self._held.pop(site)[_SHARE:] for site in dropped]
        return b"".join(seeds + keys)


class MaskedCoordinator(PlainCoordinator):
    """Adds uploads as a plain sum does, then takes off the masks that did not cancel."""

    def payload_limit(self, leg: Leg) -> int:
        shares = _SHARE * len(self._spec.context.sites)
        return shares if leg is Leg.OPEN else super().payload_limit(leg)

    def check_keys(self, public: bytes) -> None:
        # An unusable key, if relayed, would make every peer refuse.
        probe = X25519PrivateKey.generate()
        for key in _Public.parse(public)[:2]:
            agree(probe, key)

    def check_reveal(self, reveal: memoryview, members: int) -> None:
        if len(reveal) != members * _SHARE:
            raise ViolationError(Code.BAD_SHARES, "the revealed shares have the wrong length")

    def open(
        self,
        keys: Mapping[str, bytes],
        survivors: Sequence[str],
        dropped: Sequence[str],
        reveals: Mapping[str, bytes],
    ) -> Words:
        spec = self._spec
        secrets = self.rebuild([*survivors, *dropped], reveals)
        masks = []
        for site in survivors:
            if digest("seed", secrets[site]) != _Public.parse(keys[site]).seed_digest:
                raise SumFailedError(f"the shares of {site}'s seed are inconsistent")
            masks.append(self_mask(spec, secrets[site], subtract=True))
        for site in dropped:
            key = X25519PrivateKey.from_private_bytes(secrets[site])
            if key.public_key().public_bytes_raw() != _Public.parse(keys[site]).mask_key:
                raise SumFailedError(f"the shares of {site}'s key are inconsistent")
            # The masks that the dropout would have added cancel those of the survivors.
            masks += [pair_mask(spec, key, site, peer, keys[peer]) for peer in survivors]
        apply_masks(self._total, masks)
        return self._total

    def rebuild(self, owners: Sequence[str], reveals: Mapping[str, bytes]) -> dict[str, bytes]:
        holders = sorted(reveals)[: self._spec.threshold]
        rows = np.stack([np.frombuffer(reveals[site], shamir.SHARE) for site in holders])
        joined = shamir.combine([self._spec.context.sites.index(site) for site in holders], rows)
        return {site: joined[i * _SECRET : (i + 1) * _SECRET] for i, site in enumerate(owners)}


MASKED = Backend("masked", MaskedSite, MaskedCoordinator)
