"""Tell a shift of all features from a change of class shares, and take the shift out of a head.

A new stain or scanner moves every row the same way, which raises some classes' scores on all rows.
A class that is more common on the target raises its own mean score too, and that must stay.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from secure_fed.learning.heads import logits, margin, soft_labels

_USUAL_SHIFT = 0.06  # assumed where the sites' mean is unknown: that between two sets of photos
_STRAY_ROWS = 0.1  # of an even share: a class with fewer rows counts less toward the centre


def shift_of(features: Tensor, head: Tensor, sites_mean: Tensor) -> float:
    """Return the squared distance of the target's mean from the sites', over its variance.

    The directions that the head reads are left out, because class shares move the mean along them.
    """
    weights = head[:, :-1] - head[:, :-1].mean(0)
    read = torch.linalg.svd(weights, full_matrices=False)[2][: len(head) - 1]
    gap = features.mean(0) - sites_mean.to(features)
    found = float((gap - gap @ read.T @ read).square().sum() / features.var(0).sum())
    return max(0.0, found - 1 / len(features))  # a sample's mean is that far off by chance


def centred(
    features: Tensor, head: Tensor, shift: float | None, passes: int = 2, slack: float = 0.0
) -> Tensor:
    """Return the head with biases that favour no class at the target's centre.

    The centre is the mean of the predicted classes' means, so a common class does not pull it.
    Where the head calls most rows one class, the other classes' rows may be that class's strays,
    and the centre is then unreliable. So the biases move only as far as `shift`, from `shift_of`,
    outweighs the squared excess of that class's share. Each of the `passes` predicts the classes
    anew. A move of up to `slack` margins is taken for the centre's own error, and left out.
    """
    scores = logits(features, head)
    shift = _USUAL_SHIFT if shift is None else shift
    excess = float(soft_labels(scores).mean(0).max()) - 1 / len(head)
    strength = shift**2 / (shift**2 + excess**4 + 1e-12)
    offset = torch.zeros(len(head))
    for _ in range(passes):
        if not margin(scores - offset) > 0:
            break
        labels = soft_labels(scores - offset)
        weights = labels @ (1 / (labels.sum(0) + _STRAY_ROWS * len(labels) / len(head)))
        offset = strength * weights @ scores / weights.sum()
    offset = F.softshrink(offset - offset.mean(), slack * margin(scores))
    return torch.cat([head[:, :-1], (head[:, -1] - offset)[:, None]], dim=1)
