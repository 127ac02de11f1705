"""Adapt a head to the target's unlabelled rows. It reads no site's data, so it costs no ε.

First the head's biases are corrected for any shift of all features (`shift.py`), and the head
labels the target. Each row is then relabelled by what the *other* rows say of it, by kernel ridge
regression that leaves it out, so that no row confirms its own mistake. A last regression writes
the result back into a linear head.

The target's classes may be far from even, so nothing here deals its rows out evenly. The first
head keeps a vote, which decides wherever the target says little. And a class gains from its numbers
only if the corrected head already found it clearly common.

Relabelling helps only where rows gather about their classes. Where classes blend into each other,
as grades of a disease may, it would trade the head's boundary for that of some cluster, such as a
scanner's. Then only the biases are corrected, and only for a shift that has been measured.
"""

import math

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from secure_fed.learning.criteria import information, looks_worse, nearest
from secure_fed.learning.heads import SHARPNESS, logits, margin, soft_labels
from secure_fed.learning.machine import seeded
from secure_fed.learning.shift import centred, shift_of
from secure_fed.scores.classes import one_hot

_FEWEST_ROWS, _FEWEST_A_CLASS = 20, 5
MOST_ROWS = 4000  # time grows with the cube of the rows

_NARROWNESS = 3.0  # of the Gaussian kernel, against the mean squared distance between rows
_KERNEL_RIDGE, _HEAD_RIDGE = 2.0, 1.0
_FIRST_VOTE = 0.2  # against the other rows' 1
_CLEARLY_COMMON = 0.05  # above an even share
_PASSES = 12
_LEAST_GATHERING, _CLEAR_GATHERING = 0.08, 0.25
_LEAST_SHIFT = 0.05  # of the target's variance
_PASSES_OF_CENTRING_ALONE = 6
_GAUSSIAN_ROWS = 4000
_ROWS_TO_HALVE = 10  # the part of a class's old head that is kept
_WIDTH_A_CLASS = 10
_MOST_EVENED = 0.7  # of the gaps between the classes' mean scores


def sample_of(rows: int, generator: Generator) -> Tensor:
    """Return the indices of the rows to adapt on: all of them, or `MOST_ROWS` at random."""
    return torch.randperm(rows, generator=generator)[:MOST_ROWS].sort().values


def fewest_rows(classes: int) -> int:
    """Return the fewest target rows with which adapting helps more than it misleads."""
    return max(_FEWEST_ROWS, _FEWEST_A_CLASS * classes)


def adapted_head(
    features: Tensor, head: Tensor, guide: Tensor | None = None, sites_mean: Tensor | None = None
) -> Tensor | str:
    """Return a head adapted to these rows, as confident as the given one, or why there is none.

    `guide` gives the first labels, if it is better than `head` on these very rows.
    `sites_mean` is the mean of the sites' features, if a sum has given it.
    """
    guide = head if guide is None else guide
    heads, guides = (margin(logits(features, each)) for each in (head, guide))
    if not (0 < heads < math.inf and 0 < guides < math.inf and features.diff(dim=0).any()):
        return "the model tells none of the target's rows apart"
    shift = None if sites_mean is None else shift_of(features, head, sites_mean)
    new = _self_trained(features, head, guide, shift)
    if isinstance(new, str):
        if shift is None or shift < _LEAST_SHIFT:
            return new
        new = centred(features, head, shift, _PASSES_OF_CENTRING_ALONE)
    new = heads * _unit(features, new)
    before, after = (logits(features, each).softmax(1) for each in (head, new))
    if looks_worse(before, after, nearest(features)):
        return "the unadapted model looks better on the target"
    return new


def _self_trained(
    features: Tensor, head: Tensor, guide: Tensor, shift: float | None
) -> Tensor | str:
    """Return a head fitted to the target's relabelled rows, or why that is not safe."""
    if (before := _gathering(logits(features, guide))) < _LEAST_GATHERING:
        return "the target's rows do not gather about the model's classes"
    # With no measured shift, the centre rests on the classes alone, and loose ones blur it.
    slack = 2 * max(0.0, _CLEAR_GATHERING - before) if shift is None else 0.0
    moved = [centred(features, each, shift, slack=slack) for each in (head, guide)]
    # Nor is it then known that there is a shift, so the head as it came is tried as well.
    starts = [moved] if shift is not None else [moved, [head, guide]]
    smoother = _left_out_smoother(features)
    new = max(
        (_refitted(features, smoother, *start) for start in starts),
        key=lambda each: information(soft_labels(logits(features, each))),
    )
    if _gathering(logits(features, new)) < before / 2:
        return "it would have blurred the classes, or lost a rare one"
    return new


def _refitted(features: Tensor, smoother: Tensor, head: Tensor, guide: Tensor) -> Tensor:
    head, guide = _unit(features, head), _FIRST_VOTE * _unit(features, guide)
    labels, votes = _relabel(smoother, logits(features, guide))
    # A class that the target hardly shows is still known by its old head, on rows unlike these.
    kept = head / (1 + labels.sum(0)[:, None] / _ROWS_TO_HALVE)
    return guide + kept + _regression(features, votes - logits(features, kept))


