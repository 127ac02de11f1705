"""The coordinator's end of a transport: it signs, verifies, and drives a sum through its phases."""

from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import AbstractContextManager, nullcontext

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from secure_fed.protocols.backend import Backend, SumSpec
from secure_fed.protocols.broadcast import Broadcast
from secure_fed.protocols.errors import Code, ViolationError
from secure_fed.protocols.faults import Evidence
from secure_fed.protocols.history import History
from secure_fed.protocols.messages import (
    COORDINATOR,
    Body,
    Delivery,
    KeyList,
    Past,
    Phase,
    Position,
    Refusal,
)
from secure_fed.protocols.phases import PhasedSum, Total
from secure_fed.protocols.series import next_sum
from secure_fed.protocols.standing import Standing
from secure_fed.protocols.transport import Transport
from secure_fed.protocols.wire import Incoming, Outgoing, Packet, RunContext, Signer


class Recorder:
    """Is told of each packet: before it is sent, and before an answer is used. It keeps none."""

    def sent(self, position: Position, site: str, body: Body, packet: Packet) -> None:
        """Of a request."""

    def received(self, position: Position, site: str, body: Body | None, packet: Packet) -> None:
        """`body` is None if the packet failed verification."""

    def together(self) -> AbstractContextManager[None]:
        """Around a phase's requests, and around its answers. All must be kept by the end."""
        return nullcontext()


class Link:
    """Talks to the sites of one run, and remembers what they hold so as not to send it again."""

    def __init__(
        self,
        context: RunContext,
        key: Ed25519PrivateKey,
        transport: Transport,
        recorder: Recorder | None = None,
    ) -> None:
        self._context = context
        self._signer = Signer(context, COORDINATOR, key)
        self._transport, self._recorder = transport, recorder or Recorder()
        # What the last sum's broadcast gave the sites: its parts, and this many links of history.
        self._held, self._known = frozenset[bytes](), 0
        self._previous: PhasedSum | None = None
        self._processes: Mapping[str, str | None] = {}  # as the last sum began

    def gather(self, sites: int) -> None:
        self._transport.gather(sites)

    def exchange(
        self,
        position: Position,
        requests: Mapping[str, Outgoing],
        phase: Phase | None = None,
        payload_limit: int = 0,
    ) -> Iterator[tuple[str, Incoming | Code]]:
        """Each answering site's verified answer, or the code of its refusal or its fault."""
        packets = self._signed(position, requests)
        for site, answer in self._answers(position, packets, phase, payload_limit):
            if isinstance(answer, ViolationError):
                yield site, answer.code
            else:
                body = answer.message.body
                yield site, body.code if isinstance(body, Refusal) else answer

    def _signed(self, position: Position, requests: Mapping[str, Outgoing]) -> dict[str, Packet]:
        packets = {site: self._signer.sign(position, site, out) for site, out in requests.items()}
        with self._recorder.together():
            for site, packet in packets.items():
                self._recorder.sent(position, site, requests[site].body, packet)
        return packets

    def _answers(
        self,
        position: Position,
        packets: Mapping[str, Packet],
        phase: Phase | None,
        payload_limit: int,
    ) -> Iterator[tuple[str, Incoming | ViolationError]]:
        for site, packet in self._transport.exchange(packets, phase, payload_limit):
            try:
                incoming = self._context.open(packet, sender=site, recipient=COORDINATOR)
            except ViolationError as violation:
                self._recorder.received(position, site, None, packet)
                yield site, violation
                continue
            message = incoming.message
            self._recorder.received(message.position, site, message.body, packet)
            if message.position == position:  # else it is late, and is discarded
                yield site, incoming

    def next_sum(
        self, spec: SumSpec, backend: Backend, standing: Standing, ahead: Position | None
    ) -> PhasedSum:
        """In the shortest form that the last sum allows. A restart has cost a site its secrets."""
        before, self._processes = self._processes, self._transport.processes()
        kept = all(now and now == before.get(site) for site, now in self._processes.items())
        previous = self._previous if kept else None
        self._previous = next_sum(previous, spec, backend, standing, ahead, self._processes)
        return self._previous

    def conduct(
        self, machine: PhasedSum, broadcast: Broadcast, history: History | None = None
    ) -> Total:
        """Run one sum to its end, or raise `SumFailedError`."""
        history = history or History(self._context)
        keys = {
            site: first.body if isinstance(first.body, Delivery | KeyList) else None
            for site, first in machine.first().items()
        }

        def start(sites: Iterable[str], held: Set[bytes], past: Past) -> dict[str, Code]:
            requests = {site: broadcast.start(held, past, keys[site]) for site in sites}
            return self._collect(machine, requests, Phase.ADVERTISE_KEYS)

        refused = start(keys, self._held, history.since(self._known))
        # A site that restarted has lost the parts that it held, and one that was away lacks links.
        if forgetful := [site for site, code in refused.items() if code is Code.MISSING_BROADCAST]:
            start(forgetful, set(), history.since(0))
        self._held, self._known = frozenset(broadcast.digests.values()), len(history.links)
        while requests := machine.advance():
            self._collect(machine, requests, machine.phase)
        return machine.open()

    def _collect(
        self, machine: PhasedSum, requests: Mapping[str, Outgoing], phase: Phase
    ) -> dict[str, Code]:
        refused, position = {}, machine.spec.position
        packets = self._signed(position, requests)
        answers = self._answers(position, packets, phase, machine.payload_limit)
        with self._recorder.together():
            for site, answer in answers:
                if isinstance(answer, ViolationError):  # no signature shows that it was meant
                    machine.inquiry.bad_answer(site, machine.phase, answer, Evidence.WEAK)
                    refused[site] = answer.code
                elif isinstance(body := answer.message.body, Refusal) and not body.dealers:
                    refused[site] = body.code
                else:
                    try:
                        machine.receive(answer)
                    except ViolationError as violation:
                        refused[site] = violation.code
        for site, code in refused.items():
            machine.note_refusal(site, code)
        return refused
