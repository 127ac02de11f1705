"""Survival: each row has a time, and whether its follow-up then ended in the event."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from secure_fed.errors import InputError
from secure_fed.scores import classes, concordance
from secure_fed.study.keys.spelling import category_key, listing, normalise
from secure_fed.tasks.base import Task, is_flag, log_odds
from secure_fed.tasks.deferred import F, torch
from secure_fed.tasks.head import constant_head
from secure_fed.tasks.risk_cells import RiskCells
from secure_fed.tasks.score_table import ScoreTable, risk_cuts

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

    from secure_fed.data.labels import LabelCells
    from secure_fed.plan.terms import Terms
    from secure_fed.scores.sample import ScoreSheet
    from secure_fed.study.keys.data_keys import Data
    from secure_fed.tasks.cells import Cells

COMPETING = 2.0  # what an analysis gets in the place of 1, for another kind of event
_TIME_SLOTS, _TIME_SLOTS_UNDER_DP = 16, 3


class Survival(Task):
    """Predict discrete-time hazards: each time bin's chance of the event, if none came before.

    A label is two float64 values, or two NaN: the time, then 1 for an event or 0 for censoring.
    """

    name = "survival"
    needed_keys = ("classes", "time_bins")
    optional_keys = ("label", "time", "positive", "competing", "prevalence")
    headline = ("concordance",)
    counts_each_row_once = True
    unscorable = "these rows have no event that another row outlives"

    def __init__(self, data: Data) -> None:
        super().__init__(data)
        self.outputs, self.label_shape, self.columns = len(data.time_bins), (2,), ["risk"]
        self.label_form = "a time that is not negative, and then 1 for the event or 0 for censoring"
        self.outcome = f"the risk of {data.label or 'the event'!r} over {data.time or 'time'!r}"

    def conflicts(self) -> Iterator[str]:
        data = self.data
        others = set(map(category_key, data.classes)) - {*map(category_key, data.positive_classes)}
        if not set(map(category_key, data.competing)) <= others:
            fix = "list some of data.classes, but not the event"
            yield f"data.competing is {data.competing}; {fix}"
        if data.time and data.label and normalise(data.time) == normalise(data.label):
            fix = "data.label is the event's column"
            yield f"data.time and data.label are both {data.time!r}; {fix}"
        if any(start >= end for start, end in pairwise([0, *data.time_bins])):
            yield "data.time_bins is not in order; give each bin's end, rising from above 0"
        yield from super().conflicts()
        if data.kind in ("table", "text") and data.time is None:
            yield "data.time is missing; name the column of times to the event or to censoring"

    def read_labels(self, cells: LabelCells) -> NDArray[Any]:
        time, event = cells.columns
        times = cells.numbers(time)
        complaint = f"is a negative time; correct it, or list it in data.label_missing.{time}"
        cells.refuse(time, times < 0, complaint)
        competing = dict.fromkeys(self.data.competing, 0.0 if self.data.scaled else COMPETING)
        y = np.stack([times, cells.flags(event, competing)], 1)
        return np.where(np.isnan(y).any(1, keepdims=True), np.nan, y)

    def accepts(self, y: NDArray[Any]) -> bool:
        return is_flag(y[:, 1:]) and not (y[:, 0] < 0).any()

    def label_warnings(self, y: NDArray[Any]) -> Iterator[str]:
        events = int((y[:, 1] == 1).sum())
        if late := events - self._events_in_bins(y):
            yield f"{late} events come after the last of data.time_bins, and count as censored"
        if not events:
            event = listing(self.data.positive_classes)
            yield f"no row has the event, {event}; check data.positive"

    def check_learnable(self, labels: Sequence[NDArray[Any]]) -> None:
        if not any(map(self._events_in_bins, labels)):
            raise InputError(
                f"the sites have no events in {self.data.label or 'the label'!r} up to the time "
                f"{self.data.time_bins[-1]:g}; check data.positive and data.time_bins"
            )

    def _events_in_bins(self, y: NDArray[Any]) -> int:
        return int((y[y[:, 0] <= self.data.time_bins[-1], 1] == 1).sum())

    def made_up_labels(self, rows: int) -> Tensor:
        times = torch.linspace(0, self.data.time_bins[-1], rows, dtype=torch.float64)
        return torch.stack([times, torch.arange(rows) % 2], 1)

    def first_head(self, random: Tensor) -> Tensor:
        hazard = 1 - (1 - (self.data.prevalence or 0.3)) ** (1 / self.outputs)
        return constant_head(random, log_odds(hazard) / math.sqrt(self.outputs))

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Return the negative log-likelihood. A censored row counts for part of its last bin."""
        ends = y.new_tensor(self.data.time_bins)
        starts, time, event = F.pad(ends[:-1], (1, 0)), y[:, :1], y[:, 1:] == 1
        has_event = event & (time <= ends) & ((time > starts) | (starts == 0))
        followed = ((time - starts) / (ends - starts)).clamp(0, 1).masked_fill(has_event, 1)
        wanted, weights = has_event.to(outputs), followed.to(outputs)
        hazards = self.link(outputs)
        total = F.binary_cross_entropy_with_logits(hazards, wanted, weights, reduction="sum")
        return total / len(y)

    def link(self, outputs: Tensor) -> Tensor:
        """Return the log odds of the hazards.

        What the outputs share is magnified. So all events teach one effect that holds at every
        time, as in proportional hazards, and a bin's own few events move it away only slowly.
        """
        return outputs + (math.sqrt(outputs.shape[1]) - 1) * outputs.mean(1, keepdim=True)

    def predictions(self, outputs: Tensor) -> Tensor:
        """Return the risk: the chance of the event by the end of a bin, averaged over the bins."""
        incidence = -F.logsigmoid(-self.link(outputs)).cumsum(1).expm1()
        return incidence.mean(1, keepdim=True)

    def score_rows(
        self, sheet: ScoreSheet, p: NDArray[Any], y: NDArray[Any], threshold: float
    ) -> None:
        event = (y[:, 1] == 1).astype(np.float64)
        concordance.add_survival(sheet, p[:, 0], y[:, 0], event, sheet.sample.totals)

    def score_table(self, terms: Terms) -> ScoreTable:
        ends = self.data.time_bins
        if terms.private:
            times = ends[:: -math.ceil(len(ends) / _TIME_SLOTS_UNDER_DP)][::-1]
        else:
            parts = math.ceil(_TIME_SLOTS / len(ends))
            spans = pairwise([0.0, *ends])
            times = [b - (b - a) * n / parts for a, b in spans for n in reversed(range(parts))]
        cuts = risk_cuts(terms, 4, (self.data.prevalence or 0.3) / 2)
        meaning = "counts of held-out rows by time, event and predicted risk"
        shape = 2 * (len(times) + 1), len(cuts) + 1
        return ScoreTable("follow_up", meaning, shape, cuts=cuts, times=tuple(times))

    def table_entries(
        self, table: ScoreTable, p: NDArray[Any], y: NDArray[Any]
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        slots = np.searchsorted(table.times, y[:, 0])
        return classes.one_hot(2 * slots + y[:, 1].astype(int), table.shape[0]), table.binned(
            p[:, 0]
        )

    def cells(self, table: ScoreTable) -> Cells:
        return RiskCells(len(table.cuts) + 1, len(table.times) + 1)

    def score_totals(self, sheet: ScoreSheet, table: ScoreTable, threshold: float) -> float:
        """Score the table as weighted rows, where the rows of a cell tie in time and risk."""
        axes = [*table.times, math.inf], [0, 1], range(len(table.cuts) + 1)
        cells = np.meshgrid(*(np.array(a, np.float64) for a in axes), indexing="ij")
        time, event, risk = (axis.flatten() for axis in cells)
        concordance.add_survival(sheet, risk, time, event, sheet.sample.totals.reshape(-1))
        return float(sheet.sample.totals.sum())
