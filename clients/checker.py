"""A site's checks of what the coordinator sends, made before it reads a row or signs a model.

1. The newest sum's total must match its tag, and any cell that is said to pass must have passed.
2. The broadcast, or the final model, must be what the site's own replay gives from that total.

The site then computes from its own replay, and never from the coordinator's copy. So the tolerance
that the comparison allows gives a coordinator no room to steer a site.

A replay starts from the state behind the newest sum. A site that missed that sum, or has restarted,
is sent that state. The sum's receipts vouch for it, since each of its sites had replayed it.
"""

from dataclasses import dataclass, field
from functools import partial

import msgspec

from secure_fed.clients.closeness import are_alike, first_difference
from secure_fed.learning.final_model import notes_in
from secure_fed.ledger.entries import CheckRecord
from secure_fed.plan import published
from secure_fed.plan.grid import GRID
from secure_fed.plan.plan import Plan
from secure_fed.plan.schedule import Schedule
from secure_fed.protocols.broadcast import Broadcast, digest_of_parts
from secure_fed.protocols.checked_totals import check_total
from secure_fed.protocols.errors import Code, ViolationError
from secure_fed.protocols.history import History
from secure_fed.protocols.messages import Position
from secure_fed.protocols.wire import RunContext
from secure_fed.runtime.broadcasts import EARLIER_PARTS, EARLIER_STATE, STATE, TOTAL, read_part
from secure_fed.runtime.replay import FINAL_MODEL, Replay

OwnStates = dict[bytes, bytes]  # by a broadcast's digest: the site's state, where it differed


@dataclass(frozen=True)
class Checked:
    """A broadcast that has passed: the parts to compute from, and what the ledger is to record."""

    parts: Broadcast
    record: CheckRecord = field(default_factory=CheckRecord)
    own_states: OwnStates = field(default_factory=dict)


class Checker:
    """Checks a run's totals and broadcasts. Its methods raise `ViolationError` to refuse one."""

    def __init__(self, plan: Plan, context: RunContext, replay: Replay | None = None) -> None:
        self._plan, self._schedule = plan, Schedule(plan, context)
        self._replay = replay or Replay(plan, context)
        self._read = partial(read_part, tensors=plan.uses_torch)

    def check_total(self, secret: bytes, history: History, shown: Broadcast) -> None:
        """Check the total of the history's newest sum, which is new to this site."""
        survivors, total = history.survivors(history.links[-1]), self._total(history, shown)
        check_total(secret, self._schedule.newest(history).spec, survivors, total)

    def _total(self, history: History, shown: Broadcast) -> bytes:
        if shown.digests.get(TOTAL) != history.links[-1].total:
            raise ViolationError(Code.BAD_TOTAL, "the total is not the one that the history names")
        return shown.part(TOTAL)

    def broadcast(
        self, history: History, shown: Broadcast, position: Position, own_states: OwnStates
    ) -> Checked:
        """Compare a step's broadcast with the replay."""
        if not self._plan.is_replayed:
            return Checked(shown, CheckRecord(len(history.links)))
        base = self._base(history, shown, own_states)
        replayed = self._replay.to_sum(history, base, shown, position)
        own = replayed.parts
        if own.digests.get(GRID) != shown.digests.get(GRID):
            raise ViolationError(Code.BAD_BROADCAST, "the grid does not follow from the totals")
        for name in ("notes", "model", STATE):
            self._compare(name, own, shown)
        newest = [link.broadcast for link in history.links[-1:]]
        kept = {digest: state for digest, state in own_states.items() if digest in newest}
        if own.digests[STATE] != shown.digests[STATE]:
            kept[shown.digest] = own.parts[STATE]
        record = CheckRecord(len(history.links), True, replayed.target_steps)
        return Checked(shown.with_parts_of(own), record, kept)

    def _compare(self, name: str, own: Broadcast, shown: Broadcast) -> None:
        if own.digests[name] == shown.digests.get(name):
            shown.parts[name] = own.parts[name]  # the next broadcast may refer to it
            return
        if name in shown.digests and name not in shown.parts:
            raise ViolationError(Code.INEXACT, f"this site's replay gives another {name}")
        theirs = self._read(shown.part(name))
        if odd := first_difference(self._read(own.parts[name]), theirs, self._plan.tolerance):
            problem = f"the broadcast's {odd} does not follow from the plan and the checked totals"
            raise ViolationError(Code.BAD_BROADCAST, problem)

    def _base(self, history: History, shown: Broadcast, own_states: OwnStates) -> bytes | None:
        """Return the state to replay from, or None for the one that follows from the seed."""
        if not history.links:  # only the coordinator has the file of a start model
            return shown.part(EARLIER_STATE) if self._plan.model.start else None
        self._total(history, shown)
        if (digest := history.links[-1].broadcast) in own_states:
            return own_states[digest]
        try:
            parts = msgspec.msgpack.decode(shown.part(EARLIER_PARTS), type=dict[str, bytes])
        except (msgspec.DecodeError, UnicodeDecodeError):
            parts = {}
        if digest_of_parts(parts) != digest or parts.get(STATE) != shown.digests.get(EARLIER_STATE):
            raise ViolationError(Code.BAD_BROADCAST, "the earlier state is not the newest sum's")
        return shown.part(EARLIER_STATE)

    def final_model(
        self, history: History, shown: Broadcast, end: Position, own_states: OwnStates
    ) -> CheckRecord:
        """Compare a well-formed final model with the replay of a run that ends at `end`."""
        model = shown.part(FINAL_MODEL)
        tensors, results = self._read(model), _results_in(model)
        if not (self._plan.is_replayed and (tensors or results)):  # a run can always end with none
            return CheckRecord(len(history.links), self._plan.is_replayed)
        replayed = self._replay.to_end(history, self._base(history, shown, own_states), shown, end)
        own, tolerance = replayed.parts.parts[FINAL_MODEL], self._plan.tolerance
        if own != model:
            odd = first_difference(self._read(own), tensors, tolerance)
            if odd or not are_alike(_results_in(own), results, tolerance):
                problem = f"the final model's {odd or 'result'} does not follow from the totals"
                raise ViolationError(Code.BAD_MODEL, problem)
        return CheckRecord(len(history.links), True, replayed.target_steps)


def _results_in(model: bytes) -> object:
    return notes_in(model).get(published.KEY, {}).get("results") or None
