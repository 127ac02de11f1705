"""What a task computes: each row's loss, and a head's predictions.

`plan/tasks.py` declares the same tasks, without torch. `data/rows.py` lays out their labels.
"""

import math
from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor

from secure_fed.study.keys.data_keys import Data


class TaskFunctions(ABC):
    """`outputs` are a head's, one row for each row of data, and `y` the labels as they are read."""

    def __init__(self, data: Data) -> None:
        self._data = data

    @abstractmethod
    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The mean of the rows' losses, each of which depends on its own row alone."""

    def link(self, outputs: Tensor) -> Tensor:
        """What a finished model returns: logits or, for regression, the label in its own units."""
        return outputs

    @abstractmethod
    def predictions(self, outputs: Tensor) -> Tensor:
        """(rows, columns): each class's or label's probability, the label's value, or the risk."""

    @abstractmethod
    def first_head(self, random: Tensor) -> Tensor:
        """Where training starts, given a random head."""

    @abstractmethod
    def made_up_labels(self, rows: int) -> Tensor:
        """For trying a method without data."""


def _constant_head(like: Tensor, outputs: float | Tensor) -> Tensor:
    head = torch.zeros_like(like)
    head[:, -1] = outputs
    return head


def _log_odds(rate: float) -> float:
    return math.log(rate / (1 - rate))


class Classification(TaskFunctions):
    """One of `data.classes` for each row."""

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(outputs, y)

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def first_head(self, random: Tensor) -> Tensor:
        if self._data.prevalence is None:
            return random
        prior = torch.tensor([-0.5, 0.5]) * _log_odds(self._data.prevalence)
        return random + _constant_head(random, prior)

    def made_up_labels(self, rows: int) -> Tensor:
        return torch.arange(rows) % len(self._data.classes)


class Multilabel(TaskFunctions):
    """Any of `data.labels` for each row. A label that a row lacks adds nothing to its loss."""

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        known, wanted = (~y.isnan()).to(outputs), y.nan_to_num().to(outputs)
        total = F.binary_cross_entropy_with_logits(outputs, wanted, known, reduction="sum")
        return total / (len(y) * math.sqrt(y.shape[1]))  # so a step's size does not grow with them

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def first_head(self, random: Tensor) -> Tensor:
        return random + _constant_head(random, _log_odds(self._data.prevalence or 0.5))

    def made_up_labels(self, rows: int) -> Tensor:
        return ((torch.arange(rows)[:, None] + torch.arange(len(self._data.labels))) % 2).double()


def label_scale(data: Data) -> tuple[float, float]:
    """The middle of a regression's `label_range`, and half its width."""
    low, high = data.label_range or (-1, 1)
    return (low + high) / 2, (high - low) / 2


class Regression(TaskFunctions):
    """A number for each row. The head gives it on a scale on which its range is -1 to 1."""

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Half the squared error, which grows only linearly past the width of the range."""
        middle, unit = label_scale(self._data)
        return F.huber_loss(outputs[:, 0], ((y - middle) / unit).to(outputs), delta=2.0)

    def link(self, outputs: Tensor) -> Tensor:
        middle, unit = label_scale(self._data)
        return middle + unit * outputs

    def predictions(self, outputs: Tensor) -> Tensor:
        return self.link(outputs.double())

    def first_head(self, random: Tensor) -> Tensor:
        return _constant_head(random, 0.0)

    def made_up_labels(self, rows: int) -> Tensor:
        return self.link(torch.linspace(-1, 1, rows, dtype=torch.float64))


class Survival(TaskFunctions):
    """Discrete-time hazards: each time bin's chance of the event, given none before it."""

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """A bin counts for the share of it that a censored row was followed through."""
        ends = y.new_tensor(self._data.time_bins)
        starts, time, event = F.pad(ends[:-1], (1, 0)), y[:, :1], y[:, 1:] == 1
        has_event = event & (time <= ends) & ((time > starts) | (starts == 0))
        followed = ((time - starts) / (ends - starts)).clamp(0, 1).masked_fill(has_event, 1)
        wanted, weights = has_event.to(outputs), followed.to(outputs)
        hazards = self.link(outputs)
        total = F.binary_cross_entropy_with_logits(hazards, wanted, weights, reduction="sum")
        return total / len(y)

    def link(self, outputs: Tensor) -> Tensor:
        """The hazards' log odds.

        What the outputs share is magnified. So all events teach one effect that holds at every
        time, as in proportional hazards, and a bin's own few events move it away only slowly.
        """
        return outputs + (math.sqrt(outputs.shape[1]) - 1) * outputs.mean(1, keepdim=True)

    def incidence(self, outputs: Tensor) -> Tensor:
        """The chance of the event by the end of each bin."""
        return -F.logsigmoid(-self.link(outputs)).cumsum(1).expm1()

    def predictions(self, outputs: Tensor) -> Tensor:
        return self.incidence(outputs).mean(1, keepdim=True)

    def first_head(self, random: Tensor) -> Tensor:
        hazard = 1 - (1 - (self._data.prevalence or 0.3)) ** (1 / len(random))
        return _constant_head(random, _log_odds(hazard) / math.sqrt(len(random)))

    def made_up_labels(self, rows: int) -> Tensor:
        times = torch.linspace(0, self._data.time_bins[-1], rows, dtype=torch.float64)
        return torch.stack([times, torch.arange(rows) % 2], 1)


_FUNCTIONS: dict[str, type[TaskFunctions]] = {
    "classification": Classification,
    "multilabel": Multilabel,
    "regression": Regression,
    "survival": Survival,
}


def task_of(data: Data) -> TaskFunctions:
    """The functions of the task that `data.task` names."""
    return _FUNCTIONS[data.task](data)
