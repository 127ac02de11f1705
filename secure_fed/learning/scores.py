"""Accuracy, AUC and calibration, from labelled rows or from summed counts."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from secure_fed.learning.heads import one_hot
from secure_fed.plan.tasks import FINE_BINS, Scores


def count_outcomes(probabilities: Tensor, y: Tensor, bins: int = FINE_BINS) -> dict[str, Tensor]:
    """The confusion matrix and, for two classes, each class's histogram of scores."""
    classes = probabilities.shape[1]
    counts = {"confusion": _table(y, probabilities.argmax(1), classes, classes)}
    if classes == 2:
        counts["score_histogram"] = _table(y, _score_bin(probabilities, bins), 2, bins)
    return counts


def outcome_columns(probabilities: Tensor, bins: int) -> Tensor:
    """For each row, the columns in which `count_outcomes` counts it, tables side by side."""
    classes = probabilities.shape[1]
    columns = [one_hot(probabilities.argmax(1), classes)]
    if classes == 2:
        columns.append(one_hot(_score_bin(probabilities, bins), bins))
    return torch.cat(columns, dim=1)


def _score_bin(probabilities: Tensor, bins: int) -> Tensor:
    return (probabilities[:, 1].nan_to_num() * bins).long().clamp(0, bins - 1)


def scores_from_counts(counts: dict[str, Tensor]) -> Scores | None:
    """Noised counts may be negative. They are summed as they are, so that the noise cancels."""
    confusion = counts["confusion"].round().long()
    rows = int(confusion.sum())
    if rows <= 0:
        return None
    auc = _auc(counts["score_histogram"].numpy()) if "score_histogram" in counts else None
    accuracy = _within_unit(int(confusion.trace()) / rows)
    present = confusion.sum(1) > 0
    recalls = (confusion.diag()[present] / confusion.sum(1)[present]).clamp(0, 1)
    scores = Scores(rows, accuracy, auc, confusion.clamp(min=0).tolist(), float(recalls.mean()))
    histogram = counts.get("score_histogram")
    if histogram is None or histogram.shape[1] != FINE_BINS:
        return scores
    centres = (torch.arange(FINE_BINS) + 0.5) / FINE_BINS
    return replace(scores, calibration=_calibration(centres, histogram[1], histogram.sum(0)))


def _calibration(predicted: Tensor, hits: Tensor, rows: Tensor) -> list[list[float]]:
    places = (predicted * 10).long().clamp(0, 9)
    sums = [torch.bincount(places, part.double(), 10) for part in (predicted * rows, hits, rows)]
    return [[p / n, h / n, n] for p, h, n in torch.stack(sums, dim=1).tolist() if n > 0]


def _within_unit(value: float) -> float:
    return min(1.0, max(0.0, value))


def score(probabilities: Tensor, y: Tensor) -> Scores | None:
    counts = count_outcomes(probabilities, y)
    if "score_histogram" in counts:  # one bin for each distinct score makes the AUC exact
        distinct, bins = torch.unique(probabilities[:, 1], return_inverse=True)
        counts["score_histogram"] = _table(y, bins, 2, len(distinct))
        predicted, hits = probabilities[:, 1], y == 1
    else:
        predicted, hits = probabilities.amax(1), probabilities.argmax(1) == y
    scores = scores_from_counts(counts)
    calibration = _calibration(predicted.nan_to_num(), hits, torch.ones(len(y)))
    return scores and replace(scores, calibration=calibration)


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
