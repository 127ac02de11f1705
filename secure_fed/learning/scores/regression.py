"""RMSE, MAE and R², from the moments of labels and errors."""

import torch
from torch import Tensor

from secure_fed.learning.scores.sample import Findings

_CALIBRATION_BINS = 10


def moments_of(y: Tensor, errors: Tensor) -> Tensor:
    """(rows, 5): 1, the label, its square, the error's square and its size."""
    return torch.stack([torch.ones_like(y), y, y.square(), errors.square(), errors.abs()], 1)


def add_moments(found: Findings, moments: Tensor, unit: float) -> None:
    """`moments` are totals, in multiples of `unit`. Under DP they lack the last."""
    sample, (rows, labels, squares, errors, *sizes) = found.sample, moments
    if not sample.is_clear(rows) or (sample.noise and not sample.is_clear(errors)):
        return
    found.add("rmse", unit * (errors / rows).sqrt())
    for size in sizes:
        found.add("mae", unit * size / rows)
    spread = squares - labels.square() / rows
    if sample.is_clear(spread - 1e-9 * squares):  # labels that are all the same leave rounding
        found.add("r2", 1 - errors / spread)


def calibration(predicted: Tensor, y: Tensor) -> list[list[float]]:
    """The mean prediction and the mean label, by tenths of the rows."""
    tenths = predicted.argsort().tensor_split(min(_CALIBRATION_BINS, len(y)))
    return [[float(predicted[own].mean()), float(y[own].mean()), len(own)] for own in tenths]
