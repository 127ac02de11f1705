"""Classification: each row has one of `data.classes`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from secure_fed.scores import classes
from secure_fed.tasks.base import UNLABELLED, Task, log_odds, quoted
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


class Classification(Task):
    """Predict one class. A label is the class's number as an int64, or `UNLABELLED`."""

    name = "classification"
    needed_keys, optional_keys = ("classes",), ("label", "prevalence")
    headline = ("accuracy", "auc")
    has_classes = counts_each_row_once = True
    head_rate = 0.3  # the curvature of this loss is at most 1/2, and that of others about 1

    def __init__(self, data: Data) -> None:
        super().__init__(data)
        names, label = data.classes, repr(data.label) if data.label else "a class"
        self.outputs, self.output_names, self.has_threshold = len(names), names, len(names) == 2
        self.expected_scores = ("accuracy",) if len(names) > 2 else self.headline
        self.columns = ["prediction", *(f"p_{name}" for name in names)]
        self.title, self.outcome = f"{len(names)} classes", f"{label}, one of {quoted(names)}"
        self.events_are = f"positive ({''.join(names[1:2])})"

    def conflicts(self) -> Iterator[str]:
        if self.data.prevalence and self.outputs > 2:
            yield f"data.prevalence is for two classes, not {self.outputs}; remove it"
        yield from super().conflicts()

    def no_labels(self, rows: int) -> NDArray[Any]:
        return np.full(rows, UNLABELLED, np.int64)

    def read_labels(self, cells: LabelCells) -> NDArray[Any]:
        return cells.classes(cells.columns[0])

    def made_up_labels(self, rows: int) -> Tensor:
        return torch.arange(rows) % self.outputs

    def first_head(self, random: Tensor) -> Tensor:
        if self.data.prevalence is None:
            return random
        prior = torch.tensor([-0.5, 0.5]) * log_odds(self.data.prevalence)
        return random + constant_head(random, prior)

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(outputs, y)

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def score_rows(
        self, sheet: ScoreSheet, p: NDArray[Any], y: NDArray[Any], threshold: float
    ) -> None:
        weights, count, predicted = sheet.sample.totals, p.shape[1], p.argmax(1)
        cells = weights.binned(y * count + predicted, count * count)
        classes.add_confusion(sheet, cells.reshape(count, count))
        if count == 2:
            classes.add_ranking(sheet, classes.Ranking.of_rows(p[:, 1], y, weights), threshold)
            return
        gaps = np.square(p - classes.one_hot(y, count)).sum(1) / 2  # as with two classes
        sheet.add("brier", weights @ gaps / weights.sum())
        confidence = classes.Ranking.of_rows(p.max(1), predicted == y, weights)
        sheet.keys["calibration"] = classes.calibration(sheet.sample, confidence)

    def score_table(self, terms: Terms) -> ScoreTable:
        meaning = "counts of outcomes on held-out rows"
        if self.outputs > 2:
            return ScoreTable("confusion", meaning, (self.outputs, self.outputs))
        cuts = risk_cuts(terms, 8, self.data.prevalence or 0.5)
        return ScoreTable(
            "score_histogram",
            meaning,
            (2, len(cuts) + 1),
            cuts=cuts,
            threshold=terms.evaluation.threshold,
        )

    def table_entries(
        self, table: ScoreTable, p: NDArray[Any], y: NDArray[Any]
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        called = table.binned(p[:, 1]) if table.cuts else classes.one_hot(p.argmax(1), self.outputs)
        return classes.one_hot(y, self.outputs), called

    @property
    def mean_scores(self) -> tuple[str, ...]:
        return "accuracy", "brier"

    def mean_score_values(
        self, table: ScoreTable, p: NDArray[Any], y: NDArray[Any]
    ) -> NDArray[Any]:
        gaps = np.square(p - classes.one_hot(y, self.outputs)).sum(1) / 2
        called = p[:, 1] >= 0.5 if self.has_threshold else p.argmax(1)  # as in the table
        return np.stack([called == y, gaps], 1)

    def cells(self, table: ScoreTable) -> Cells:
        if not table.cuts:
            return super().cells(table)
        return RiskCells(len(table.cuts) + 1, first_cuts=table.calls, shared_cut=table.calls[-1])

    def score_totals(self, sheet: ScoreSheet, table: ScoreTable, threshold: float) -> float:
        confusion = sheet.sample.totals
        if table.cuts:
            ranking = classes.Ranking.of_bins(sheet.sample.totals, table.cuts)
            classes.add_ranking(sheet, ranking, threshold)
            confusion = ranking.confusion(0.5)
        classes.add_confusion(sheet, confusion)
        return float(confusion.sum())

    def calls(self, p: NDArray[Any], threshold: float | None) -> list[list[str]]:
        chosen = p.argmax(1) if threshold is None else (p[:, 1] >= threshold).astype(int)
        return [[self.data.classes[number]] for number in chosen.tolist()]
