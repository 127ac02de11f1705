"""A column as a model's inputs, by the study's ranges and categories and by nothing else."""

import numpy as np
from numpy.typing import NDArray

from secure_fed.data.columns import Amounts, Levels
from secure_fed.study.keys.data_keys import Column


def features_of(column: Amounts | Levels, declared: Column) -> NDArray[np.float32]:
    """(rows, features).

    A number or a date is held within its range, and scaled by its `centre` and `scale` or else so
    that the range is [-1, 1]. A censored one is at its limit, and a missing one is 0. A category is
    one-hot, or all zeros if it is missing or unknown.
    """
    if isinstance(column, Levels):
        return np.asarray(np.equal.outer(column.codes, np.arange(column.count)), np.float32)
    low, high = column.low, column.high
    held = column.values.clip(low, high)
    scaled = 2 * (held - low) / (high - low) - 1
    if declared.centre is not None and declared.scale:
        scaled = (held - declared.centre) / declared.scale
    return np.asarray(np.nan_to_num(scaled.astype(np.float32))[:, None])


def values_of(column: Amounts | Levels) -> NDArray[np.float64]:
    """(rows, 1), for `data.scaled = false`: a number, a day's number or a category's place.

    Nothing is held to its range. A missing or unknown cell is NaN.
    """
    if isinstance(column, Levels):
        return np.where(column.codes < 0, np.nan, column.codes)[:, None]
    return column.values[:, None]
