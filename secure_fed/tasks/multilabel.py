"""Multilabel classification: any of `data.labels` may apply to a row."""

from __future__ import annotations

import math
import statistics
from typing import TYPE_CHECKING, Any

import numpy as np

from secure_fed.scores import classes
from secure_fed.tasks.base import Task, is_flag, log_odds, quoted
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


class Multilabel(Task):
    """Predict which of `data.labels` apply. Each is a float64: 0, 1, or NaN if unknown."""

    name = "multilabel"
    needed_keys, optional_keys = ("classes", "labels"), ("positive", "prevalence")
    headline = ("auc",)

    def __init__(self, data: Data) -> None:
        super().__init__(data)
        self.outputs, self.output_names, self.has_threshold = len(data.labels), data.labels, True
        self.label_shape = (self.outputs,)
        self.columns = [f"{kind}_{name}" for kind in ("prediction", "p") for name in data.labels]
        self.label_form = f"{self.outputs} values, each 0, 1 or NaN"
        self.outcome = f"which of {quoted(data.labels)} apply"

    def read_labels(self, cells: LabelCells) -> NDArray[Any]:
        return np.stack([cells.flags(name) for name in cells.columns], 1)

    def lacks_label(self, y: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(np.isnan(y).all(1))

    def accepts(self, y: NDArray[Any]) -> bool:
        return is_flag(y)

    def made_up_labels(self, rows: int) -> Tensor:
        return ((torch.arange(rows)[:, None] + torch.arange(self.outputs)) % 2).double()

    def first_head(self, random: Tensor) -> Tensor:
        return random + constant_head(random, log_odds(self.data.prevalence or 0.5))

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Return the binary cross-entropy. A label that a row lacks adds nothing to it."""
        known, wanted = (~y.isnan()).to(outputs), y.nan_to_num().to(outputs)
        total = F.binary_cross_entropy_with_logits(outputs, wanted, known, reduction="sum")
        return total / (len(y) * math.sqrt(y.shape[1]))  # more labels do not lengthen a step

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def score_rows(
        self, sheet: ScoreSheet, p: NDArray[Any], y: NDArray[Any], threshold: float
    ) -> None:
        pairs = zip(p.T, y.T, strict=True)
        rankings = [classes.Ranking.of_rows(*pair, sheet.sample.totals) for pair in pairs]
        classes.add_labels(sheet, dict(zip(self.data.labels, rankings, strict=True)), threshold)

    def score_table(self, terms: Terms) -> ScoreTable:
        cuts = risk_cuts(terms, 3, self.data.prevalence or 0.2)
        meaning = "counts of each label's outcomes on held-out rows"
        shape = 1, self.outputs * 2 * (len(cuts) + 1)
        return ScoreTable(
            "score_histograms",
            meaning,
            shape,
            math.sqrt(self.outputs),
            cuts,
            threshold=terms.evaluation.threshold,
        )

    def table_entries(
        self, table: ScoreTable, p: NDArray[Any], y: NDArray[Any]
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        outcomes = np.stack([y == 0, y == 1], 2)
        bins = table.binned(p.flatten()).reshape(*p.shape, len(table.cuts) + 1)
        only_line = np.ones((len(y), 1), bool)
        return only_line, (outcomes[..., None] & bins[:, :, None]).reshape(len(y), table.shape[1])

    @property
    def mean_scores(self) -> tuple[str, ...]:
        return ("brier",)

    def mean_score_values(
        self, table: ScoreTable, p: NDArray[Any], y: NDArray[Any]
    ) -> NDArray[Any]:
        gaps = np.square(p - y)
        with np.errstate(invalid="ignore"):
            return np.asarray(np.nansum(gaps, 1) / (~np.isnan(gaps)).sum(1))[:, None]

    def cells(self, table: ScoreTable) -> Cells:
        return RiskCells(len(table.cuts) + 1, labels=self.outputs, first_cuts=table.calls)

    def score_totals(self, sheet: ScoreSheet, table: ScoreTable, threshold: float) -> float:
        histograms = sheet.sample.totals.reshape(self.outputs, 2, -1)
        rankings = [classes.Ranking.of_bins(histogram, table.cuts) for histogram in histograms]
        classes.add_labels(sheet, dict(zip(self.data.labels, rankings, strict=True)), threshold)
        counts = histograms.value.sum((1, 2)).tolist()
        return float(statistics.median_low(counts) if sheet.sample.noise else max(counts))

    def calls(self, p: NDArray[Any], threshold: float | None) -> list[list[str]]:
        return [list(map(str, row)) for row in (p >= (threshold or 0.5)).astype(int).tolist()]
