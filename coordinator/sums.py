"""A stage's secure sum: from named tensors to the protocol, and back."""

from dataclasses import dataclass
from typing import Any

import torch

from secure_fed.coordinator.progress import Progress, StepRecord
from secure_fed.coordinator.transcript import Transcript
from secure_fed.plan.grid import choose_grid, note_totals
from secure_fed.plan.plan import Plan
from secure_fed.plan.schedule import Schedule
from secure_fed.protocols.errors import RunEndedError, SumFailedError
from secure_fed.protocols.history import History
from secure_fed.runtime.broadcasts import compose_broadcast
from secure_fed.runtime.coordinator_half import CoordinatorHalf, Sum, declared_step
from secure_fed.transport.link import Link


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

    @property
    def number(self) -> int:
        return self.progress.round

    def report(self, name: str, value: Any) -> None:
        self.progress.rounds[-1].notes[name] = value

    def secure_sum(self, step: str) -> Sum | None:
        record, transcript, method = self.record, self.transcript, self.method
        opened = self.schedule.opened(self.number, self.history)
        declared = declared_step(self.plan, step, opened, again=record.is_sum)
        position, record.name = self.schedule.position(self.number, step), step
        if not declared.is_due(self.number) or declared.after not in (None, *opened):
            return None
        record.is_sum = True
        if transcript.has_begun(position):
            record.failure = "the coordinator stopped during this sum"
            return None
        parts = method.broadcast(declared)
        bits, sizes_seen = self.plan.aggregation.bits, self.progress.update_sizes
        broadcast = compose_broadcast(**parts, grid=choose_grid(self.plan, declared, sizes_seen))
        planned = self.schedule.plan(position, broadcast, self.history)
        shapes = {name: tuple(v.shape) for part in parts.values() for name, v in part.items()}
        transcript.describe(planned, shapes, self.history.heads[-1])
        self.link.gather(planned.spec.threshold)
        # A masked group sum of another back end is followed by a sum that can use no early keys.
        is_plans_own = planned.backend.name == self.plan.backend().name
        ahead = self.schedule.following(position) if is_plans_own else None
        running = self.link.start(
            planned.spec, planned.backend, broadcast, self.progress.exclusions, ahead, self.history
        )
        blame = running.machine.blame
        up, down = transcript.bytes_up, transcript.bytes_down
        try:
            total = self.link.conduct(running)
        except RunEndedError:
            raise
        except SumFailedError as error:
            record.failure = str(error)
            return None
        finally:
            record.dropouts, record.faults = blame.dropouts, blame.faults
            record.narrowed = blame.narrowed
            record.bytes_up, record.bytes_down = (
                transcript.bytes_up - up,
                transcript.bytes_down - down,
            )
        self.history = self.history.after(broadcast.digest, total.proof)
        record.survivors, sizes = len(total.survivors), None
        note_totals(declared, bits, total.values, record.survivors, sizes_seen)
        if groups := planned.groups:
            sizes = groups.sizes(set(total.survivors))
            record.smallest_group = int(min(sizes))
        values = {name: torch.from_numpy(value) for name, value in total.values.items()}
        return Sum(values, total.survivors, sizes)
