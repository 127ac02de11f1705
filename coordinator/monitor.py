"""The interface through which a run reports its progress, and learns that it should pause."""

from typing import TYPE_CHECKING

from secure_fed.coordinator.progress import RoundRecord, StepRecord
from secure_fed.protocols.messages import Phase

if TYPE_CHECKING:
    from secure_fed.learning.trainer import TrainingJob


class Monitor:
    """Receives the events of a run, and ignores them. A subclass overrides those that it needs."""

    stop_requested = False  # The run checks this between stages, so no sum is interrupted.

    def stage_started(self, round_: int, name: str) -> None:
        pass

    def trained(self, job: "TrainingJob", rows: int) -> None:
        """Called when a party in this process has taken a training step."""

    def waiting(self, sites: list[str], phase: Phase | None, seconds: float) -> None:
        """Called after a long wait for sites to answer in a phase or, with None, to connect."""

    def stage_finished(self, record: StepRecord) -> None:
        pass

    def round_finished(self, record: RoundRecord) -> None:
        pass