def _unit(features: Tensor, head: Tensor) -> Tensor:
    """Rescale a head so that its scores have a mean of 0 and a margin of 1."""
    return (head - head.mean(0)) / margin(logits(features, head))


def denoised(sums: Tensor, rows: Tensor, noise: float) -> Tensor:
    """Apply a Wiener filter to class sums whose Gaussian noise has the deviation `noise`.

    Noise lies evenly in all directions, and a class's sum mostly where `rows` lie. So each
    direction is kept as far as its signal outweighs the noise. With no noise, nothing changes.
    """
    if noise == 0:
        return sums
    of_noise = sums.shape[1] * noise**2
    of_signal = max(float(sums.square().sum(1).mean()) - of_noise, 0.05 * of_noise)
    unit = F.normalize(rows.to(sums), dim=1)
    signal = of_signal / len(unit) * (unit.T @ unit)
    kept: Tensor = torch.linalg.solve(_with_ridge(signal, noise**2), signal @ sums.T)
    return kept.T


def steadied(head: Tensor, features: Tensor) -> Tensor:
    """Return a head that DP-SGD trained, with less of its noise on these rows.

    The noise is measured in the directions in which the rows vary least. Along the rows' mean it
    raises or lowers a whole class, so that adapting would merge two. So the classes' mean scores
    are drawn together, as far as noise could explain their gaps.
    """
    if features.shape[1] < _WIDTH_A_CLASS * len(head):  # no direction is free of signal
        return head
    head, unit = head - head.mean(0), F.normalize(features, dim=1)
    quiet = torch.linalg.eigh(unit.T @ unit)[1][:, : features.shape[1] // 2]
    noise = float((head[:, :-1] @ quiet).square().mean().sqrt())
    filtered = F.pad(F.normalize(denoised(head[:, :-1].double(), features, noise)), (0, 1)).float()
    margins = [margin(logits(features, each)) for each in (head, filtered)]
    if not min(margins) > 0:
        return head
    guide = head / margins[0] + filtered / margins[1]
    of_noise = noise**2 * (features.mean(0).square().sum() + 1)
    share = (2 * of_noise / logits(features, head).mean(0).square().mean()).nan_to_num()
    guide[:, -1] -= share.clamp(max=_MOST_EVENED) * logits(features, guide).mean(0)
    return guide


def _gathering(scores: Tensor) -> float:
    """Measure clustering: the variance that predicted classes explain, beyond a Gaussian's.

    The Gaussian has the scores' mean and covariance. A boundary cuts it too, but finds no clusters.
    """
    scores = scores - scores.mean(1, keepdim=True)
    _, spreads, axes = torch.linalg.svd(scores - scores.mean(0), full_matrices=False)
    drawn = torch.randn(_GAUSSIAN_ROWS, len(spreads), generator=seeded(0))
    cloud = scores.mean(0) + drawn * spreads / math.sqrt(len(scores)) @ axes
    return _explained(scores) - _explained(cloud)


def _explained(scores: Tensor) -> float:
    members = one_hot(scores.argmax(1), scores.shape[1]).to(scores)
    spread = scores - scores.mean(0)
    between = (members.T @ spread).square().sum(1) / members.sum(0).clamp(min=1)
    return float(between.sum() / spread.square().sum().clamp(min=1e-30))


def _left_out_smoother(features: Tensor) -> Tensor:
    """Return the matrix that predicts each row's value from the values of all other rows."""
    spread = features - features.mean(0)
    apart = torch.cdist(spread, spread).square_()
    kernel = apart.mul_(-_NARROWNESS / apart.mean()).clamp_(min=-30).exp_()
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(_with_ridge(kernel, _KERNEL_RIDGE)))
    return (inverse / -inverse.diagonal()[:, None]).fill_diagonal_(0)


def _relabel(smoother: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's soft label, and that label centred so that class size does not vote.

    A class that the first labels found clearly common keeps part of its advantage.
    """
    labels, classes = (SHARPNESS / _FIRST_VOTE * first).softmax(1), first.shape[1]
    earned = (labels.mean(0) - 1 / classes - _CLEARLY_COMMON).relu() * classes / (classes - 1)
    for _ in range(_PASSES):
        others = smoother @ (labels - labels.mean(0) + earned)
        labels = (SHARPNESS * (first + others)).softmax(1)
    return labels, labels - labels.mean(0) + earned


def _regression(features: Tensor, values: Tensor) -> Tensor:
    """Fit a head by ridge regression. It has no bias, so it says nothing of unlike rows."""
    products = features @ features.T
    ridge = _HEAD_RIDGE * float(products.diagonal().mean())
    weights = torch.cholesky_solve(values, torch.linalg.cholesky(_with_ridge(products, ridge)))
    return F.pad(weights.T @ features, (0, 1))


def _with_ridge(matrix: Tensor, ridge: float) -> Tensor:
    return matrix + ridge * torch.eye(len(matrix), dtype=matrix.dtype)
