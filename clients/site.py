"""A site: a packet comes in, and a packet goes out through the gate."""

import logging
from collections.abc import Callable
from pathlib import Path

import msgspec
import torch

from clients.gate import Gate
from clients.state import SiteState
from protocols.broadcast import Broadcast
from protocols.errors import Code, OutOfBoundsError, ViolationError
from protocols.fixed_point import Contribution
from protocols.messages import COORDINATOR, Certificate, Finish, Position, Refusal, Start
from protocols.site_sum import SiteSum, check_certificate
from protocols.wire import Incoming, Outgoing, Packet, RunContext
from secure_fed.errors import SecureFedError
from secure_fed.learning.extractor import Tensors
from secure_fed.schedule import Briefing, PlannedSum, Schedule
from secure_fed.study.settings import Settings

# (step, briefing, the method's durable memory) -> the tensors to be summed
Contribute = Callable[[str, Briefing, Tensors], Tensors]

MAX_REFUSALS = 100  # within one sum: a flood of bad requests must not fill the ledger

log = logging.getLogger("secure_fed")


class Site:
    def __init__(
        self,
        folder: Path,
        settings: Settings,
        context: RunContext,
        name: str,
        gate: Gate,
        contribute: Contribute,
        keep_model: Callable[[bytes], None] = lambda model: None,
    ) -> None:
        self._settings, self._context, self._name = settings, context, name
        self._gate, self._contribute = gate, contribute
        self._schedule = Schedule(settings, context)
        self._state = SiteState(folder)
        self._broadcast = Broadcast({})
        self._sum: tuple[PlannedSum, SiteSum] | None = None
        self._keep_model = keep_model
        self._refusals = self._farewells = 0

    @property
    def ended(self) -> bool:
        return self._state.ended

    def handle(self, packet: Packet) -> Packet:
        position = self._state.position
        try:
            incoming = self._context.open(packet, sender=COORDINATOR, recipient=self._name)
            position = incoming.message.position
            return self._answer(incoming)
        except ViolationError as violation:
            if violation.code is Code.BAD_SUM:
                self._state.ended, self._sum = True, None
                self._state.save()
            self._refusals += 1
            if self._refusals > MAX_REFUSALS:
                raise SecureFedError(
                    f"the coordinator has sent over {MAX_REFUSALS} bad requests within one sum, "
                    f"the last: {violation}; ask its operator why before you start again"
                ) from None
            if violation.code is not Code.MISSING_BROADCAST:
                log.warning("%s, round %d: %s", self._name, position.round, violation)
            return self._gate.send(position, Outgoing(Refusal(violation.code)))

    def _answer(self, incoming: Incoming) -> Packet:
        message = incoming.message
        if self.ended:
            raise ViolationError(Code.BAD_SUM, "the run ended when this site refused a total")
        if isinstance(message.body, Start):
            return self._start(message.position, message.body, incoming.payload)
        if isinstance(message.body, Finish):
            return self._finish(incoming)
        if self._sum is None:
            raise ViolationError(Code.OUT_OF_ORDER, "this site is not in a sum")
        planned, machine = self._sum
        answer = machine.receive(message, incoming.payload)
        return self._gate.send(message.position, answer, planned, machine.cohort)

    def _start(self, position: Position, start: Start, payload: memoryview) -> Packet:
        state = self._state
        if position <= state.position:
            raise ViolationError(Code.REPLAYED, "this sum, or a later one, was begun before")
        broadcast = self._broadcast.followed_by(start, payload)
        planned = self._schedule.plan(position, broadcast)
        state.settle(opened=self._was_opened(start.last_opened))
        state.position, self._broadcast, self._sum = position, broadcast, None
        state.save()
        self._refusals = 0
        at = {"event": "step", "round": position.round, "step": planned.step.name}
        log.info("round %d/%d: %s", position.round, self._settings.rounds, at["step"], extra=at)

        contribution = self._compute(planned)
        kept = planned.step.kept
        state.pending = {name: torch.from_numpy(contribution.as_summed(name)) for name in kept}
        state.save()
        machine = SiteSum(planned.spec, planned.backend, self._name, contribution)
        self._sum = planned, machine
        return self._gate.send(position, machine.advertise(), planned)

    def _was_opened(self, certificate: Certificate | None) -> bool:
        """Whether the last sum that this site began was opened with its upload in it."""
        state = self._state
        if not state.pending or certificate is None or certificate.position != state.position:
            return False
        check_certificate(self._context, certificate, self._settings.aggregation.threshold)
        return self._name in certificate.survivors

    def _compute(self, planned: PlannedSum) -> Contribution:
        try:
            briefing = planned.briefing(self._broadcast)
            values = self._contribute(planned.step.name, briefing, self._state.memory)
            arrays = {name: value.detach().cpu().numpy() for name, value in values.items()}
            return Contribution(planned.spec.layout, arrays)
        except OutOfBoundsError as error:
            cause = (
                f"{error}; lower training.learning_rate, or raise aggregation.update_bound "
                "(aggregation.statistics_bound for running statistics)"
            )
        except Exception as error:  # the broadcast is a stranger's, and must not crash the site
            log.debug("the step failed", exc_info=True)
            cause = f"{type(error).__name__}: {error}"
        raise ViolationError(Code.SITTING_OUT, f"not in the {planned.step.name} sum: {cause}")

    def _finish(self, incoming: Incoming) -> Packet:
        if incoming.message.position != self._schedule.end:
            raise ViolationError(Code.OUT_OF_ORDER, "the run is finished at the wrong position")
        if self._farewells >= MAX_REFUSALS:  # a few are due, if the coordinator restarts
            raise ViolationError(Code.REPLAYED, "the run was finished before")
        self._farewells += 1
        self._state.settle(opened=False)
        self._state.position, self._sum = self._schedule.end, None
        self._state.save()
        self._keep_model(bytes(incoming.payload))
        return self._gate.farewell(msgspec.msgpack.encode(incoming.signed))
