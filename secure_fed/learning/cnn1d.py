"""The parts of `cnn1d`, the network for windows of signals.

For the convolutions, a window is laid out as an image of one row: (windows, channels, 1, steps). A
convolution with a kernel of one row then runs along time, and hybrid batch-instance normalisation
(HBIN) takes each window's and channel's statistics over its steps. `plan/network.py` has the order.
"""

import torch
from torch import Tensor, nn

_DETAIL_GAIN = 8.0
QUIET = 1e-4  # of a channel's usual variance: anything less counts as silence


class Cnn1d(nn.Sequential):
    """Layers in order, with each channel's level and strength joined to what is pooled.

    Normalising a window by its own statistics removes those two, and they may tell the class.
    """

    def forward(self, x: Tensor) -> Tensor:
        level = x.mean(2, keepdim=True)
        strength = ((x - level).square().mean(2) + QUIET).log() / 4 + 0.5
        for layer in self:
            x = layer(x)
            if isinstance(layer, MeanAndPeak):
                x = torch.cat([x, compressed(level[:, :, 0]), strength], dim=1)
        return x


class LevelAndDetail(nn.Module):
    """Give each channel twice, on a scale that compresses spikes, and add the time as a channel.

    The first copy keeps the channel's level. The second is magnified about the window's own mean,
    so that a faint tremor shows beside a large level. The time lets the network tell early from
    late, for windows that are aligned to an event, such as a heartbeat or a stimulus.
    """

    def forward(self, x: Tensor) -> Tensor:
        detail = _DETAIL_GAIN * (x - x.mean(2, keepdim=True))
        time = torch.linspace(-1, 1, x.shape[2], device=x.device).expand_as(x[:, :1])
        h = torch.cat([compressed(x), compressed(detail) / 2, time], dim=1)
        return h[:, :, None].contiguous(memory_format=torch.channels_last)  # quicker on a CPU


class MeanAndPeak(nn.Module):
    """Pool each channel over time: its mean shows a lasting pattern, and its peak a brief one."""

    def forward(self, h: Tensor) -> Tensor:
        h = h[:, :, 0]
        return torch.cat([h.mean(2), h.max(2).values], dim=1)


def compressed(x: Tensor) -> Tensor:
    """Return values that follow `x` near 0, and its logarithm far from 0."""
    return x.sign() * x.abs().log1p()


def convolution(out: int, into: int, _: int, length: int) -> nn.Conv2d:
    """Return a convolution along time, whose stride is half the length of its kernel."""
    half = length // 2
    return nn.Conv2d(into, out, (1, length), (1, half), (0, half), bias=False)
