"""Turn a column into a model's inputs, using only the study's ranges and categories."""

import numpy as np
from numpy.typing import NDArray

from secure_fed.data.columns import Amounts, Levels
from secure_fed.study.keys.data_keys import Data


def plain_values(column: Amounts | Levels) -> NDArray[np.float64]:
    """Return each row's number or its category's index, or NaN if it is missing or unknown."""
    if isinstance(column, Levels):
        return np.where(column.codes < 0, np.nan, column.codes)
    return column.values


def features_of(column: Amounts | Levels, name: str, data: Data) -> NDArray[np.floating]:
    """Return one column as an array of (rows, features).

    A number or a date is clipped to its range, and then scaled by its `centre` and `scale`, or
    else to [-1, 1]. A missing one is 0. A category is one-hot, or all zeros if missing or unknown.
    With `data.scaled = false`, the one feature is the plain number, the category's index, or NaN.
    """
    if not data.scaled:
        return plain_values(column)[:, None]
    if isinstance(column, Levels):
        return np.asarray(np.equal.outer(column.codes, np.arange(column.count)), np.float32)
    declared = data.columns[name]
    low, high = column.low, column.high
    held = column.values.clip(low, high)
    scaled = 2 * (held - low) / (high - low) - 1
    if declared.centre is not None and declared.scale:
        scaled = (held - declared.centre) / declared.scale
    return np.asarray(np.nan_to_num(scaled.astype(np.float32))[:, None])
