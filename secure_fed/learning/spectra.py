"""Fixed features for windows of signals, with nothing to learn and nothing to download.

The features are the cosines and sines of fixed, random sums of a window's descriptors (random
Fourier features), with which a linear head can draw curved boundaries. Under differential privacy
(DP), whatever all rows have in common uses up part of a row's bound, and these have little in
common.
"""

import hashlib

import numpy as np
import torch
from torch import Tensor, nn

from secure_fed.learning.descriptors import Descriptors
from secure_fed.study.keys.backbones import FIXED_WIDTHS, SPECTRA


class Spectra(nn.Module):
    """Maps windows of (channels, steps) to their features."""

    signs: Tensor

    def __init__(self, channels: int, steps: int) -> None:
        super().__init__()
        self.descriptors = Descriptors(channels, steps)
        inputs, sums = self.descriptors.sizes.total, FIXED_WIDTHS[SPECTRA] // 2
        # From a hash, since no random generator promises the same numbers in every version.
        drawn = hashlib.shake_128(b"spectra").digest(inputs * sums // 8)
        bits = torch.from_numpy(np.unpackbits(np.frombuffer(drawn, np.uint8)))
        self.register_buffer("signs", bits.view(inputs, sums) * 2.0 - 1, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            angles = self.descriptors(x) @ self.signs
            return torch.cat([angles.cos(), angles.sin()], dim=1)
