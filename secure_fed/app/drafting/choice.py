"""What the user told `init`."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from secure_fed.app.drafting.disclosure import MIN_CELL
from secure_fed.data.table_file import TableFile
from secure_fed.errors import InputError
from secure_fed.study.keys.data_keys import MAX_LABELS, FileLayout
from secure_fed.study.keys.spelling import normalise
from secure_fed.tasks import BUILT_IN_TASKS, DEFAULT_TASK


@dataclass(frozen=True)
class Choice:
    """What the user asked `init` to predict. With no labels, the label is guessed."""

    task: str = DEFAULT_TASK
    labels: Sequence[str] = ()
    time: str | None = None
    event: Sequence[str] = ()
    censored: Sequence[str] = ()
    left_out: Sequence[str] = ()  # columns
    layout: FileLayout = field(default_factory=FileLayout)
    method: str | None = None
    is_analysis: bool = False  # whether the method is an analysis, such as glm
    min_cell: int = MIN_CELL
    window: tuple[float, float] | None = None  # for images of over 8 bits

    @classmethod
    def of(cls, task: str | None, labels: Sequence[str], time: str | None) -> "Choice":
        """A time implies survival, and several labels multilabel."""
        implied = "survival" if time else "multilabel" if len(labels) > 1 else "classification"
        task = task or implied
        if task not in BUILT_IN_TASKS:
            raise InputError(f"--task is {task!r:.60}; give one of {', '.join(BUILT_IN_TASKS)}")
        if time and task != "survival":
            raise InputError(f"--time is for survival, not {task}; leave it out")
        if len(labels) > (MAX_LABELS if task == "multilabel" else 1):
            raise InputError(
                f"--label is given {len(labels)} times; give it once, or up to {MAX_LABELS} times "
                "with --task multilabel"
            )
        return cls(task, labels, time)

    def __post_init__(self) -> None:
        if self.event and self.task == "regression":
            raise InputError("--event is for classes, and the task is regression; leave it out")
        if self.censored and self.task != "survival":
            raise InputError("--censored is for survival; give --time, or leave it out")

    def columns(self, site: TableFile, guess: Callable[[], str]) -> list[str]:
        """The labels, and then any time. A multilabel's may be one list with commas."""
        labels = list(self.labels)
        if self.task == "multilabel":
            parts = ([text] if text in site else text.split(",") for text in labels)
            labels = [name for names in parts for name in names]
            if len(labels) < 2:
                raise InputError("multilabel needs several columns; give --label for each")
        if self.task == "survival" and not (self.time and labels):
            raise InputError(
                "survival needs two columns; give --time for the time that a row was followed, "
                "and --label for whether that ended in the event"
            )
        names = [*(labels or [guess()]), *([self.time] if self.time else [])]
        for name, count in Counter(map(normalise, names)).items():
            if count > 1:
                raise InputError(f"--label and --time name {name!r} twice; name each column once")
        return names
