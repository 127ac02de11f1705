"""A stage's secure sum: from named tensors to the protocol, and back.

At a threshold of all sites, a sum that was interrupted is tried again until it opens.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from secure_fed.coordinator.last_sum import LastSum, SpoiltTotalError
from secure_fed.coordinator.pending import restore_pending, save_pending
from secure_fed.coordinator.progress import Progress, StepRecord
from secure_fed.coordinator.transcript import Transcript
from secure_fed.plan.grid import choose_grid, note_totals
from secure_fed.plan.plan import Plan
from secure_fed.plan.schedule import PlannedSum, Schedule
from secure_fed.plan.steps import Step
from secure_fed.protocols.backends import BACKENDS
from secure_fed.protocols.blame import Dropout
from secure_fed.protocols.broadcast import Broadcast
from secure_fed.protocols.errors import AttemptFailedError, Code, RunEndedError
from secure_fed.protocols.faults import Fault
from secure_fed.protocols.history import History
from secure_fed.protocols.messages import MAX_ATTEMPTS, Position
from secure_fed.protocols.phases import Total
from secure_fed.protocols.repeats import was_interrupted
from secure_fed.runtime.broadcasts import STATE, compose_broadcast
from secure_fed.runtime.coordinator_half import (
    CoordinatorHalf,
    OpenedSum,
    declared_step,
)
from secure_fed.runtime.shared_state import SharedState
from secure_fed.runtime.target_steps import forget_sent_steps
from secure_fed.transport.base import SitesGoneError
from secure_fed.transport.link import Link

SPOILT = "the sites found that its total was not the sum of their uploads"


@dataclass
class StageRound:
    """The `Round` that one stage is given. It fills in `record`, and extends `history`."""

    plan: Plan
    schedule: Schedule
    link: Link
    transcript: Transcript
    method: CoordinatorHalf
    progress: Progress
    record: StepRecord
    history: History
    pending: Path  # where a step's broadcast is saved
    last_sum: LastSum
    state: SharedState | None  # as the stage began, if the sites replay it
    spoilt: Mapping[Position, list[Fault]]  # the sums whose totals were refused, and who is blamed

    @property
    def number(self) -> int:
        """The round's number, from 1."""
        return self.progress.round

    def report(self, name: str, value: Any) -> None:
        """Keep a note on this round, for `metrics.json`."""
        self.progress.rounds[-1].notes[name] = value

    def secure_sum(self, step: str) -> OpenedSum | None:
        """Run the step's sum.

        Raises `SitesGoneError` if the run cannot go on without some site, and `SpoiltTotalError` if
        the sites refuse the total of the sum before.
        """
        record, plan = self.record, self.plan
        opened = self.schedule.opened(self.number, self.history)
        declared = declared_step(plan, step, opened, again=record.is_sum)
        position, record.name = self.schedule.position(self.number, step), step
        if not declared.is_due(self.number) or declared.after not in (None, *opened):
            return None
        record.is_sum, last = True, self.transcript.last_begun()
        repeats, is_new = plan.aggregation.threshold == len(plan.sites), position > last
        if not (is_new or (repeats and position == last.first)):
            self._note_spent(position)
            self._end_if_needed()
            return None
        broadcast = self._compose(declared)
        if repeats and is_new:
            save_pending(self.pending, position, broadcast, self.method)
        elif repeats:
            broadcast = restore_pending(
                self.pending, position, self.method, tensors=plan.uses_torch
            )
            position = last.again
        more = {STATE: self.state.encoded()} if self.state else {}
        broadcast = self.last_sum.shown_with(broadcast.with_parts_of(Broadcast(more)), self.history)
        dropouts: list[Dropout] = []  # of the last attempt
        while position.attempt < MAX_ATTEMPTS:
            planned = self.schedule.plan(position, broadcast, self.history)
            before = len(record.dropouts)
            try:
                return self._opened(planned, broadcast, self._attempt(planned, broadcast))
            except RunEndedError as error:
                record.failure = str(error)
                raise SitesGoneError("spoilt", ()) from None
            except AttemptFailedError as error:
                dropouts = record.dropouts[before:]
                if not (repeats and was_interrupted(dropouts, self.link.restarted())):
                    record.failure = str(error)
                    self._end_if_needed()
                    return None
            position = position.again
        raise SitesGoneError("interrupted", sorted({each.site for each in dropouts}))

    def _note_spent(self, position: Position) -> None:
        """Record why a sum that was begun before cannot be begun again."""
        record, last = self.record, self.progress.rolled_back
        record.failure = "the coordinator stopped during this sum"
        if last and position <= last:
            record.failure = SPOILT if position in self.spoilt else "it followed a spoilt total"
            record.faults, record.narrowed = self.spoilt.get(position, []), True

    def _end_if_needed(self) -> None:
        if self.plan.needs_every_sum:
            raise SitesGoneError("failed", ())

    def _compose(self, step: Step) -> Broadcast:
        parts = self.method.broadcast(step)
        shapes = {name: tuple(v.shape) for part in parts.values() for name, v in part.items()}
        self.transcript.describe_broadcast(shapes, self.history.heads[-1])
        grid = choose_grid(self.plan, step, self.progress.update_sizes)
        return compose_broadcast(**parts, grid=grid)

    def _attempt(self, planned: PlannedSum, broadcast: Broadcast) -> Total:
        record, transcript, spec = self.record, self.transcript, planned.spec
        self.link.gather(spec.threshold)
        transcript.describe_upload(planned)
        record.attempts_repeated = spec.position.attempt
        # A masked group sum of another back end is followed by a sum that can use no early keys.
        is_plans_own = planned.backend.name == self.plan.backend().name
        ahead = self.schedule.following(spec.position) if is_plans_own else None
        exclusions, up, down = self.progress.exclusions, transcript.bytes_up, transcript.bytes_down
        running = self.link.start(spec, planned.backend, broadcast, exclusions, ahead, self.history)
        try:
            return self.link.conduct(running)
        except AttemptFailedError:
            refusals = [d for d in running.machine.blame.dropouts if d.reason == Code.BAD_TOTAL]
            is_open = self.progress.accepted_links < len(self.history.links)
            if is_open and len(refusals) > max(1, len(running.accepted)):
                raise SpoiltTotalError(was_refused=True) from None
            raise
        finally:
            blame = running.machine.blame
            if len(running.accepted) > 1:
                self._note_accepted()
            record.dropouts += blame.dropouts
            record.faults += blame.faults
            record.narrowed = blame.narrowed
            record.bytes_up += transcript.bytes_up - up
            record.bytes_down += transcript.bytes_down - down

    def _note_accepted(self) -> None:
        """Note that the sites have accepted the newest total, which clears those in its sum."""
        progress, history = self.progress, self.history
        if progress.accepted_links < len(history.links):
            progress.accepted_links, link = len(history.links), history.links[-1]
            if not BACKENDS[self.schedule.newest(history).backend.name].is_opened_by_sites:
                survivors = history.survivors(link)
                faults = progress.exclusions.note_good_total(link.position, survivors)
                progress.exclusions.note(link.position, faults)
                self.record.faults += faults

    def _opened(self, planned: PlannedSum, broadcast: Broadcast, total: Total) -> OpenedSum:
        record, bits = self.record, self.plan.aggregation.bits
        links, stage = len(self.history.links) + 1, self.progress.stage
        digest = self.last_sum.keep(links, stage, broadcast, total.opened.shown())
        self.history = self.history.after(broadcast.digest, total.proof, digest)
        forget_sent_steps(self.method)
        record.survivors = len(total.survivors)
        note_totals(planned.step, bits, total.values, record.survivors, self.progress.update_sizes)
        opened = OpenedSum.of(self.plan, planned, total.values, total.survivors)
        if opened.group_sizes:
            record.smallest_group = int(min(opened.group_sizes))
        return opened
