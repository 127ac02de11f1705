"""The private weight that a site computes for itself and never sends."""

import math
from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor

from secure_fed.scores.classes import one_hot

# Mean agreement rate below which COPA's counts are too few to rank the sites.
AGREEMENT_FLOOR = 0.05


def private_weight(score: float, mean_score: float, max_ratio: float) -> float:
    """Return exp(score - mean), clipped so that no two weights differ by over `max_ratio`."""
    limit = math.log(max_ratio) / 2
    return math.exp(min(max(score - mean_score, -limit), limit))


def agreement_weight(own: float, total: float, contributors: int, max_ratio: float) -> float:
    """Return COPA's weight, from the score Z_i / ΣZ, whose mean is 1 / contributors."""
    if contributors == 0 or total < AGREEMENT_FLOOR * contributors:
        return 1.0
    return private_weight(own / total, 1 / contributors, max_ratio)


def row_weights(rows: Mapping[str, int], max_ratio: float) -> dict[str, float]:
    """Return FedAvg's public weights, which follow the declared rows within `max_ratio`."""
    logs = {site: math.log(count) for site, count in sorted(rows.items())}
    # The clip is centred between the extremes, so it is idle whenever the rows fit the ratio.
    centre = (min(logs.values()) + max(logs.values())) / 2
    return {site: private_weight(score, centre, max_ratio) for site, score in logs.items()}


def memberships(probabilities: Tensor, y: Tensor) -> Tensor:
    """Return one-hot labels, with a trace of the predictions to stand in for absent classes."""
    return probabilities.lerp(one_hot(y, probabilities.shape[-1]).to(probabilities), 0.99)


def class_sums(features: Tensor, probabilities: Tensor, *, clip: bool = False) -> Tensor:
    """Return GALA's Σ p_c(x)·G(x) for each class. `clip` uses unit features, as DP does."""
    features, probabilities = (
        features.flatten(0, -2).double(),
        probabilities.flatten(0, -2).double(),
    )
    if clip:
        finite = features.isfinite().all(1) & probabilities.isfinite().all(1)
        features = F.normalize(features[finite], dim=1)
        probabilities = F.normalize(probabilities[finite], p=1, dim=1)
    return probabilities.T @ features


def unit_length(sums: Tensor) -> Tensor:
    """Normalise class sums to unit centroids, which makes dividing by Σ p_c(x) needless."""
    return F.normalize(sums, dim=1).clamp(-1, 1)


def similarity(centroids: Tensor, target_centroids: Tensor) -> Tensor:
    """Return each class's cosine of unit centroids. It is linear, so it suits their mean too."""
    return (centroids * target_centroids).sum(1)
