"""Draft a column's centre and scale, for outcomes that are hard to learn from ranges alone."""

import math

import numpy as np

from secure_fed.app.drafting.number_counts import NumberCounts
from secure_fed.app.drafting.survey import Survey
from secure_fed.data import cells
from secure_fed.study.keys.data_keys import Column

_RARE = 0.2
_LEAST_SCALE = 0.02  # of the range


def needs_scales(survey: Survey) -> bool:
    """Return whether the outcome is a rare class, or the task is not classification."""
    share = survey.task_keys.get("prevalence", 0.5)
    return "task" in survey.task_keys or min(share, round(1 - share, 4)) <= _RARE


def with_scale(column: Column, numbers: NumberCounts) -> Column:
    """Return the column with a rounded mean as its centre, and two deviations as its scale.

    A number that is scaled in this way varies about as much as a column of 0 and 1 does.
    """
    held = numbers.without(cells.numbers(column.missing))
    if column.range is None or column.fraction or len(held) < 2:
        return column
    low, high = column.range
    if not 1e-100 < high - low < 1e100:
        return column
    values, counts = held.values.clip(low, high), held.counts
    mean, width = np.average(values, weights=counts), np.ptp(values)
    if not width:
        return column
    deviation = math.sqrt(np.average((values - mean) ** 2, weights=counts))
    scale = float(f"{width if len(held) == 2 else max(2 * deviation, _LEAST_SCALE * width):.1g}")
    centre = round(float(mean), 1 - math.floor(math.log10(scale))) + 0.0
    return column.model_copy(update={"centre": min(max(centre, low), high), "scale": scale})


def without_scale(column: Column) -> Column:
    """Return the column without its centre and scale."""
    return column.model_copy(update={"centre": None, "scale": None})
