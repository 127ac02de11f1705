"""Rebuild training rows from the change that they caused in a network's first dense layer."""

from functools import cache

import numpy as np
import torch
from scipy.optimize import linprog
from torch import Tensor, nn

from secure_fed.data.rows import as_input
from secure_fed.learning.extractor import Tensors
from secure_fed.plan.steps import EXTRACTOR
from secure_fed.threat_models.lab import Lab

_POLISHING_STEPS = 150


def dense_inputs(lab: Lab, x: Tensor) -> Tensor:
    """Return what reaches the dense layer: a table's row, or an image's convolved features."""
    assert isinstance(lab.network.module, nn.Sequential)
    inputs: Tensor = lab.network.module[:-3](x)
    return inputs


def unmix(lab: Lab, update: Tensors, count: int) -> Tensor:
    """Recover the dense layer's exact inputs for `count` images from an update.

    The change to its weights is a sum of `count` outer products, so its rows span just those
    inputs. They come from a ReLU, so they are the span's non-negative vectors with the most zeros.
    """
    weight, bias = (update[f"{EXTRACTOR}dense.{part}"].double() for part in ("weight", "bias"))
    # The bias is the weight of a constant 1, which fixes each input's scale.
    basis = torch.linalg.svd(torch.cat([weight, bias[:, None]], 1), full_matrices=False).Vh[:count]
    span, one = basis[:, :-1].numpy(), basis[:, -1:].numpy()
    corners, slack = [], np.full(span.shape[1], 1e-3)
    for aim in torch.randn(8 * count, len(basis), generator=lab.generator).tolist():
        solved = linprog(aim, -span.T, slack, one.T, [1], bounds=(None, None))
        if solved.success:
            corners.append(torch.from_numpy(solved.x @ span).float())
    found: list[Tensor] = []
    for corner in sorted(corners, key=lambda corner: int((corner.abs() > 1e-2).sum())):
        if all((corner - other).norm() > 0.1 * corner.norm() for other in found):
            found.append(corner)
    # Noise has no such vectors, and then its strongest directions are all there is to go on.
    usual = _decoder(lab)[0].norm()
    return torch.stack([*found, *(usual * basis[:, :-1].abs().float())][:count])


@cache
def _decoder(lab: Lab) -> tuple[Tensor, Tensor, Tensor]:
    """Fit a ridge regression from features to pixels, on the attacker's own images."""
    lab.network.load(lab.initial_model)
    own = as_input(lab.auxiliary.x)
    copies = [lab.network.strong_view(own, lab.generator) for _ in range(max(1, 3000 // len(own)))]
    images = torch.cat([own, *copies])
    with torch.no_grad():
        features = torch.cat([dense_inputs(lab, part) for part in torch.split(images, 200)])
    # The norms discard brightness and contrast, so those cannot be rebuilt.
    pixels = (images - images.mean((2, 3), keepdim=True)).flatten(1)
    pixels = 0.4 * pixels / pixels.std(1, keepdim=True).clamp(min=0.05)
    centred = features - features.mean(0)
    gram = centred.T @ centred
    ridge = 0.1 * gram.diag().mean() * torch.eye(len(gram))
    return features.mean(0), torch.linalg.solve(gram + ridge, centred.T @ pixels), pixels.mean(0)


def images_from(lab: Lab, features: Tensor) -> Tensor:
    """Decode features to images, and refine those to match, preferring smooth and grey ones."""
    usual, weights, mean = _decoder(lab)
    lab.network.load(lab.initial_model)
    features = features.clamp(0, 100)
    first = ((features - usual) @ weights + mean).view(-1, *lab.auxiliary.x.shape[1:]).clamp(-1, 1)
    x = first.clone().requires_grad_()
    optimiser = torch.optim.Adam([x], 0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, _POLISHING_STEPS)
    for _ in range(_POLISHING_STEPS):
        rough = x.diff(dim=2).square().mean() + x.diff(dim=3).square().mean()
        colour = (x - x.mean(1, keepdim=True)).square().mean()
        mismatch = (dense_inputs(lab, x) - features).square().mean()
        loss = mismatch + 0.3 * rough + 10 * colour + 0.5 * (x - first).square().mean()
        (x.grad,) = torch.autograd.grad(loss, x)
        optimiser.step()
        schedule.step()
    return x.detach() / x.detach().abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-6)
