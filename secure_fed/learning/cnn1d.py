"""The parts of `cnn1d`, the network for windows of signals.

For the convolutions, a window is laid out as an image of one row: (windows, channels, 1, steps). A
convolution with a kernel of one row then runs along time, and hybrid batch-instance normalisation
(HBIN) takes each window's and channel's statistics over its steps. `plan/network.py` has the order.
"""

import torch
from torch import Tensor, nn

from secure_fed.learning.descriptors import Descriptors, compressed

_DETAIL_GAIN = 8.0
_DESCRIPTOR_GAIN, _MOST_DESCRIPTOR_GAIN = 8.0, 1.5


class Cnn1d(nn.Sequential):
    """Layers in order, of which the first describes the window and is joined to what is pooled.

    Convolutions find shapes. They need many rows to learn a spectrum, and normalising a window by
    its own statistics removes its level and its strength, so the descriptors supply those.
    """

    def forward(self, x: Tensor) -> Tensor:
        descriptors, *layers = self
        described = descriptors(x)
        for layer in layers:
            x = layer(x)
            if isinstance(layer, MeanAndPeak):
                x = torch.cat([x, described], dim=1)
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


def descriptors_for(channels: int, steps: int) -> Descriptors:
    """Return descriptors that are about as large as the pooled features beside them."""
    return Descriptors(channels, steps, _DESCRIPTOR_GAIN, _MOST_DESCRIPTOR_GAIN)


def convolution(out: int, into: int, _: int, length: int) -> nn.Conv2d:
    """Return a convolution along time, whose stride is half the length of its kernel."""
    half = length // 2
    return nn.Conv2d(into, out, (1, length), (1, half), (0, half), bias=False)
