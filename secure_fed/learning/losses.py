"""The methods' losses."""

import math

import torch
from torch import Tensor

from secure_fed.learning.objective import RowLoss

_NEARLY_EVEN = 0.9  # of the greatest entropy; with two classes, 32% against 68%


def balanced(loss: RowLoss, counts: Tensor) -> RowLoss:
    """Return the logit-adjusted loss (Menon et al., 2021) for classes with these counts.

    The classes' shares are added to the logits while training, so the model need not learn them.
    Sites with different shares then train toward the same model, which favours no class.
    """
    offsets = (counts + 1).log()
    return lambda outputs, y: loss(outputs + offsets.to(outputs), y)


def group_discrepancy(first: Tensor, second: Tensor) -> Tensor:
    """Return GALA's IGD, which is the mean L1 distance between two groups' probabilities."""
    return (first - second).abs().sum(-1).mean()


def wanted_mix(probabilities: Tensor, balance: str) -> Tensor:
    """Return the class shares that the balance term pulls toward, given these predictions."""
    mix = probabilities.mean(0)
    nearly_even = torch.special.entr(mix).sum() >= _NEARLY_EVEN * math.log(len(mix))
    if balance == "even" or (balance == "auto" and nearly_even):
        return torch.full_like(mix, 1 / len(mix))
    return mix


def imbalance(probabilities: Tensor, mix: Tensor) -> Tensor:
    """Return the KL divergence of the batch's mean prediction from the class shares `mix`."""
    mean = probabilities.flatten(0, -2).mean(0)
    return (mean * torch.log((mean + 1e-8) / (mix + 1e-8))).sum()
