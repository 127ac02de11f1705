"""One whole sum among parties that all live in this process, with throwaway identities."""

import os
from collections.abc import Mapping

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from secure_fed.protocols.backend import SumSpec
from secure_fed.protocols.backends import backend_for
from secure_fed.protocols.broadcast import Broadcast
from secure_fed.protocols.coordinator_sum import CoordinatorSum
from secure_fed.protocols.fixed_point import Contribution
from secure_fed.protocols.link import Link
from secure_fed.protocols.messages import COORDINATOR, PHASE_OF, Phase, Position, Start
from secure_fed.protocols.phases import Total
from secure_fed.protocols.site_sum import SiteSum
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
        self._backend, self._broadcast = backend, Broadcast({})
        self._context = RunContext(os.urandom(32), "local", public)
        self._spec = SumSpec(
            self._context, Position(1, 0), layout, threshold, self._broadcast.digest
        )
        self.handlers = {
            name: self._site(name, contribution, leaves.get(name))
            for name, contribution in contributions.items()
        }

    def run(self, transport: Transport | None = None) -> Total:
        """`transport`, if given, leads to `handlers`."""
        link = Link(
            self._context, self._keys[COORDINATOR], transport or MemoryTransport(self.handlers)
        )
        return link.conduct(CoordinatorSum(self._spec, backend_for(self._backend)), self._broadcast)

    def _site(self, name: str, contribution: Contribution, leaves: Phase | None) -> Handler:
        machine = SiteSum(self._spec, backend_for(self._backend), name, contribution)
        signer = Signer(self._context, name, self._keys[name])

        def handle(packet: Packet) -> Packet | None:
            incoming = self._context.open(packet, sender=COORDINATOR, recipient=name)
            message = incoming.message
            if PHASE_OF[type(message.body)] is leaves:
                return None
            starting = isinstance(message.body, Start)
            answer = machine.advertise() if starting else machine.receive(message, incoming.payload)
            return signer.sign(message.position, COORDINATOR, answer)

        return handle
