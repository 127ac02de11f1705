"""The coordinator's end of a transport: it signs, verifies, and drives a sum through its legs."""

from collections.abc import Callable, Iterator, Mapping
from typing import Protocol

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from protocols.broadcast import Broadcast
from protocols.coordinator_sum import CoordinatorSum, Total
from protocols.errors import Code, ViolationError
from protocols.messages import COORDINATOR, Body, Certificate, Leg, Position, Refusal
from protocols.transport import Transport
from protocols.wire import Incoming, Outgoing, Packet, RunContext, Signer


class Recorder(Protocol):
    def sent(self, position: Position, site: str, body: Body, packet: Packet) -> None: ...

    def received(self, position: Position, site: str, body: Body | None, packet: Packet) -> None:
        """`body` is None if the packet failed verification."""


class Link:
    def __init__(
        self,
        context: RunContext,
        key: Ed25519PrivateKey,
        transport: Transport,
        recorder: Recorder | None = None,
    ) -> None:
        self._context = context
        self._signer = Signer(context, COORDINATOR, key)
        self._transport, self._recorder = transport, recorder
        self._held: dict[str, frozenset[bytes]] = dict.fromkeys(context.sites, frozenset())

    def exchange(
        self, position: Position, requests: Mapping[str, Outgoing]
    ) -> Iterator[tuple[str, Incoming | Code]]:
        """Each answering site's verified answer, or the code of its refusal or its fault."""
        packets = {site: self._signer.sign(position, site, out) for site, out in requests.items()}
        if self._recorder:
            for site, packet in packets.items():
                self._recorder.sent(position, site, requests[site].body, packet)
        for site, packet in self._transport.exchange(packets):
            yield site, self._verify(position, site, packet)

    def _verify(self, position: Position, site: str, packet: Packet) -> Incoming | Code:
        body: Body | None = None
        try:
            incoming = self._context.open(packet, sender=site, recipient=COORDINATOR)
            body = incoming.message.body
            result = body.code if isinstance(body, Refusal) else incoming
        except ViolationError as violation:
            result = violation.code
        if self._recorder:
            self._recorder.received(position, site, body, packet)
        return result

    def conduct(
        self,
        machine: CoordinatorSum,
        broadcast: Broadcast,
        last_opened: Mapping[str, Certificate],
        on_leg: Callable[[Leg], None] = lambda leg: None,
    ) -> Total:
        """Run one sum to its end, or raise `SumFailedError`."""
        held = self._held
        starts = {site: broadcast.start(held[site], last_opened.get(site)) for site in held}
        on_leg(machine.leg)
        refused = self._collect(machine, starts)
        # A site that restarted has lost the parts that it held.
        forgetful = [site for site, code in refused.items() if code is Code.MISSING_BROADCAST]
        if forgetful:
            again = {site: broadcast.start(set(), last_opened.get(site)) for site in forgetful}
            self._collect(machine, again)
        self._held = dict.fromkeys(held, frozenset(broadcast.digests.values()))
        while machine.leg is not Leg.OPEN:
            requests = machine.advance()
            on_leg(machine.leg)
            self._collect(machine, requests)
        return machine.open()

    def _collect(
        self, machine: CoordinatorSum, requests: Mapping[str, Outgoing]
    ) -> dict[str, Code]:
        refused = {}
        for site, answer in self.exchange(machine.spec.position, requests):
            if isinstance(answer, Code):
                refused[site] = answer
                continue
            try:
                machine.receive(answer)
            except ViolationError as violation:
                refused[site] = violation.code
        for site, code in refused.items():
            machine.note_refusal(site, code)
        return refused
