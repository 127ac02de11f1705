"""Score a model's predictions: on rows at hand, or from the table that the sites sum."""

import math
import statistics
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secure_fed.arrays import Array, as_array
from secure_fed.data.rows import ArrayRows
from secure_fed.plan.scores import Scores
from secure_fed.scores.sample import Sample, ScoreSheet, t_quantile
from secure_fed.study.keys.data_keys import Data
from secure_fed.tasks import task_of
from secure_fed.tasks.score_table import ScoreTable

_GROUPS, _FEWEST_GROUPS = 20, 10


def exact(p: Array) -> NDArray[Any]:
    """Return predictions as they are scored: numbers in float64, and masks as they are."""
    values = as_array(p)
    return values.astype(np.float64, copy=False) if values.dtype.kind == "f" else values


@np.errstate(all="ignore")
def score_rows(
    data: Data, p: Array, y: Array, patients: Array | None = None, threshold: float | None = None
) -> Scores:
    """Return the exact scores of the task's predictions `p`. The threshold is 0.5 by default."""
    sheet = ScoreSheet(Sample.of_rows(len(y), None if patients is None else as_array(patients)))
    task_of(data).score_rows(sheet, np.nan_to_num(exact(p)), as_array(y), threshold or 0.5)
    return Scores(len(y), None if patients is None else int(sheet.sample.units), **sheet.keys)


@np.errstate(all="ignore")
def score_totals(
    data: Data,
    table: ScoreTable,
    totals: Array,
    noise: float = 0.0,
    threshold: float | None = None,
) -> Scores | None:
    """Return the scores that a summed score table shows, or None if it shows no row.

    `noise` is the standard deviation of DP's noise on each total.
    """
    task = task_of(data)
    # Under DP a patient's rows weigh 1 in all, and otherwise they are not told apart.
    independent = task.table_has_counts and (noise > 0 or not data.patient)
    sample = Sample.of_counts(exact(totals), noise, independent=independent)
    rows = task.score_totals(sheet := ScoreSheet(sample), table, threshold or 0.5)
    count = round(rows)
    return Scores(count, **sheet.keys) if count > 0 else None


def margins_of_difference(
    data: Data, first: NDArray[Any], second: NDArray[Any], rows: ArrayRows, names: Iterable[str]
) -> dict[str, float]:
    """Return the half-width of the 95% interval of two models' difference in each score.

    It is the jackknife that leaves out one group of rows, or of whole patients, from both at once.
    """
    units = np.arange(len(rows)) if rows.patients is None else rows.patients
    distinct, whose = np.unique(units, return_inverse=True)
    if (count := min(_GROUPS, len(distinct))) < _FEWEST_GROUPS:
        return {}
    group = np.random.default_rng(0).permutation(len(distinct))[whose] % count
    pairs = [
        [score_rows(data, p[group != out], rows.y[group != out]) for p in (first, second)]
        for out in range(count)
    ]
    margins = {}
    for name in names:
        values = [[getattr(scores, name) for scores in pair] for pair in pairs]
        if all(None not in pair for pair in values):
            variance = (count - 1) * statistics.pvariance([a - b for a, b in values])
            margins[name] = t_quantile(count - 1) * math.sqrt(variance)
    return margins
