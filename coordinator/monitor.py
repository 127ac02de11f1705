"""How a run tells its operator what it is doing, and learns that it should pause."""

from coordinator.checkpoint import RoundRecord, StepRecord
from secure_fed.learning.trainer import Phase


class Monitor:
    """Ignores everything. Override what is of interest."""

    stop_requested = False  # honoured between stages, so that no sum is spent

    def stage_started(self, round_: int, name: str) -> None:
        pass

    def trained(self, phase: Phase, rows: int) -> None:
        """A party in this process has taken a training step."""

    def stage_finished(self, record: StepRecord) -> None:
        pass

    def round_finished(self, record: RoundRecord) -> None:
        pass
