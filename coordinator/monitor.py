"""How a run tells its operator what it is doing, and learns that it should pause."""

from secure_fed.coordinator.progress import RoundRecord, StepRecord
from secure_fed.learning.trainer import TrainingJob
from secure_fed.protocols.messages import Phase


class Monitor:
    """Ignores everything. Override what is of interest."""

    stop_requested = False  # honoured between stages, so that no sum is spent

    def stage_started(self, round_: int, name: str) -> None:
        pass

    def trained(self, job: TrainingJob, rows: int) -> None:
        """A party in this process has taken a training step."""

    def waiting(self, sites: list[str], phase: Phase | None, seconds: float) -> None:
        """A deployment has waited long for these sites: in a phase of a sum, or to connect."""

    def stage_finished(self, record: StepRecord) -> None:
        pass

    def round_finished(self, record: RoundRecord) -> None:
        pass
