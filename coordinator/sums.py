"""A stage's secure sum: from named tensors to the protocol, and back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from coordinator.checkpoint import Progress, StepRecord
from coordinator.methods.base import Method, Sum
from coordinator.transcript import Transcript
from protocols.coordinator_sum import CoordinatorSum
from protocols.errors import RunEndedError, SumFailedError
from protocols.link import Link
from secure_fed.schedule import Schedule, compose_broadcast


@dataclass
class StageRound:
    """The `Round` that one stage is given. It fills in that stage's record."""

    schedule: Schedule
    link: Link
    transcript: Transcript
    method: Method
    progress: Progress
    record: StepRecord

    @property
    def number(self) -> int:
        return self.progress.round

    def report(self, name: str, value: Any) -> None:
        self.progress.rounds[-1].notes[name] = value

    def secure_sum(
        self,
        step: str,
        notes: Mapping[str, Tensor] | None = None,
        *,
        target: Tensor | None = None,
        present: Sequence[str] = (),
    ) -> Sum | None:
        record, transcript, model = self.record, self.transcript, self.method.model
        position = self.schedule.position(self.number, step)
        if not self.schedule.steps[position.step].is_due(self.number):
            return None
        record.is_sum = True
        if transcript.has_begun(position):
            record.failure = "the coordinator stopped during this sum"
            return None
        broadcast = compose_broadcast(model, notes or {}, target, present)
        planned = self.schedule.plan(position, broadcast)
        shared = {} if target is None else {"target rows": target}
        if present:
            shared["present"] = torch.empty(len(present))
        transcript.describe(planned, {**model, **(notes or {}), **shared})
        self.link.gather(planned.spec.threshold)
        machine = CoordinatorSum(planned.spec, planned.backend)
        up, down = transcript.bytes_up, transcript.bytes_down
        try:
            total = self.link.conduct(machine, broadcast, self.progress.last_opened())
        except RunEndedError:
            raise
        except SumFailedError as error:
            record.failure = str(error)
            return None
        finally:
            record.dropouts = machine.dropouts
            record.bytes_up, record.bytes_down = (
                transcript.bytes_up - up,
                transcript.bytes_down - down,
            )
        if planned.step.kept:
            self.progress.add_certificate(total.certificate)
        record.survivors, sizes = len(total.survivors), None
        if groups := planned.groups:
            survivors = set(total.survivors)
            sizes = groups.sizes(survivors)
            record.smallest_group = min(len(survivors & group.keys()) for group in groups.shares)
        values = {name: torch.from_numpy(value) for name, value in total.values.items()}
        return Sum(values, total.survivors, sizes)
