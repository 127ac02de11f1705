"""The methods' losses."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from secure_fed.learning.heads import logits


def collaborative_loss(
    own_logits: Tensor, strong: Tensor, y: Tensor, frozen: Sequence[tuple[float, Tensor]]
) -> Tensor:
    """COPA: the own head's cross-entropy, and each weighted frozen head's on strong features."""
    loss = F.cross_entropy(own_logits, y)
    for weight, head in frozen:
        loss = loss + weight * F.cross_entropy(logits(strong, head), y)
    return loss


def group_discrepancy(first: Tensor, second: Tensor) -> Tensor:
    """GALA's IGD: the mean L1 distance between two groups' probabilities."""
    return (first - second).abs().sum(1).mean()


def imbalance(probabilities: Tensor, mix: Tensor) -> Tensor:
    """How far the batch's mean prediction is from the classes' shares in `mix`, as a divergence."""
    mean = probabilities.mean(0)
    return (mean * torch.log((mean + 1e-8) / (mix + 1e-8))).sum()
