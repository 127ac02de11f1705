"""KD3A's two rules (Feng et al., 2021), as its authors' code has them. Both need each site's model.

`predictions` is (sites, target rows, classes): each site's own model's probabilities.
"""

import itertools
import math

import torch
import torch.nn.functional as F

GATES = 0.9, 0.95  # the confidence that a vote needs, at the start and at the end


def knowledge_vote(predictions, gate):
    """Each row's class by the confident models' vote, and its support: 0 if none is confident."""
    confidence, choice = predictions.max(2)
    sure = confidence > gate
    voting = sure | ~sure.any(0)
    votes = (F.one_hot(choice, predictions.shape[2]) * (confidence * voting)[..., None]).sum(0)
    support, labels = votes.max(1)
    return labels, support * sure.any(0)


def consensus_focus(predictions, gate):
    """Each site's Shapley value for the vote's total support, as shares that add up to 1."""
    n = len(predictions)
    worth = {(): 0.0} | {
        group: float(knowledge_vote(predictions[list(group)], gate)[1].sum())
        for size in range(1, n + 1)
        for group in itertools.combinations(range(n), size)
    }
    values = torch.full((n,), 1e-6)  # so that they are equal while no model is confident
    for group, site in ((each, site) for each in worth for site in each):
        without = tuple(other for other in group if other != site)
        values[site] += (worth[group] - worth[without]) / math.comb(n - 1, len(without))
    return values / values.sum()
