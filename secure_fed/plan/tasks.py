"""What a study predicts, as far as its plan needs to know. `learning/tasks.py` computes it."""

from collections.abc import Callable
from dataclasses import dataclass

from secure_fed.study.keys.data_keys import Data


@dataclass(frozen=True)
class Task:
    """The head's size, and the scores by which the rounds are followed, the chief one first."""

    name: str
    outputs: Callable[[Data], int]  # the head's rows
    headline: tuple[str, ...]


TASKS = {
    task.name: task
    for task in (
        Task("classification", lambda data: len(data.classes), ("accuracy", "auc")),
        Task("multilabel", lambda data: len(data.labels), ("auc",)),
        Task("regression", lambda data: 1, ("rmse", "r2")),
        Task("survival", lambda data: len(data.time_bins), ("concordance",)),
    )
}
