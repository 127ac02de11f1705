"""Accuracy and AUC, from labelled rows or from counts that were summed across sites."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

SCORE_BINS = 100


@dataclass(frozen=True)
class Scores:
    rows: int
    accuracy: float
    auc: float | None  # for two classes, when both occur
    confusion: list[list[int]]  # [true class][predicted class]


def count_outcomes(probabilities: Tensor, y: Tensor) -> dict[str, Tensor]:
    """The confusion matrix and, for two classes, each class's histogram of scores."""
    classes = probabilities.shape[1]
    counts = {"confusion": _table(y, probabilities.argmax(1), classes, classes)}
    if classes == 2:
        bins = (probabilities[:, 1] * SCORE_BINS).long().clamp(0, SCORE_BINS - 1)
        counts["score_histogram"] = _table(y, bins, 2, SCORE_BINS)
    return counts


def scores_from_counts(counts: dict[str, Tensor]) -> Scores | None:
    confusion = counts["confusion"].round().long()
    rows = int(confusion.sum())
    if rows <= 0:
        return None
    auc = _auc(counts["score_histogram"].numpy()) if "score_histogram" in counts else None
    return Scores(rows, int(confusion.trace()) / rows, auc, confusion.tolist())


def score(probabilities: Tensor, y: Tensor) -> Scores | None:
    counts = count_outcomes(probabilities, y)
    if "score_histogram" in counts:  # one bin for each distinct score makes the AUC exact
        distinct, bins = torch.unique(probabilities[:, 1], return_inverse=True)
        counts["score_histogram"] = _table(y, bins, 2, len(distinct))
    return scores_from_counts(counts)


def _table(rows: Tensor, columns: Tensor, height: int, width: int) -> Tensor:
    cells = torch.bincount(rows * width + columns, minlength=height * width)
    return cells.view(height, width).double()


def _auc(histogram: NDArray[np.float64]) -> float | None:
    """The chance that a positive row outscores a negative one; a tie counts a half."""
    negative, positive = histogram
    pairs = negative.sum() * positive.sum()
    return float(positive @ (negative.cumsum() - negative / 2) / pairs) if pairs > 0 else None
