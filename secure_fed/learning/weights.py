"""The private weight that a site computes for itself and never sends."""

import math
from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor

from secure_fed.scores.classes import one_hot

# Mean agreement rate below which COPA's counts are too few to rank the sites.
AGREEMENT_FLOOR = 0.05


def private_weight(score: float, mean_score: float, max_ratio: float) -> float:
    """u = exp(clip(score - mean, ±½ ln ratio)): any two differ by at most the ratio."""
    limit = math.log(max_ratio) / 2
    return math.exp(min(max(score - mean_score, -limit), limit))


def agreement_weight(own: float, total: float, contributors: int, max_ratio: float) -> float:
    """COPA: the score is Z_i / ΣZ, whose mean is 1 / contributors."""
    if contributors == 0 or total < AGREEMENT_FLOOR * contributors:
        return 1.0
    return private_weight(own / total, 1 / contributors, max_ratio)


def row_weights(rows: Mapping[str, int], max_ratio: float) -> dict[str, float]:
    """FedAvg: in proportion to the declared rows, within the ratio. These are public."""
    logs = {site: math.log(count) for site, count in sorted(rows.items())}
    # The clip is centred between the extremes, so it is idle whenever the rows fit the ratio.
    centre = (min(logs.values()) + max(logs.values())) / 2
    return {site: private_weight(score, centre, max_ratio) for site, score in logs.items()}


def memberships(probabilities: Tensor, y: Tensor) -> Tensor:
    """Each row's own label, with a trace of its prediction to stand in for an absent class."""
    return probabilities.lerp(one_hot(y, probabilities.shape[1]).to(probabilities), 0.99)


def class_sums(features: Tensor, probabilities: Tensor, *, clip: bool = False) -> Tensor:
    """GALA: each class's Σ p_c(x)·G(x). With `clip`, of unit features, as the sites' under DP."""
    features, probabilities = features.double(), probabilities.double()
    if clip:
        finite = features.isfinite().all(1) & probabilities.isfinite().all(1)
        features = F.normalize(features[finite], dim=1)
        probabilities = F.normalize(probabilities[finite], p=1, dim=1)
    return probabilities.T @ features


def unit_length(sums: Tensor) -> Tensor:
    """Soft centroids. Only their direction is used, which makes the divisor Σ p_c(x) moot."""
    return F.normalize(sums, dim=1).clamp(-1, 1)


def similarity(centroids: Tensor, target_centroids: Tensor) -> Tensor:
    """Each class's cosine, for unit centroids. It is linear, so it also works on their mean."""
    return (centroids * target_centroids).sum(1)
