"""Whole sums among parties that all live in this process, with throwaway identities."""

import os
from collections.abc import Mapping
from dataclasses import replace

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from secure_fed.protocols.backend import SumSpec
from secure_fed.protocols.backends import backend_for
from secure_fed.protocols.broadcast import Broadcast
from secure_fed.protocols.checked_totals import check_total
from secure_fed.protocols.exclusions import Exclusions
from secure_fed.protocols.fixed_point import Contribution
from secure_fed.protocols.messages import COORDINATOR, Phase, Position
from secure_fed.protocols.phases import Total
from secure_fed.protocols.site_driver import Assignment, SiteDriver
from secure_fed.protocols.transitions import BroadcastAt, phases_of
from secure_fed.protocols.wire import Packet, RunContext, Signer
from secure_fed.transport.base import Handler, MemoryTransport, Transport
from secure_fed.transport.link import Link


class LocalSum:
    """A sum run in memory. `leaves` maps a site to the first phase that it does not answer."""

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
        self._drivers: dict[str, SiteDriver] = {}
        self.handlers = {
            name: self._site(name, contribution, leaves.get(name))
            for name, contribution in contributions.items()
        }

    def run(self, transport: Transport | None = None, *, last: bool = True) -> Total:
        """Run one sum, and have each survivor check it. Unless `last`, key the next.

        A `transport` must lead to `handlers`.
        """
        spec, following = self._spec, Position(self._spec.position.round + 1, 0)
        self._link = self._link or Link(
            self._context, self._keys[COORDINATOR], transport or MemoryTransport(self.handlers)
        )
        ahead = None if last else following
        running = self._link.start(spec, self._backend, self._broadcast, Exclusions(), ahead)
        total = self._link.conduct(running)
        self._spec = replace(spec, position=following)
        self.check(spec, total)
        return total

    def check(self, spec: SumSpec, total: Total) -> None:
        """Have each survivor check the total, as the sites of a study do."""
        shown = total.opened.shown()
        for site in total.survivors:
            check_total(self._drivers[site].common.secret, spec, total.survivors, shown)

    def _site(self, name: str, contribution: Contribution, leaves: Phase | None) -> Handler:
        context, threshold = self._context, self._spec.threshold
        driver = SiteDriver(context, threshold, name, BroadcastAt.START, spent=Position(0, 0))
        self._drivers[name], signer = driver, Signer(context, name, self._keys[name])

        def assign(*_: object) -> Assignment:
            return Assignment(self._spec, self._backend, lambda: contribution)

        def handle(packet: Packet) -> Packet | None:
            request = context.open(packet, sender=COORDINATOR, recipient=name)
            if leaves in phases_of(request.message.body):
                return None
            answer = driver.answer(request, assign)
            return signer.sign(request.message.position, COORDINATOR, answer)

        return handle
