"""Regression: each row has a number, which should lie within `data.label_range`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from secure_fed.tasks.base import FEW_OUTSIDE, Task
from secure_fed.tasks.deferred import F, torch
from secure_fed.tasks.head import constant_head
from secure_fed.tasks.score_table import ScoreTable

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

    from secure_fed.data.labels import LabelCells
    from secure_fed.plan.terms import Terms
    from secure_fed.scores.derivatives import Smooth
    from secure_fed.scores.sample import ScoreSheet
    from secure_fed.study.keys.data_keys import Data

_CALIBRATION_BINS = 10
# In the score table, labels and errors are held within so many half-widths of the label's range.
_REACH, _REACH_UNDER_DP = 4.0, 1.0


class Regression(Task):
    """Predict a number. The head gives it on a scale on which its range is -1 to 1.

    A label is a float64, or NaN.
    """

    name = "regression"
    needed_keys, optional_keys = ("label_range",), ("label",)
    headline = ("rmse", "r2")
    predicts_probabilities = table_has_counts = False
    telling_rows_are = ", not counting those who share their site's commonest label"

    def __init__(self, data: Data) -> None:
        super().__init__(data)
        low, high = data.label_range or (-1.0, 1.0)
        self._range, self._middle, self._unit = (low, high), (low + high) / 2, (high - low) / 2

    def conflicts(self) -> Iterator[str]:
        if self._unit <= 0:
            given = self.data.label_range
            yield f"data.label_range is {given}; give [low, high] with low below high"
        yield from super().conflicts()

    def read_labels(self, cells: LabelCells) -> NDArray[Any]:
        return cells.numbers(cells.columns[0])

    def label_warnings(self, y: NDArray[Any]) -> Iterator[str]:
        low, high = self._range
        outside, width = int(((y < low) | (y > high)).sum()), high - low
        if outside > FEW_OUTSIDE or ((y < low - width) | (y > high + width)).any():
            yield (
                f"{outside} labels are outside data.label_range; check their units, and that "
                "none is a code for missing"
            )

    def made_up_labels(self, rows: int) -> Tensor:
        return self.link(torch.linspace(-1, 1, rows, dtype=torch.float64))

    def first_head(self, random: Tensor) -> Tensor:
        return constant_head(random, 0.0)

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Return the Huber loss, which grows only linearly past the width of the range."""
        return F.huber_loss(outputs[:, 0], ((y - self._middle) / self._unit).to(outputs), delta=2.0)

    def link(self, outputs: Tensor) -> Tensor:
        """Return the label in its own units."""
        return self._middle + self._unit * outputs

    def predictions(self, outputs: Tensor) -> Tensor:
        return self.link(outputs.double())

    def score_rows(
        self, sheet: ScoreSheet, p: NDArray[Any], y: NDArray[Any], threshold: float
    ) -> None:
        predicted = p[:, 0]
        _add_moments(sheet, sheet.sample.totals @ _moments(y - y.mean(), predicted - y), 1.0)
        tenths = np.array_split(predicted.argsort(kind="stable"), min(_CALIBRATION_BINS, len(y)))
        means = [[float(predicted[own].mean()), float(y[own].mean()), len(own)] for own in tenths]
        sheet.keys["calibration"] = means

    def score_table(self, terms: Terms) -> ScoreTable:
        """Return a table for the totals of `_moments`. Under DP it lacks the last one."""
        meaning = "the labels and errors of held-out rows, and their squares"
        if terms.private:
            return ScoreTable("moments", meaning, (1, 4), 2.0)
        rows = max(site.rows for site in terms.sites.values()) * terms.evaluation.holdout + 10
        bound = float(math.ceil(rows * (1024 if self.data.patient else 64)))
        return ScoreTable("moments", meaning, (1, 5), 2.0, bound=bound, is_over_all_rows=True)

    def table_entries(
        self, table: ScoreTable, p: NDArray[Any], y: NDArray[Any]
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        reach = _REACH if table.bound else _REACH_UNDER_DP
        scaled = ((v / self._unit).clip(-reach, reach) for v in (y - self._middle, p[:, 0] - y))
        return np.ones((len(y), 1), bool), _moments(*scaled)[:, : table.shape[1]]

    def telling_rows(self, y: NDArray[Any]) -> NDArray[Any]:
        """Leave out the commonest label, since the totals would give away a few other ones."""
        values, counts = np.unique(y, return_counts=True)
        if len(values) == len(y):
            return super().telling_rows(y)
        return np.asarray(y != values[counts.argmax()])

    def score_totals(self, sheet: ScoreSheet, table: ScoreTable, threshold: float) -> float:
        _add_moments(sheet, sheet.sample.totals[0], self._unit)
        return float(sheet.sample.totals[0, 0])


def _moments(y: NDArray[Any], errors: NDArray[Any]) -> NDArray[Any]:
    """Return for each row 1, the label, its square, the error's square and the error's size."""
    return np.stack([np.ones_like(y), y, y**2, errors**2, abs(errors)], 1)


def _add_moments(sheet: ScoreSheet, totals: Smooth, unit: float) -> None:
    """Add RMSE, MAE and R² from the totals of `_moments`, which are in multiples of `unit`."""
    sample, (rows, labels, squares, errors, *sizes) = sheet.sample, totals
    if not sample.is_clear(rows) or (sample.noise and not sample.is_clear(errors)):
        return
    sheet.add("rmse", unit * (errors / rows) ** 0.5)
    for size in sizes:
        sheet.add("mae", unit * size / rows)
    spread = squares - labels**2 / rows
    if sample.is_clear(spread - 1e-9 * squares):  # labels that are all the same leave rounding
        sheet.add("r2", 1 - errors / spread)
