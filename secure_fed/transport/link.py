"""The coordinator's end of a transport: it signs, records, carries and verifies packets."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from secure_fed.protocols.backend import Backend, SumSpec
from secure_fed.protocols.broadcast import Broadcast
from secure_fed.protocols.common_secret import SecretExchange
from secure_fed.protocols.coordinator_driver import CoordinatorDriver, RunningSum
from secure_fed.protocols.errors import Code, ViolationError
from secure_fed.protocols.exclusions import Exclusions
from secure_fed.protocols.faults import Evidence
from secure_fed.protocols.history import History
from secure_fed.protocols.messages import COORDINATOR, Body, Phase, Position, Refusal
from secure_fed.protocols.phases import Total
from secure_fed.protocols.transitions import BroadcastAt
from secure_fed.protocols.wire import Incoming, Outgoing, Packet, RunContext, Signer
from secure_fed.transport.base import Transport


class Recorder:
    """Is told of each request before it is sent, and of each answer before it is used."""

    def sent(self, position: Position, site: str, body: Body, packet: Packet) -> None:
        """Record a request. This base class records nothing."""

    def received(self, position: Position, site: str, body: Body | None, packet: Packet) -> None:
        """Record an answer. `body` is None if the packet failed verification."""

    def together(self) -> AbstractContextManager[None]:
        """Group a phase's requests, or its answers, so that they are stored in one write."""
        return nullcontext()


class Link:
    """Connects a `CoordinatorDriver` to the sites of one run, over a transport."""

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
        self.driver = CoordinatorDriver(BroadcastAt.START)
        self._processes: Mapping[str, str | None] = {}  # as the last sum began

    def gather(self, sites: int, among: Collection[str] | None = None) -> None:
        """Wait until this many sites can be reached, or raise `SitesGoneError`."""
        self._transport.gather(sites, among)

    def restarted(self) -> list[str]:
        """List the sites that may have a new process since the last sum began."""
        return _restarted(self._processes, self._transport.processes(), self._context.sites)

    def exchange(
        self,
        position: Position,
        requests: Mapping[str, Outgoing],
        phase: Phase | None = None,
        payload_limit: int = 0,
    ) -> Iterator[tuple[str, Incoming | Code]]:
        """Send the requests, and yield each verified answer, or the code of a refusal or fault."""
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

    def start(
        self,
        spec: SumSpec,
        backend: Backend,
        broadcast: Broadcast,
        exclusions: Exclusions,
        ahead: Position | None = None,
        history: History | None = None,
    ) -> RunningSum:
        """Begin a sum, with fresh keys if a site has restarted. It sends nothing yet."""
        before, now = self._processes, self._transport.processes()
        self._processes = now
        self.driver.note_restarts(_restarted(before, now, now))
        return self.driver.start(
            spec, backend, broadcast, exclusions, ahead=ahead, present=now, history=history
        )

    def conduct(self, running: RunningSum) -> Total:
        """Carry a sum's requests and answers until it opens, or raise `AttemptFailedError`."""
        machine = running.machine
        while requests := running.requests():
            position, phase = machine.spec.position, running.deadline
            packets = self._signed(position, requests)
            with self._recorder.together():
                for site, answer in self._answers(position, packets, phase, machine.payload_limit):
                    if isinstance(answer, ViolationError):  # no signature shows that it was meant
                        machine.blame.bad_answer(site, machine.phase, answer, Evidence.WEAK)
                        running.note_refusal(site, answer.code)
                    else:
                        with suppress(ViolationError):  # the sum has noted it
                            running.receive(answer)
        return running.open()

    def share_secret(self, spec: SumSpec, history: History) -> SecretExchange:
        """Outside any sum, have the common secret sealed for each present site that lacks it."""
        exchange = self.driver.exchange_for(spec, self._transport.processes(), history)
        while requests := exchange.requests():
            for _, answer in self.exchange(spec.position, requests):
                if not isinstance(answer, Code):
                    with suppress(ViolationError):  # that site then has no secret
                        exchange.receive(answer)
        return exchange


def _restarted(
    before: Mapping[str, str | None], now: Mapping[str, str | None], sites: Collection[str]
) -> list[str]:
    return [site for site in sites if not now.get(site) or now[site] != before.get(site)]
