"""Accuracy and AUC, from labelled rows or from counts that were summed across sites."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from secure_fed.study.settings import Settings


def score_bins(settings: Settings) -> int:
    return 5 if settings.private else 100  # under DP, each bin brings its own noise


@dataclass(frozen=True)
class Scores:
    rows: int
    accuracy: float
    auc: float | None  # for two classes, when both occur
    confusion: list[list[int]]  # [true class][predicted class]


def count_outcomes(probabilities: Tensor, y: Tensor, bins: int = 100) -> dict[str, Tensor]:
    """The confusion matrix and, for two classes, each class's histogram of scores."""
    classes = probabilities.shape[1]
    counts = {"confusion": _table(y, probabilities.argmax(1), classes, classes)}
    if classes == 2:
        places = (probabilities[:, 1].nan_to_num() * bins).long().clamp(0, bins - 1)
        counts["score_histogram"] = _table(y, places, 2, bins)
    return counts


def scores_from_counts(counts: dict[str, Tensor]) -> Scores | None:
    """Noised counts may be negative. They are summed as they are, so that the noise cancels."""
    confusion = counts["confusion"].round().long()
    rows = int(confusion.sum())
    if rows <= 0:
        return None
    auc = _auc(counts["score_histogram"].numpy()) if "score_histogram" in counts else None
    accuracy = _within_unit(int(confusion.trace()) / rows)
    return Scores(rows, accuracy, auc, confusion.clamp(min=0).tolist())


def _within_unit(value: float) -> float:
    return min(1.0, max(0.0, value))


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
    if negative.sum() <= 0 or positive.sum() <= 0:
        return None
    return _within_unit(float(positive @ (negative.cumsum() - negative / 2) / pairs))
