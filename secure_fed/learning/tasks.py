"""What a task computes: each row's loss, a head's predictions, and their scores.

`plan/tasks.py` declares the same tasks, without torch.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from secure_fed.learning import scores
from secure_fed.learning.heads import one_hot
from secure_fed.plan.steps import Summand
from secure_fed.plan.tasks import Scores
from secure_fed.schema.data_keys import Data


class TaskFunctions(Protocol):
    """`outputs` are a head's, one row for each row of data, and `y` the labels as they are read."""

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The mean of the rows' losses, each of which depends on its own row alone."""

    def predictions(self, outputs: Tensor) -> Tensor:
        """For classification, each class's probability."""

    def tally(self, p: Tensor, y: Tensor, tables: Sequence[Summand]) -> tuple[Tensor, Tensor]:
        """Two vectors for each row, whose outer product it adds to the tables, side by side."""

    def scores_from_tallies(self, tallies: Mapping[str, Tensor]) -> Scores | None:
        """From the tables' sums over all sites, which may be noised."""

    def scores(self, p: Tensor, y: Tensor) -> Scores | None:
        """From labelled rows at hand."""

    def made_up_labels(self, rows: int) -> Tensor:
        """For trying a method without data."""


class Classification:
    """One of `data.classes` for each row. A label is its class's number."""

    def __init__(self, data: Data) -> None:
        self._classes = len(data.classes)

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(outputs, y)

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def tally(self, p: Tensor, y: Tensor, tables: Sequence[Summand]) -> tuple[Tensor, Tensor]:
        return one_hot(y, self._classes), scores.outcome_columns(p, tables[-1].shape[1])

    def scores_from_tallies(self, tallies: Mapping[str, Tensor]) -> Scores | None:
        return scores.scores_from_counts(dict(tallies))

    def scores(self, p: Tensor, y: Tensor) -> Scores | None:
        return scores.score(p, y)

    def made_up_labels(self, rows: int) -> Tensor:
        return torch.arange(rows) % self._classes


_FUNCTIONS = {"classification": Classification}


def task_of(data: Data) -> TaskFunctions:
    """The functions of the task that `data.task` names."""
    return _FUNCTIONS[data.task](data)
