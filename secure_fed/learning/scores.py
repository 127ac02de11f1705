"""Score a model's predictions: on rows at hand, or from the table that the sites sum."""

import math
import statistics
from collections.abc import Iterable

import torch
from scipy.special import stdtrit
from torch import Tensor

from secure_fed.data.rows import Rows
from secure_fed.plan.scores import Scores
from secure_fed.scores.sample import Sample, ScoreSheet
from secure_fed.study.keys.data_keys import Data
from secure_fed.tasks import task_of
from secure_fed.tasks.score_table import ScoreTable

_GROUPS, _FEWEST_GROUPS = 20, 10


def exact(p: Tensor) -> Tensor:
    """Return predictions as they are scored: numbers in float64, and masks as they are."""
    return p.double() if p.is_floating_point() else p


@torch.enable_grad()
def score_rows(
    data: Data, p: Tensor, y: Tensor, patients: Tensor | None = None, threshold: float | None = None
) -> Scores:
    """Return the exact scores of the task's predictions `p`. The threshold is 0.5 by default."""
    sheet = ScoreSheet(Sample.of_rows(len(y), patients))
    task_of(data).score_rows(sheet, exact(p.detach()).nan_to_num(), y, threshold or 0.5)
    return Scores(len(y), None if patients is None else int(sheet.sample.units), **sheet.keys)


@torch.enable_grad()
def score_totals(
    data: Data,
    table: ScoreTable,
    totals: Tensor,
    noise: float = 0.0,
    threshold: float | None = None,
) -> Scores | None:
    """Return the scores that a summed score table shows, or None if it shows no row.

    `noise` is the standard deviation of DP's noise on each total.
    """
    task, totals = task_of(data), totals.double()
    # Under DP a patient's rows weigh 1 in all, and otherwise they are not told apart.
    independent = task.table_has_counts and (noise > 0 or not data.patient)
    sample = Sample.of_counts(totals, noise, independent=independent)
    rows = task.score_totals(sheet := ScoreSheet(sample), table, threshold or 0.5)
    count = round(float(rows.detach()))
    return Scores(count, **sheet.keys) if count > 0 else None


def margins_of_difference(
    data: Data, first: Tensor, second: Tensor, rows: Rows, names: Iterable[str]
) -> dict[str, float]:
    """Return the half-width of the 95% interval of two models' difference in each score.

    It is the jackknife that leaves out one group of rows, or of whole patients, from both at once.
    """
    units = torch.arange(len(rows)) if rows.patients is None else rows.patients
    distinct, whose = torch.unique(units, return_inverse=True)
    if (count := min(_GROUPS, len(distinct))) < _FEWEST_GROUPS:
        return {}
    group = torch.randperm(len(distinct), generator=torch.Generator().manual_seed(0))[whose] % count
    pairs = [
        [score_rows(data, p[group != out], rows.y[group != out]) for p in (first, second)]
        for out in range(count)
    ]
    margins = {}
    for name in names:
        values = [[getattr(scores, name) for scores in pair] for pair in pairs]
        if all(None not in pair for pair in values):
            variance = (count - 1) * statistics.pvariance([a - b for a, b in values])
            margins[name] = float(stdtrit(count - 1, 0.975)) * math.sqrt(variance)
    return margins
