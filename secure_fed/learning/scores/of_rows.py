"""Exact scores, from labelled rows at hand."""

import torch
from torch import Tensor

from secure_fed.learning.heads import one_hot
from secure_fed.learning.scores import classes, regression, survival
from secure_fed.learning.scores.classes import Ranking
from secure_fed.learning.scores.sample import Findings, Sample
from secure_fed.plan.scores import Scores
from secure_fed.study.keys.data_keys import Data


@torch.enable_grad()
def score_rows(
    data: Data, p: Tensor, y: Tensor, patients: Tensor | None = None, threshold: float | None = None
) -> Scores:
    """`p` is the task's predictions, and `threshold` is 0.5 by default."""
    sample = Sample.of_rows(len(y), patients)
    found, weights, threshold = Findings(sample), sample.totals, threshold or 0.5
    p = p.detach().double().nan_to_num()
    if data.task == "classification":
        _add_classes(found, p, y, threshold)
    elif data.task == "multilabel":
        rankings = (Ranking.of_rows(*pair, weights) for pair in zip(p.T, y.T, strict=True))
        found = classes.label_scores(
            sample, dict(zip(data.labels, rankings, strict=True)), threshold
        )
    elif data.task == "regression":
        moments = regression.moments_of(y - y.mean(), p[:, 0] - y)
        regression.add_moments(found, weights @ moments, 1.0)
        found.update({"calibration": regression.calibration(p[:, 0], y)})
    else:
        survival.add_survival(found, p[:, 0], y[:, 0], (y[:, 1] == 1).to(y.dtype), weights)
    return Scores(len(y), None if patients is None else int(sample.units), **found.keys)


def _add_classes(found: Findings, p: Tensor, y: Tensor, threshold: float) -> None:
    weights, count, predicted = found.sample.totals, p.shape[1], p.argmax(1)
    cells = weights.new_zeros(count * count).index_add(0, y * count + predicted, weights)
    classes.add_confusion(found, cells.view(count, count))
    if count == 2:
        classes.add_ranking(found, Ranking.of_rows(p[:, 1], y, weights), threshold)
        return
    gaps = (p - one_hot(y, count).double()).square().sum(1) / 2  # as it is with two classes
    found.add("brier", weights @ gaps / weights.sum())
    confidence = Ranking.of_rows(p.amax(1), predicted == y, weights)
    found.update({"calibration": classes.calibration(found.sample, confidence)})
