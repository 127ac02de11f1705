"""How much better one model scores than another on the same rows, with a 95% interval."""

import math
import statistics
from collections.abc import Iterable

import torch
from scipy.special import stdtrit
from torch import Tensor

from secure_fed.data.rows import Rows
from secure_fed.learning.scores.of_rows import score_rows
from secure_fed.study.keys.data_keys import Data

_GROUPS, _FEWEST_GROUPS = 20, 10


def margins_of_difference(
    data: Data, first: Tensor, second: Tensor, rows: Rows, names: Iterable[str]
) -> dict[str, float]:
    """Half the interval's width, for each of these scores that has one.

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
