"""Judge a classifier's predictions for the target's rows without their labels.

`python -m benchmarks.shifts criteria` measures how well each figure tracks the true accuracy.
"""

import torch
from torch import Tensor

from secure_fed.scores.classes import one_hot

NEIGHBOURS = 5


def information(probabilities: Tensor) -> float:
    """Return the mutual information between a row and its predicted class."""
    return _entropy(probabilities.mean(0)) - _entropy(probabilities)


def diversity(probabilities: Tensor) -> float:
    """Return the entropy of the predicted classes' shares."""
    return _entropy(class_mix(probabilities))


def class_mix(probabilities: Tensor) -> Tensor:
    """Return the share of the rows for which each class is the likeliest."""
    return _calls(probabilities).mean(0)


def nearest(features: Tensor) -> Tensor:
    """Return the indices of each row's nearest other rows. It needs over `NEIGHBOURS` rows."""
    centred = features - features.mean(0)
    distances = torch.cdist(centred, centred).fill_diagonal_(torch.inf)
    return distances.topk(NEIGHBOURS, largest=False).indices


def consistency(probabilities: Tensor, neighbours: Tensor) -> float:
    """Return how much a row's predicted class tells of its neighbours', from 0 to 1.

    It is their normalised mutual information, so calling every row one class scores 0.
    """
    calls = _calls(probabilities)
    joint = calls.T @ calls[neighbours].mean(1) / len(calls)
    own = _entropy(joint.sum(1))
    return (own + _entropy(joint.sum(0)) - _entropy(joint.flatten())) / own if own > 1e-6 else 0.0


def estimated_accuracy(probabilities: Tensor, neighbours: Tensor) -> float:
    """Return the mean probability that a row's neighbours give to its predicted class.

    This is average confidence, but no row vouches for itself.
    """
    return float((probabilities[neighbours].mean(1) * _calls(probabilities)).sum(1).mean())


def looks_worse(before: Tensor, after: Tensor, neighbours: Tensor) -> bool:
    """Return whether both `information` and `consistency` prefer the earlier probabilities.

    Neither is enough alone: information falls whenever one class rightly gains most of the rows.
    """
    is_less_consistent = consistency(after, neighbours) < consistency(before, neighbours)
    return is_less_consistent and information(after) < information(before)


def _calls(probabilities: Tensor) -> Tensor:
    return one_hot(probabilities.argmax(1), probabilities.shape[1]).float()


def _entropy(p: Tensor) -> float:
    return float(torch.special.entr(p).sum(-1).mean())
