"""Hand each round's figures to a function of the user's."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from secure_fed.coordinator.monitor import Monitor
from secure_fed.coordinator.progress import RoundRecord, StepRecord
from secure_fed.protocols.messages import Phase

if TYPE_CHECKING:
    from secure_fed.learning.trainer import TrainingJob


@dataclass(frozen=True)
class RoundFigures:
    """What the coordinator measured in one round. `simulate` passes it to `on_round`.

    Attributes:
        round: The round's number, from 1.
        scores: The task's chief scores by name, such as `auc`. It is empty if the round was not
            scored. Some scores of the sites' held-out rows, and under DP all, come only in the last
            round.
        notes: The method's other figures, as in this round's `notes` in `metrics.json`.
        seconds: The time that the round's steps took.
        bytes_up: The bytes that all the sites sent in the round.
        bytes_down: The bytes that they received.
    """

    round: int
    scores: Mapping[str, float]
    notes: Mapping[str, Any]
    seconds: float
    bytes_up: int
    bytes_down: int


class CallingBack(Monitor):
    """Passes each event on to another monitor, and calls `on_round` when a round has been saved."""

    def __init__(self, monitor: Monitor, on_round: Callable[[RoundFigures], object]) -> None:
        self._monitor, self._on_round = monitor, on_round
        self._steps = defaultdict[int, list[StepRecord]](list)

    def stage_started(self, round_: int, name: str) -> None:
        self._monitor.stage_started(round_, name)

    def trained(self, job: "TrainingJob", rows: int) -> None:
        self._monitor.trained(job, rows)

    def waiting(self, sites: list[str], phase: Phase | None, seconds: float) -> None:
        self._monitor.waiting(sites, phase, seconds)

    def stage_finished(self, record: StepRecord) -> None:
        self._monitor.stage_finished(record)
        self._steps[record.round].append(record)

    def round_finished(self, record: RoundRecord) -> None:
        self._monitor.round_finished(record)
        steps = self._steps.pop(record.round, [])
        self._on_round(
            RoundFigures(
                record.round,
                dict(record.scores),
                copy.deepcopy(record.notes),
                sum(step.seconds for step in steps),
                sum(step.bytes_up for step in steps),
                sum(step.bytes_down for step in steps),
            )
        )
