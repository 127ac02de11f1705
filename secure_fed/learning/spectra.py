"""Fixed features for windows of signals, with nothing to learn and nothing to download.

Each channel is described by its level, its strength, the shape of its values, its spectrum, the
spectrum of its envelope and its outline, and each pair of near channels by their correlation.
The features are cosines of fixed, random sums of those numbers (random Fourier features), with
which a linear head can draw curved boundaries. Under differential privacy (DP), whatever all rows
have in common uses up part of a row's bound, and such cosines have little in common.
"""

import hashlib
import math

import numpy as np
import torch
from torch import Tensor, nn

from secure_fed.learning.cnn1d import QUIET, compressed
from secure_fed.study.keys.backbones import FIXED_WIDTHS, SPECTRA

_BANDS_IN_ALL, _FEWEST_BANDS, _MOST_BANDS = 96, 8, 48
_OUTLINE_POINTS = 16
_NEAR_CHANNELS = 8  # each channel is correlated with so many of those that follow it
_FLOOR = 3e-3  # of a window's power: a band with less counts as empty

# How much each part counts in the distance between two windows
_WEIGHTS = {
    "level": 0.6,
    "strength": 0.5,
    "shape": 1.0,
    "spectrum": 1.1,
    "envelope": 0.7,
    "outline": 0.4,
    "correlation": 1.8,
}


class Spectra(nn.Module):
    """Maps windows of (channels, steps) to their features."""

    signs: Tensor
    bands: Tensor
    spans: Tensor
    taper: Tensor

    def __init__(self, channels: int, steps: int) -> None:
        super().__init__()
        self._lags = range(1, min(channels, _NEAR_CHANNELS + 1))
        count = min(max(_BANDS_IN_ALL // channels, _FEWEST_BANDS), _MOST_BANDS, steps // 2)
        points = min(_OUTLINE_POINTS, steps)
        pairs = sum(channels - lag for lag in self._lags)
        inputs, sums = channels * (4 + 2 * count + points) + pairs, FIXED_WIDTHS[SPECTRA] // 2
        # From a hash, since no random generator promises the same numbers in every version.
        drawn = hashlib.shake_128(b"spectra").digest(inputs * sums // 8)
        signs = np.unpackbits(np.frombuffer(drawn, np.uint8)).reshape(inputs, sums) * 2.0 - 1
        spans = np.arange(steps)[:, None] * points // steps == np.arange(points)
        constants = {
            "signs": signs,
            "bands": _bands(steps // 2 + 1, count),
            "spans": spans / spans.sum(0),
            "taper": np.sin(np.pi * (np.arange(steps) + 0.5) / steps),
        }
        for name, values in constants.items():
            self.register_buffer(name, torch.from_numpy(values).float(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            parts = [(name, part.flatten(1)) for name, part in self._described(x.float()).items()]
            scaled = [_WEIGHTS[name] / math.sqrt(part.shape[1]) * part for name, part in parts]
            angles = torch.cat(scaled, dim=1) @ self.signs
            return torch.cat([angles.cos(), angles.sin()], dim=1)

    def _described(self, x: Tensor) -> dict[str, Tensor]:
        level = x.mean(2, keepdim=True)
        variance = (x - level).square().mean(2, keepdim=True) + QUIET
        unit = (x - level) * variance.rsqrt()
        skew, peaks = unit.pow(3).mean(2), unit.pow(4).mean(2)
        envelope = unit.abs()
        parts = {
            "level": 2 * compressed(level),
            "strength": 2 * compressed(variance.log() / 2),
            "shape": torch.cat([compressed(skew), peaks.log1p()], dim=1),
            "spectrum": self._spectrum(unit),
            "envelope": self._spectrum(envelope - envelope.mean(2, keepdim=True)),
            "outline": unit @ self.spans,
        }
        if self._lags:
            products = [(unit[:, lag:] * unit[:, :-lag]).mean(2) for lag in self._lags]
            parts["correlation"] = torch.cat(products, dim=1)
        return parts

    def _spectrum(self, x: Tensor) -> Tensor:
        """Return the logarithm of each band's power."""
        power = torch.view_as_real(torch.fft.rfft(x * self.taper)).square().sum(3)
        return (4 / x.shape[2] ** 2 * (power @ self.bands) + _FLOOR).log()


def _bands(frequencies: int, count: int) -> np.ndarray:
    """Return overlapping triangles as (frequencies, bands), which widen as the frequency rises."""
    knee = count / 4  # below this frequency, bands are about equally wide
    places = np.log1p(np.arange(frequencies) / knee)
    places *= (count - 1) / places[-1]
    return np.asarray(np.maximum(0, 1 - abs(places[:, None] - np.arange(count))))
