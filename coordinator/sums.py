"""A stage's secure sum: from named tensors to the protocol, and back."""

from dataclasses import dataclass
from typing import Any

import torch

from secure_fed.briefing import TARGET_ROWS, compose_broadcast, fill_fields
from secure_fed.coordinator.checkpoint import Progress, StepRecord
from secure_fed.coordinator.methods.base import Method, Sum
from secure_fed.coordinator.transcript import Transcript
from secure_fed.protocols.coordinator_sum import CoordinatorSum
from secure_fed.protocols.errors import RunEndedError, SumFailedError
from secure_fed.protocols.history import History
from secure_fed.protocols.link import Link
from secure_fed.schedule import Schedule


@dataclass
class StageRound:
    """The `Round` that one stage is given. It fills in `record`, and extends `history`."""

    schedule: Schedule
    link: Link
    transcript: Transcript
    method: Method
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
        position = self.schedule.position(self.number, step)
        declared = self.schedule.steps[position.step]
        opened = self.schedule.opened(self.number, self.history)
        if not declared.is_due(self.number) or declared.after not in (None, *opened):
            return None
        record.is_sum = True
        if transcript.has_begun(position):
            record.failure = "the coordinator stopped during this sum"
            return None
        target = {} if method.raw_target is None else {TARGET_ROWS: method.raw_target}
        parts = fill_fields(declared.fields, method.model | method.carry | target)
        model, notes, shared = parts["model"], parts["notes"], parts["target"]
        broadcast = compose_broadcast(model, notes, shared.get(TARGET_ROWS))
        planned = self.schedule.plan(position, broadcast, self.history)
        transcript.describe(planned, model | notes | shared, self.history.heads[-1])
        self.link.gather(planned.spec.threshold)
        machine = CoordinatorSum(planned.spec, planned.backend, self.progress.standing)
        up, down = transcript.bytes_up, transcript.bytes_down
        try:
            total = self.link.conduct(machine, broadcast, self.history)
        except RunEndedError:
            raise
        except SumFailedError as error:
            record.failure = str(error)
            return None
        finally:
            record.dropouts, record.faults = machine.inquiry.dropouts, machine.inquiry.faults
            record.narrowed = machine.inquiry.narrowed
            record.bytes_up, record.bytes_down = (
                transcript.bytes_up - up,
                transcript.bytes_down - down,
            )
        self.history = self.history.after(broadcast.digest, total.proof)
        record.survivors, sizes = len(total.survivors), None
        if groups := planned.groups:
            survivors = set(total.survivors)
            sizes = groups.sizes(survivors)
            record.smallest_group = min(len(survivors & group.keys()) for group in groups.shares)
        values = {name: torch.from_numpy(value) for name, value in total.values.items()}
        return Sum(values, total.survivors, sizes)
