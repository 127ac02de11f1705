"""Honest sites, and a coordinator that says whatever a test tells it to."""

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from secure_fed.protocols.backend import SumSpec
from secure_fed.protocols.fixed_point import Contribution, Layout, Segment
from secure_fed.protocols.masked.double_masking import MASKED
from secure_fed.protocols.messages import (
    COORDINATOR,
    Delivery,
    EncryptedShare,
    KeyList,
    Position,
    SurvivorList,
)
from secure_fed.protocols.site_sum import SiteSum
from secure_fed.protocols.wire import Outgoing, RunContext, Signer, decode

HERE = Position(2, 0)


class Parties:
    def __init__(self, names="abcde", threshold=3):
        self.names, self.threshold = names, threshold
        self.keys = {name: Ed25519PrivateKey.generate() for name in (COORDINATOR, *names)}
        public = {name: key.public_key() for name, key in self.keys.items()}
        self.context = RunContext(bytes(32), "run", public)
        self.layout = Layout([Segment("x", (4,), 1.0)], len(names))
        self.sites, self.said, self.packets = {}, {}, {}

    def spec(self, position=HERE, broadcast=bytes(32), **more):
        return SumSpec(self.context, position, self.layout, self.threshold, broadcast, **more)

    def sign(self, sender, outgoing, position=HERE, recipient=COORDINATOR):
        return Signer(self.context, sender, self.keys[sender]).sign(position, recipient, outgoing)

    def _record(self, name, outgoing):
        self.packets[name] = self.sign(name, outgoing, self.sites[name].spec.position)
        self.said[name] = outgoing.body
        return decode(self.packets[name].envelope)[0]

    def start(self, name, **spec):
        contribution = Contribution(self.layout, {"x": np.full(4, 0.5)})
        self.sites[name] = SiteSum(self.spec(**spec), MASKED, name, lambda: contribution)
        return self._record(name, self.sites[name].advertise())

    def ask(self, name, body, position=HERE):
        packet = self.sign(COORDINATOR, Outgoing(body), position, name)
        message = self.context.open(packet, sender=COORDINATOR, recipient=name).message
        return self._record(name, self.sites[name].receive(message))

    def all_keys(self, **spec):
        return {name: self.start(name, **spec) for name in self.names}

    def all_shares(self, keys):
        """recipient -> what is to be delivered to it"""
        shares = {name: [] for name in keys}
        for name in keys:
            self.ask(name, KeyList(tuple(keys.values())))
            for share in self.said[name].shares:
                shares[share.peer].append(EncryptedShare(name, share.sealed))
        return {name: tuple(found) for name, found in shares.items()}

    def all_receipts(self, keys=None):
        shares = self.all_shares(keys or self.all_keys())
        return {name: self.ask(name, Delivery(shares[name])) for name in shares}

    def endorsements(self, receipts, members):
        return tuple(self.ask(name, listed(receipts, members)) for name in members)


def listed(receipts, members):
    return SurvivorList(tuple(receipts[name] for name in members))
