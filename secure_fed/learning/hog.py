"""Histograms of oriented gradients (HOG): fixed features for small images, with nothing to learn.

Under differential privacy (DP) a row's features are scaled to one length, and whatever all rows
have in common uses up part of it. So what neighbouring cells and orientations share is taken out,
by constants: no party's statistics are needed. After the histograms come the magnitudes of fixed,
random sums of them, with which a linear head can tell apart several ways to draw one class.
"""

import hashlib

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from secure_fed.study.keys.backbones import FIXED_WIDTHS, HOG

_SIDE, _CELLS, _ORIENTATIONS = 32, 8, 8
_BINS = _ORIENTATIONS * _CELLS**2
_RANDOM_SUMS = FIXED_WIDTHS[HOG] - _BINS

_SHARPNESS = 4.0  # of the bell by which a gradient votes for the orientations near its own
_SHARED = 0.8  # how much of a cell's mean, and then of its surroundings, is taken out
_RANDOM_LENGTH = 0.6  # of the random sums, against the histograms' 1
# Standard deviations, in sides of the image
_CELL, _SURROUNDINGS, _WINDOW = 0.0625, 0.15, 0.3


class Hog(nn.Module):
    """Maps images of any size and channels to their features. A negative gives the same ones."""

    signs: Tensor

    def __init__(self) -> None:
        super().__init__()
        # From a hash, since no random generator promises the same numbers in every version.
        drawn = hashlib.shake_128(b"hog").digest(_BINS * _RANDOM_SUMS // 8)
        bits = torch.from_numpy(np.unpackbits(np.frombuffer(drawn, np.uint8)))
        self.register_buffer("signs", bits.view(_BINS, -1) * 2.0 - 1, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            histograms = _standardised(_histograms(x.float().contiguous()))
            sums = _standardised((histograms @ self.signs).abs())
            return torch.cat([histograms, _RANDOM_LENGTH * sums], dim=1)


def _standardised(rows: Tensor) -> Tensor:
    return F.normalize(rows - rows.mean(1, keepdim=True), eps=1e-6)


def _histograms(x: Tensor) -> Tensor:
    if x.shape[-1] != _SIDE:
        x = F.interpolate(x, _SIDE, mode="bilinear", antialias=x.shape[-1] > _SIDE)
    cells, pixels = _centres(_CELLS, x), _centres(_SIDE, x)
    h = _blur(_votes(x), cells, pixels, _CELL).sqrt()
    h = h - _SHARED * h.mean(1, keepdim=True)
    h = h - _SHARED * _blur(h, cells, cells, _SURROUNDINGS)
    window = _bell(cells - 0.5, _WINDOW)  # the subject is more often in the middle
    return ((h - h.mean((1, 2, 3), keepdim=True)) * window * window[:, None]).flatten(1)


def _votes(x: Tensor) -> Tensor:
    """Spread each pixel's edge strength over the orientations.

    Angles are doubled, so that opposite gradients add up and do not cancel.
    """
    down, across = _slopes(x.mT).mT, _slopes(x)
    cos = (across.square() - down.square()).sum(1, keepdim=True)
    sin = (2 * across * down).sum(1, keepdim=True)
    energy = torch.hypot(cos, sin).clamp(min=1e-20)
    angles = torch.arange(_ORIENTATIONS).to(x)[:, None, None] * (2 * torch.pi / _ORIENTATIONS)
    nearness = (cos / energy) * angles.cos() + (sin / energy) * angles.sin()
    return energy.sqrt() * (_SHARPNESS * (nearness - 1)).exp()


def _slopes(x: Tensor) -> Tensor:
    """Differentiate along the last axis. `torch.gradient` would fix an export's batch size."""
    inner = (x[..., 2:] - x[..., :-2]) / 2
    return torch.cat([x[..., 1:2] - x[..., :1], inner, x[..., -1:] - x[..., -2:-1]], dim=-1)


def _centres(count: int, like: Tensor) -> Tensor:
    return (torch.arange(count, device=like.device) + 0.5) / count


def _bell(distance: Tensor, deviation: float) -> Tensor:
    # Cut off before the values turn denormal, which would slow a CPU a hundredfold.
    return (-0.5 * (distance / deviation).square()).clamp(min=-30).exp()


def _blur(maps: Tensor, at: Tensor, given: Tensor, deviation: float) -> Tensor:
    weights = F.normalize(_bell(at[:, None] - given, deviation), p=1)
    return weights @ (maps @ weights.T)
