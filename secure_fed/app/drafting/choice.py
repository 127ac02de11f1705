"""The options that the user gave to `init`."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from secure_fed.data.formats.source import Reading
from secure_fed.data.table_file import TableFile
from secure_fed.errors import InputError
from secure_fed.study.keys.data_keys import MAX_LABELS, FileLayout
from secure_fed.study.keys.spelling import normalise
from secure_fed.tasks import BUILT_IN_TASKS, DEFAULT_TASK, TASKS


def implied_task(labels: Sequence[str], time: str | None) -> str:
    """Return the task that `--label` and `--time` imply when `--task` is not given."""
    return "survival" if time else "multilabel" if len(labels) > 1 else DEFAULT_TASK


@dataclass(frozen=True)
class Choice:
    """The options of `init` that say how to survey the data, checked against each other."""

    task: str
    labels: Sequence[str]  # if there are none, the label is guessed
    time: str | None
    event: Sequence[str]
    censored: Sequence[str]
    patient: str | None
    left_out: Sequence[str]  # columns
    encoding: str
    layout: FileLayout
    method: str | None
    is_analysis: bool  # whether the method is an analysis, such as glm
    min_cell: int
    window: tuple[float, float] | None  # for images of over 8 bits
    channels: int | None = None  # of signals
    scaling: str | None = None  # of signals
    text: str | None = None  # the column of texts

    def __post_init__(self) -> None:
        task = self.task
        if task not in BUILT_IN_TASKS:
            raise InputError(f"--task is {task!r:.60}; give one of {', '.join(BUILT_IN_TASKS)}")
        if self.scaling not in (None, "channel", "window"):
            raise InputError(f"--scaling is {self.scaling!r:.60}; give channel or window")
        if self.time and not self.takes("time"):
            raise InputError(f"--time is for survival, not {task}; leave it out")
        if len(self.labels) > (MAX_LABELS if self.takes("labels") else 1):
            raise InputError(
                f"--label is given {len(self.labels)} times; give it once, or up to {MAX_LABELS} "
                "times with --task multilabel"
            )
        if self.event and not self.takes("classes"):
            raise InputError(f"--event is for classes, and the task is {task}; leave it out")
        if self.censored and not self.takes("time"):
            raise InputError("--censored is for survival; give --time, or leave it out")

    @property
    def reading(self) -> Reading:
        """What the options say of how to read each table."""
        names = [*self.labels, *filter(None, [self.time, self.text])]
        return Reading(self.encoding, self.layout, names, text=self.text)

    def takes(self, key: str) -> bool:
        """Return whether the task has this key in a study's `[data]` section."""
        return key in TASKS[self.task].needed_keys + TASKS[self.task].optional_keys

    def columns(self, site: TableFile, guess: Callable[[], str]) -> list[str]:
        """Return the names of the label columns, followed by that of the time column, if any."""
        labels = list(self.labels)
        if self.takes("labels"):  # one --label may list several, with commas
            labels = [n for text in labels for n in ([text] if text in site else text.split(","))]
            if len(labels) < 2:
                raise InputError("multilabel needs several columns; give --label for each")
        if self.takes("time") and not (self.time and labels):
            raise InputError(
                "survival needs two columns; give --time for the time that a row was followed, "
                "and --label for whether that ended in the event"
            )
        names = [*(labels or [guess()]), *([self.time] if self.time else [])]
        for name, count in Counter(map(normalise, names)).items():
            if count > 1:
                raise InputError(f"--label and --time name {name!r} twice; name each column once")
        return names
