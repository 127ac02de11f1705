"""Whole sums among parties that all live in this process, with throwaway identities."""

import os
from collections.abc import Mapping
from dataclasses import replace

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from secure_fed.protocols.backend import SumSpec
from secure_fed.protocols.backends import backend_for
from secure_fed.protocols.broadcast import Broadcast
from secure_fed.protocols.fixed_point import Contribution
from secure_fed.protocols.link import Link
from secure_fed.protocols.messages import COORDINATOR, Phase, Position, Start
from secure_fed.protocols.phases import Total
from secure_fed.protocols.series import SiteSeries, phases_of
from secure_fed.protocols.standing import Standing
from secure_fed.protocols.transport import Handler, MemoryTransport, Transport
from secure_fed.protocols.wire import Packet, RunContext, Signer


class LocalSum:
    """`leaves` maps a site to the first phase that it does not answer."""

    def __init__(
        self,
        contributions: Mapping[str, Contribution],
        backend: str,
        threshold: int,
        leaves: Mapping[str, Phase],
    ) -> None:
        self._keys = {name: Ed25519PrivateKey.generate() for name in (COORDINATOR, *contributions)}
        public = {name: key.public_key() for name, key in self._keys.items()}
        layout = next(iter(contributions.values())).layout
        self._backend, self._broadcast = backend_for(backend), Broadcast({})
        self._context = RunContext(os.urandom(32), "local", public)
        self._spec = SumSpec(
            self._context, Position(1, 0), layout, threshold, self._broadcast.digest
        )
        self._link: Link | None = None
        self.handlers = {
            name: self._site(name, contribution, leaves.get(name))
            for name, contribution in contributions.items()
        }

    def run(self, transport: Transport | None = None, *, last: bool = True) -> Total:
        """`transport`, if given, leads to `handlers`. Another may follow, unless it is `last`."""
        spec, following = self._spec, Position(self._spec.position.round + 1, 0)
        self._link = self._link or Link(
            self._context, self._keys[COORDINATOR], transport or MemoryTransport(self.handlers)
        )
        machine = self._link.next_sum(spec, self._backend, Standing(), None if last else following)
        total = self._link.conduct(machine, self._broadcast)
        self._spec = replace(spec, position=following)
        return total

    def _site(self, name: str, contribution: Contribution, leaves: Phase | None) -> Handler:
        series = SiteSeries(self._context, self._spec.threshold, name)
        signer = Signer(self._context, name, self._keys[name])

        def handle(packet: Packet) -> Packet | None:
            incoming = self._context.open(packet, sender=COORDINATOR, recipient=name)
            message, body = incoming.message, incoming.message.body
            if leaves in phases_of(body):
                return None
            if isinstance(body, Start):
                series.select(message.position, self._backend, body.keys)
                answer = series.begin(self._spec, self._backend, body.keys, lambda: contribution)
            else:
                answer = series.receive(message, incoming.payload)
            return signer.sign(message.position, COORDINATOR, answer)

        return handle
