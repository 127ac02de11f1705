"""Tell, with no labels, that a step on the target has ruined a model."""

import torch
from torch import Tensor

_LEAST_KEPT = 0.6  # of either measure, in one step
_SLACK = 0.01  # nats: a model that knows nothing yet has nothing to lose


def sign_of_collapse(before: Tensor, after: Tensor) -> str | None:
    """Compare two models' probabilities for the same rows. None if the later ones look sound."""
    if not after.isfinite().all():
        return "its predictions were not finite"
    if _spread(after) < _LEAST_KEPT * _spread(before) - _SLACK:
        return "its predictions crowded into few classes"
    if _information(after) < _LEAST_KEPT * _information(before) - _SLACK:
        return "its predictions came to depend little on the row"
    return None


def _entropy(p: Tensor) -> float:
    return float(torch.special.entr(p).sum(-1).mean())


def _spread(p: Tensor) -> float:
    """The entropy of the predicted classes' shares."""
    return _entropy(torch.bincount(p.argmax(1)) / len(p))


def _information(p: Tensor) -> float:
    """The mutual information between a row and its predicted class."""
    return _entropy(p.mean(0)) - _entropy(p)
