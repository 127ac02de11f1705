"""Where a run stands and what it has measured: the checkpoint's notes. They need no torch."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from secure_fed.data.fingerprint import Fingerprint
from secure_fed.plan.scores import Scores
from secure_fed.protocols.blame import Dropout
from secure_fed.protocols.exclusions import Exclusions
from secure_fed.protocols.faults import Fault
from secure_fed.protocols.messages import EarlyEnd, HistoryLink, Position, Signed
from secure_fed.storage import read_notes
from secure_fed.upgrade.run_state import upgraded_checkpoint

FORMAT = 3


class StepRecord(Struct):
    """What happened in one stage of one round, and in its sum if it has one."""

    round: int
    name: str
    seconds: float = 0.0
    is_sum: bool = False
    survivors: int = 0
    failure: str | None = None
    bytes_up: int = 0
    bytes_down: int = 0
    dropouts: list[Dropout] = []
    smallest_group: int | None = None
    faults: list[Fault] = []
    narrowed: bool = False  # it failed, but it showed which site to leave out next
    attempts_repeated: int = 0


class RoundRecord(Struct):
    round: int
    notes: dict[str, Any] = {}
    scores: dict[str, float] = {}  # the task's headline, of any task

    def note(self, scores: Scores, names: Iterable[str]) -> None:
        """Keep the named scores, leaving out those that were not measured."""
        names = list(names)
        names += ["brier"] * ("accuracy" not in names)  # held-out rows give no AUC in each round
        self.scores = {name: v for name in names if (v := getattr(scores, name)) is not None}


class Progress(Struct):
    """All that the coordinator needs to resume a run, other than its tensors."""

    format: int = FORMAT
    plan: dict[str, Any] = {}  # all that the study's digest covers
    round: int = 1
    stage: int = 0  # the next one to run
    failed_rounds: int = 0  # in a row
    ended: str | None = None  # why a run of an earlier release could not go on
    early_end: EarlyEnd | None = None  # why it ends at the last model, before its last step
    steps: list[StepRecord] = []
    rounds: list[RoundRecord] = []
    scores: Scores | None = None  # the latest
    # The opened sums. A link is saved with its sum's result, before any site is shown it.
    links: tuple[HistoryLink, ...] = ()
    proof: tuple[Signed, ...] = ()  # of the newest link
    accepted_links: int = 0  # how many of them have a total that the sites have accepted
    rolled_back: Position | None = None  # the last sum begun, when a spoilt total was last undone
    model_signatures: dict[str, Signed] = {}
    data: dict[str, Fingerprint] = {}  # by the study's section
    transcript_entries: int = 0  # at the least
    update_sizes: dict[str, float] = {}  # from which the bounds of 16-bit updates follow
    exclusions: Exclusions = msgspec.field(default_factory=Exclusions, name="standing")


def read_progress(checkpoint: Path) -> Progress:
    """Read the progress from a checkpoint of any format, without its tensors."""
    return read_notes(checkpoint, FORMAT, Progress, upgraded_checkpoint)
