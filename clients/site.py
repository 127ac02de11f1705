"""A site: a packet comes in, and a packet goes out through the gate.

What it puts into a sum depends on the study, its rows, fresh randomness, the step's broadcast,
and the earlier sums that the broadcast proves. Nothing else that a coordinator does leaves a mark:

1. The history, the last total and the broadcast are checked before a row is read (`checker.py`).
2. A step works on a copy of the site's memory. That draft is on disk before the upload, and takes
   the memory's place only when a later history lists this site in that sum, with that broadcast.
3. Receipts cover the history, so a sum opens only among sites that kept the same steps.
4. A step is computed once. Any further attempt at its sum masks the stored integers again.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import msgspec

from secure_fed.arrays import Named, all_of_kind, copy_of, of_kind
from secure_fed.clients.checker import Checked, Checker
from secure_fed.clients.gate import Gate
from secure_fed.clients.memory import SiteMemory
from secure_fed.clients.run_store import RunStore
from secure_fed.errors import SecureFedError
from secure_fed.learning.final_model import check_final_model
from secure_fed.ledger.entries import CheckRecord, checks_column
from secure_fed.plan.grid import clipped
from secure_fed.plan.schedule import PlannedSum, Schedule
from secure_fed.protocols.backend import least_threshold
from secure_fed.protocols.backends import BACKENDS
from secure_fed.protocols.broadcast import Broadcast
from secure_fed.protocols.errors import Code, OutOfBoundsError, ViolationError
from secure_fed.protocols.fixed_point import Contribution
from secure_fed.protocols.history import History, check_model_proof
from secure_fed.protocols.messages import (
    COORDINATOR,
    EarlyEnd,
    Finish,
    HistoryLink,
    ModelSignature,
    OpenRequest,
    Position,
    Proposal,
    Refusal,
    SecretQuery,
    SecretRequest,
    Start,
)
from secure_fed.protocols.site_driver import Assignment, SiteDriver
from secure_fed.protocols.transitions import BroadcastAt
from secure_fed.protocols.wire import Incoming, Outgoing, Packet
from secure_fed.runtime.broadcasts import StepInput, read_step
from secure_fed.runtime.replay import FINAL_MODEL, Replay

# (step, given, a copy of the method's memory) -> the tensors to be summed
Contribute = Callable[[str, StepInput, Named], Named]

MAX_BAD_REQUESTS = 100  # within one sum: a flood of them must not fill the ledger

log = logging.getLogger("secure_fed")


class Site:
    """Answers the coordinator. `contribute` computes a step, and `keep_model` stores the result.

    The sites of a simulation may share one `replay`.
    """

    def __init__(
        self,
        store: RunStore,
        gate: Gate,
        contribute: Contribute,
        keep_model: Callable[[bytes], None] = lambda model: None,
        replay: Replay | None = None,
    ) -> None:
        plan, context, name = store.plan, store.context, store.name
        self._plan, self._context, self._name = plan, context, name
        self._gate, self._contribute = gate, contribute
        self._schedule = Schedule(plan, context)
        self._threshold = plan.aggregation.threshold
        self._store, self._state = store, store.progress  # the gate saves it with each answer
        self._memory = SiteMemory(store)
        self._history = History(context).plus(self._state.links)
        self._planned: PlannedSum | None = None  # the last attempt begun
        self._offered: PlannedSum | None = None  # the last that passed this site's own checks
        self._checker = Checker(plan, context, replay)
        self._checked: CheckRecord | None = None  # for the ledger's next entry
        # The secrets that mask are in memory only, so a site that restarts needs fresh keys.
        spent, memory = self._state.position, self._memory
        self._driver = SiteDriver(
            context, self._threshold, name, BroadcastAt.START, spent, memory, secret=memory.secret
        )
        self._keep_model = keep_model
        self._bad_requests = self._endings = self._exchanges = 0

    @property
    def at(self) -> tuple[int, str | None]:
        """The round of the last step begun, and its name if this process began it."""
        return self._state.position.round, self._planned.step.name if self._planned else None

    def handle(self, packet: Packet) -> Packet:
        """Return the signed answer to a request, or a refusal with a fixed code."""
        position, self._checked = self._state.position, None
        try:
            incoming = self._context.open(packet, sender=COORDINATOR, recipient=self._name)
            position = incoming.message.position
            return self._answer(incoming)
        except ViolationError as violation:
            if violation.code in (Code.BAD_SUM, Code.BAD_TOTAL):
                self._note_bad_total(violation.code)
            self._bad_requests += 1
            if self._bad_requests > MAX_BAD_REQUESTS:
                self._store.save()
                raise SecureFedError(
                    f"the coordinator has sent over {MAX_BAD_REQUESTS} bad requests within one "
                    f"sum, the last: {violation}; ask its operator why before you start again"
                ) from None
            if violation.code not in (Code.MISSING_BROADCAST, Code.MISSING_SECRET, Code.INEXACT):
                log.warning("%s, round %d: %s", self._name, position.round, violation)
            return self._out(position, Outgoing(Refusal(violation.code)))

    def _out(
        self,
        position: Position,
        answer: Outgoing,
        planned: PlannedSum | None = None,
        cohort: Sequence[str] = (),
    ) -> Packet:
        self._memory.keep_secret(self._driver.common.secret)
        return self._gate.send(position, answer, planned, cohort, checks_column(self._checked))

    def _answer(self, incoming: Incoming) -> Packet:
        message = incoming.message
        if isinstance(message.body, Proposal):
            return self._sign_model(incoming, message.body)
        if isinstance(message.body, Finish):
            return self._finish(incoming, message.body)
        if isinstance(message.body, SecretQuery | SecretRequest):
            self._exchanges += 1
            if self._exchanges > 2 * MAX_BAD_REQUESTS or self._state.signed_model:
                raise ViolationError(Code.REPLAYED, "the common secret is asked for out of turn")
            return self._out(message.position, self._driver.answer(incoming, self._assign))
        if isinstance(message.body, OpenRequest) and self._planned:
            found = self._state.bad_totals
            if found >= BACKENDS[self._planned.backend.name].max_bad_totals:
                text = f"this site has refused {found} totals, and opens no more"
                raise ViolationError(Code.POLICY, text)
        answer = self._driver.answer(incoming, self._assign)
        if isinstance(message.body, Start):  # it may repeat a sum, and then no step was begun
            self._planned, self._state.position = self._offered, message.position
        assert self._planned is not None
        return self._send(self._planned, answer)

    def _send(self, planned: PlannedSum, answer: Outgoing) -> Packet:
        position, named = planned.spec.position, self._driver.cohort
        if isinstance(answer.body, Refusal):
            named, text = answer.body.dealers, "%s, round %d: the shares from %s do not open"
            log.warning(text, self._name, position.round, ", ".join(named))
        return self._out(position, answer, planned, named)

    def _note_bad_total(self, code: Code) -> None:
        """Note a bad total. Any peer can cause one, so it ends only a run that needs all sites."""
        self._driver.erase()
        self._state.bad_totals += code is Code.BAD_SUM
        self._state.ended = self._threshold == len(self._context.sites)

    def _remember(self, memory: Named, draft: Named, broadcast: bytes | None) -> None:
        self._memory.replace(memory, draft)
        self._state.draft_broadcast = broadcast

    def _forget_rows(self) -> None:
        self._remember({}, {}, None)
        self._state.data, self._driver.common.secret, self._memory.own_states = None, b"", {}
        self._memory.keep_secret(b"")

    def _assign(self, position: Position, start: Start, broadcast: Broadcast) -> Assignment:
        """Check a step's history and broadcast. This changes nothing, and reads no row."""
        if self._state.ended:
            raise ViolationError(Code.BAD_TOTAL, "the run ended when this site refused a total")
        history = self._history.extended(start.past, self._threshold)
        new_links = history.links[len(self._history.links) :]
        self._check_timing(new_links, position.first)
        memory = self._memory_after(new_links)
        self._check_total(history, broadcast)
        planned = self._schedule.plan(position, broadcast, history)
        checked = self._checker.broadcast(history, broadcast, position, self._memory.own_states)
        given = self._read(planned, checked.parts)
        self._stop_if_refusals_reach(max(1, self._gate.max_refusals))
        self._offered = planned
        begin = partial(
            self._begin_step, planned, history, memory, given, broadcast.digest, checked
        )
        return Assignment(planned.spec, planned.backend, begin)

    def _check_total(self, history: History, shown: Broadcast) -> None:
        if len(history.links) > len(self._history.links):
            self._checker.check_total(self._driver.common.require(None), history, shown)

    def _begin_step(
        self,
        planned: PlannedSum,
        history: History,
        memory: Named,
        given: StepInput,
        broadcast: bytes,
        checked: Checked,
    ) -> Contribution:
        state, position = self._state, planned.spec.position
        self._history, self._planned, self._bad_requests = history, planned, 0
        self._checked, self._memory.own_states = checked.record, checked.own_states
        state.position, state.links, self._exchanges = position, history.links, 0
        at = {"event": "step", "round": position.round, "step": planned.step.name}
        log.info("round %d/%d: %s", position.round, self._plan.rounds, at["step"], extra=at)
        draft = self._copy(memory)
        try:
            contribution = self._compute(planned, given, draft)
        except ViolationError:
            state.refusals += 1
            self._remember(memory, {}, None)
            self._store.save()
            self._stop_if_refusals_reach(self._gate.max_refusals + 1)
            raise
        for name in planned.step.kept:
            summed = of_kind(contribution.as_summed(name), tensor=self._plan.uses_torch)
            draft[name] = draft.get(name, 0) + summed
        self._remember(memory, draft, broadcast)
        return contribution

    def _check_timing(self, new_links: tuple[HistoryLink, ...], position: Position) -> None:
        """Refuse a link that is shown late, since it would mark the sites that saw it in time."""
        for link in new_links:
            if link.position >= position:
                raise ViolationError(Code.BAD_HISTORY, "the history has this sum, or a later one")
            if link.position < self._state.position.first:
                raise ViolationError(Code.BAD_HISTORY, "a link comes after a later step was begun")

    def _memory_after(self, new_links: tuple[HistoryLink, ...]) -> Named:
        """Return the draft if the history has its sum with this site in it, else the old memory."""
        state, memory = self._state, self._memory.kept
        for link in new_links:
            if self._name not in self._history.survivors(link):
                continue
            if (link.position, link.broadcast) == (state.position.first, state.draft_broadcast):
                memory = self._memory.draft
            else:
                raise ViolationError(
                    Code.BAD_HISTORY,
                    f"history has this site in a sum of round {link.position.round} that it does "
                    "not remember, as when its folder is restored from an old backup",
                )
        return memory

    def _read(self, planned: PlannedSum, broadcast: Broadcast) -> StepInput:
        return read_step(planned, broadcast, self._name, tensors=self._plan.uses_torch)

    def _copy(self, memory: Named) -> Named:
        return {name: copy_of(value) for name, value in memory.items()}

    def _stop_if_refusals_reach(self, count: float) -> None:
        if self._state.refusals >= count:
            raise SecureFedError(
                f"this site has sat out {self._state.refusals} of this run's steps, and its policy "
                f"has max_refusals = {self._gate.max_refusals:g}, since each tells the coordinator "
                "something about its rows; find the cause in its log, and raise max_refusals in "
                "the --policy file only if you trust the coordinator"
            ) from None

    def _compute(self, planned: PlannedSum, given: StepInput, draft: Named) -> Contribution:
        try:
            values = self._contribute(planned.step.name, given, draft)
            arrays = all_of_kind(values, tensors=False)
            layout = planned.spec.layout
            return Contribution(layout, clipped(arrays, planned.step, layout))
        except OutOfBoundsError as error:
            cause = (
                f"{error}; lower training.learning_rate, or raise aggregation.update_bound "
                "(aggregation.statistics_bound for running statistics)"
            )
        except (SecureFedError, OSError):  # this site's own trouble, which its operator must see
            raise
        except Exception as error:  # the broadcast is a stranger's, and must not crash the site
            log.debug("the step failed", exc_info=True)
            cause = f"{type(error).__name__}: {error}"
        raise ViolationError(Code.SITTING_OUT, f"not in the {planned.step.name} sum: {cause}")

    def _sign_model(self, incoming: Incoming, proposal: Proposal) -> Packet:
        self._check_ending(incoming, proposal.early)
        shown = self._driver.broadcast.followed_by(proposal.parts, incoming.payload)
        check_final_model(self._plan, shown.part(FINAL_MODEL), ended_early=bool(proposal.early))
        model = shown.digests[FINAL_MODEL]
        if self._state.signed_model is None:
            self._checked = self._check_model(proposal, shown)
        elif self._state.signed_model != model:
            raise ViolationError(Code.BAD_MODEL, "this site has signed another final model")
        self._end(model)
        return self._out(self._schedule.end, Outgoing(ModelSignature(model)))

    def _check_model(self, proposal: Proposal, shown: Broadcast) -> CheckRecord:
        if proposal.secret:
            self._driver.common.require(proposal.secret)
        history = self._history.extended(proposal.past, self._threshold)
        if self._state.ended and not (proposal.early and history is self._history):
            raise ViolationError(Code.BAD_TOTAL, "the run ended when this site refused a total")
        self._check_total(history, shown)
        end = proposal.early.position if proposal.early else self._schedule.end
        return self._checker.final_model(history, shown, end, self._memory.own_states)

    def _finish(self, incoming: Incoming, finish: Finish) -> Packet:
        self._check_ending(incoming, finish.early)
        check_final_model(self._plan, bytes(incoming.payload), ended_early=bool(finish.early))
        model, signed = incoming.message.payload, self._state.signed_model
        # A run that ends early may have no quorum left. Its model is then marked as unsigned.
        needed = 0 if finish.early else self._threshold
        signers = check_model_proof(self._context, model, finish.signatures, needed)
        if signed != model and len(signers) < least_threshold(len(self._context.sites)):
            raise ViolationError(Code.BAD_MODEL, "neither this site nor a quorum signed this model")
        self._state.early_end, self._state.signers = finish.early, signers
        self._end(signed or model)
        self._store.save()
        self._keep_model(bytes(incoming.payload))
        return self._gate.send_ledger_head(msgspec.msgpack.encode(incoming.signed))

    def _check_ending(self, incoming: Incoming, early: EarlyEnd | None) -> None:
        if incoming.message.position != self._schedule.end:
            raise ViolationError(Code.OUT_OF_ORDER, "the run is finished at the wrong position")
        if self._endings >= MAX_BAD_REQUESTS:  # a few are due, if the coordinator restarts
            raise ViolationError(Code.REPLAYED, "the run was finished before")
        self._endings += 1
        if early and early.position != self._schedule.end:
            self._schedule.step(early.position)
        if early and not set(early.sites) <= set(self._context.sites):
            raise ViolationError(Code.MALFORMED, "the run's early end names a stranger")

    def _end(self, signed_model: bytes) -> None:
        self._state.position, self._state.signed_model = self._schedule.end, signed_model
        self._driver.spent = self._schedule.end
        self._driver.erase()
        self._forget_rows()
