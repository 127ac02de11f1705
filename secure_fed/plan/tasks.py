"""What a study predicts, as far as its plan needs to know. `learning/tasks.py` computes it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from secure_fed.plan.steps import Summand
from secure_fed.schema.data_keys import Data

FINE_BINS = 100


@dataclass(frozen=True)
class Task:
    """The head's size, and the tallies over held-out rows from which the scores follow."""

    name: str
    outputs: Callable[[Data], int]  # the head's rows
    # Given whether DP is on: the tables, and the most in L2 that one row adds to them all.
    tallies: Callable[[Data, bool], tuple[tuple[Summand, ...], float]]


@dataclass(frozen=True)
class Scores:
    """How well a model does on some labelled rows."""

    rows: int
    accuracy: float
    auc: float | None  # for two classes, when both occur
    confusion: list[list[int]]  # [true class][predicted class]
    balanced_accuracy: float | None = None
    calibration: list[list[float]] = field(default_factory=list)  # [predicted, observed, rows]

    @property
    def calibration_error(self) -> float | None:
        """The mean gap between the predicted and the observed rate."""
        gaps = [abs(predicted - observed) * rows for predicted, observed, rows in self.calibration]
        return sum(gaps) / self.rows if gaps else None


def _outcome_counts(data: Data, private: bool) -> tuple[tuple[Summand, ...], float]:
    classes, bins = len(data.classes), 5 if private else FINE_BINS  # each bin brings its own noise
    tables = [Summand("confusion", (classes, classes), kind="count")]
    if classes == 2:
        tables.append(Summand("score_histogram", (2, bins), kind="count"))
    return tuple(tables), math.sqrt(len(tables))


CLASSIFICATION = Task("classification", lambda data: len(data.classes), _outcome_counts)

MULTILABEL = Task("multilabel", lambda data: len(data.labels), lambda data, private: ((), 0.0))
REGRESSION = Task("regression", lambda data: 1, lambda data, private: ((), 0.0))
SURVIVAL = Task("survival", lambda data: len(data.time_bins), lambda data, private: ((), 0.0))

TASKS = {task.name: task for task in (CLASSIFICATION, MULTILABEL, REGRESSION, SURVIVAL)}
