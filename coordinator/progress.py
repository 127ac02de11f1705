"""Where a run stands and what it has measured: the checkpoint's notes. They need no torch."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from secure_fed.data.fingerprint import Fingerprint
from secure_fed.plan.schedule import Schedule
from secure_fed.plan.scores import Scores
from secure_fed.protocols.faults import Fault
from secure_fed.protocols.history import INHERITED, History
from secure_fed.protocols.inquiry import Dropout
from secure_fed.protocols.messages import HistoryLink, Phase, Signed
from secure_fed.protocols.standing import Standing
from secure_fed.protocols.wire import RunContext
from secure_fed.storage import read_notes

FORMAT = 2
CHECKPOINT_FILE = "checkpoint.safetensors"


class StepRecord(Struct):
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


class RoundRecord(Struct):
    round: int
    accuracy: float | None = None
    auc: float | None = None
    notes: dict[str, Any] = {}
    scores: dict[str, float] = {}  # the task's headline, of any task

    def note(self, scores: Scores, names: Iterable[str]) -> None:
        """Keep those of these scores that there are."""
        self.accuracy, self.auc = scores.accuracy, scores.auc
        self.scores = {name: v for name in names if (v := getattr(scores, name)) is not None}


class Progress(Struct):
    format: int = FORMAT
    round: int = 1
    stage: int = 0  # the next one to run
    failed_rounds: int = 0  # in a row
    ended: str | None = None  # why the run may not go on
    steps: list[StepRecord] = []
    rounds: list[RoundRecord] = []
    scores: Scores | None = None  # the latest
    # The opened sums. A link is saved with its sum's result, before any site is shown it.
    links: tuple[HistoryLink, ...] = ()
    proof: tuple[Signed, ...] = ()  # of the newest link
    model_signatures: dict[str, Signed] = {}
    data: dict[str, Fingerprint] = {}  # by the study's section
    transcript_entries: int = 0  # at the least
    update_sizes: dict[str, float] = {}  # from which the bounds of 16-bit updates follow
    standing: Standing = msgspec.field(default_factory=Standing)


def read_progress(checkpoint: Path) -> Progress:
    """As the last stage left it."""
    return read_notes(checkpoint, FORMAT, Progress)


def upgrade(progress: Progress, schedule: Schedule, context: RunContext) -> None:
    """Format 1 kept no history, but its records say who was in each opened sum."""
    if progress.format == FORMAT:
        return
    links, history = [], History(context)
    for record in progress.steps:
        if record.is_sum and not record.failure:
            early = (Phase.ADVERTISE_KEYS, Phase.SHARE_KEYS, Phase.MASKED_INPUT)
            lost = {dropout.site for dropout in record.dropouts if dropout.phase in early}
            survivors = [site for site in context.sites if site not in lost]
            position = schedule.position(record.round, record.name)
            links.append(history.link(position, INHERITED, survivors))
    progress.format, progress.links = FORMAT, tuple(links)
