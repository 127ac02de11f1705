"""Classifier heads, as matrices of (classes, features + 1) with the bias in the last column.

A head is linear, so the mean of several heads' logits is the logits of their mean:
an ensemble needs only the heads' sum.
"""

import math
from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor, nn

from secure_fed.study.keys.backbones import FIXED_LENGTH
from secure_fed.tasks.base import UNLABELLED

SHARPNESS = 8.0  # of soft labels: the logit by which a typical row's class leads the mean class


class Standardised(nn.Module):
    """Centre each row's features and give them one length, so that one rate suits every head."""

    def forward(self, features: Tensor) -> Tensor:
        width = features.shape[-1]
        return FIXED_LENGTH / math.sqrt(width) * F.layer_norm(features, (width,))


def logits(features: Tensor, head: Tensor) -> Tensor:
    return F.linear(features, head[:, :-1], head[:, -1])


def margin(scores: Tensor) -> float:
    """Return how far a row's best class stands above its mean class, on average."""
    return float((scores.max(1).values - scores.mean(1)).mean())


def soft_labels(scores: Tensor) -> Tensor:
    """Return nearly one-hot labels, which do not depend on the scores' scale."""
    return (SHARPNESS / margin(scores) * scores).softmax(1)


def peer_head(mean_head: Tensor, own: Tensor, sites: int) -> Tensor:
    """Return the mean of the other sites' heads."""
    return (sites * mean_head - own) / (sites - 1)


def ensemble_head(model: Mapping[str, Tensor], sites: int) -> Tensor:
    """Return the mean of all heads: each site's, and the target's if there is one."""
    if "target_head" not in model:
        return model["head"]
    return (sites * model["head"] + model["target_head"]) / (sites + 1)


def confident_labels(probabilities: Tensor, confidence: float) -> Tensor:
    """Return each row's likeliest class where its probability exceeds `confidence`."""
    highest, labels = probabilities.max(-1)
    return labels.masked_fill(highest <= confidence, UNLABELLED)


def pseudo_labels(probabilities: Tensor, confidence: float) -> Tensor:
    """Return the confident labels, topped up so that a rare class does not vanish from them."""
    labels = confident_labels(probabilities, confidence)
    fair = probabilities.nan_to_num().mean(0) * (labels != UNLABELLED).sum()
    for label, share in enumerate(fair.tolist()):
        lacking = round(share / 4) - int((labels == label).sum())
        free = (labels == UNLABELLED).nonzero()[:, 0]
        if lacking > 0:
            labels[free[probabilities[free, label].topk(min(lacking, len(free))).indices]] = label
    return labels
