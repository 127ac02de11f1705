"""Numbers that describe a window of signals, whatever its channels measure.

Each channel is described by its level, its strength, the shape of its values, its spectrum, the
spectrum of its envelope and its outline, and each pair of near channels by their correlation. The
envelope's spectrum shows how often something recurs, such as a heartbeat or a bearing's knock.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from secure_fed.plan.signal_network import DescriptorSizes

_QUIET = 1e-4  # of a channel's usual variance: anything less counts as silence
_FLOOR = 3e-3  # of a window's power: a band with less counts as empty

# How much each part counts in the distance between two windows
_WEIGHTS = {
    "level": 1.2,
    "strength": 1.0,
    "shape": 1.0,
    "spectrum": 1.1,
    "envelope": 0.7,
    "outline": 0.4,
    "correlation": 1.8,
}


class Descriptors(nn.Module):
    """Maps windows of (channels, steps) to one vector each. It has nothing to learn.

    Each part is scaled so that it counts by its weight, however many values it has. Then it is
    multiplied by `gain`, but no value by more than `most` in all.
    """

    bands: Tensor
    spans: Tensor
    taper: Tensor

    def __init__(self, channels: int, steps: int, gain: float = 1.0, most: float = 2.0) -> None:
        super().__init__()
        self.sizes, self._gain, self._most = DescriptorSizes(channels, steps), gain, most
        points = self.sizes.points
        spans = np.arange(steps)[:, None] * points // steps == np.arange(points)
        constants = {
            "bands": _bands(steps // 2 + 1, self.sizes.bands),
            "spans": spans / spans.sum(0),
            "taper": np.sin(np.pi * (np.arange(steps) + 0.5) / steps),
        }
        for name, values in constants.items():
            self.register_buffer(name, torch.from_numpy(values).float(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            parts = {name: part.flatten(1) for name, part in self._parts(x.float()).items()}
        scaled = [
            min(self._most, self._gain * _WEIGHTS[name] / part.shape[1] ** 0.5) * part
            for name, part in parts.items()
        ]
        return torch.cat(scaled, dim=1)

    def _parts(self, x: Tensor) -> dict[str, Tensor]:
        level = x.mean(2, keepdim=True)
        variance = (x - level).square().mean(2, keepdim=True) + _QUIET
        unit = (x - level) * variance.rsqrt()
        squares, envelope = unit.square(), unit.abs()
        skew, peaks = (squares * unit).mean(2), squares.square().mean(2)
        parts = {
            "level": compressed(level),
            "strength": compressed(variance.log() / 2),
            "shape": torch.cat([compressed(skew), ((1 + peaks) / 4).log()], dim=1),
            "spectrum": self._spectrum(unit),
            "envelope": self._spectrum(envelope - envelope.mean(2, keepdim=True)),
            "outline": unit @ self.spans,
        }
        if lags := self.sizes.lags:
            products = [(unit[:, lag:] * unit[:, :-lag]).mean(2) for lag in lags]
            parts["correlation"] = torch.cat(products, dim=1)
        return parts

    def _spectrum(self, x: Tensor) -> Tensor:
        """Return the logarithm of each band's power, less their mean."""
        real, imaginary = torch.view_as_real(torch.fft.rfft(x * self.taper)).unbind(3)
        power = (real.square() + imaginary.square()) @ self.bands
        logarithms = (4 / x.shape[2] ** 2 * power + _FLOOR).log()
        return logarithms - logarithms.mean(2, keepdim=True)


def compressed(x: Tensor) -> Tensor:
    """Return values that follow `x` near 0, and its logarithm far from 0."""
    return (x.abs() + 1).log() * x.sign()  # `log1p` takes several times as long


def _bands(frequencies: int, count: int) -> NDArray[np.float64]:
    """Return overlapping triangles as (frequencies, bands), which widen as the frequency rises."""
    knee = count / 4  # below this frequency, bands are about equally wide
    places = np.log1p(np.arange(frequencies) / knee)
    places *= (count - 1) / places[-1]
    return np.asarray(np.maximum(0, 1 - abs(places[:, None] - np.arange(count))))
