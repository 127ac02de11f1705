"""Strong views of windows of signals. They mimic another person, device or placement of sensors.

They assume nothing about what the channels measure. So no view reverses time or flips a channel's
sign, which would change the meaning of an ECG, and the speed changes only slightly, since a
rhythm's frequency may be the class.
"""

import math

import torch
from torch import Generator, Tensor

_SPEED = 0.1  # the most that the logarithm of the speed changes
_SHIFT = 0.1  # of the window's length
_GAIN = 0.3  # the most that the logarithm changes: once for the window, and once for each channel
_CROSSTALK = 0.4  # the deviation of what all channels leak into one, against their own
_OFFSET = 0.3  # the deviation of a channel's change of level, in units of its scale


def signal_view(x: Tensor, generator: Generator) -> Tensor:
    """Change each window's speed and start, and its channels' gains, crosstalk and levels."""
    count, channels, _ = x.shape

    def uniform(*shape: int) -> Tensor:
        return (2 * torch.rand(count, *shape, generator=generator) - 1).to(x.device)

    def normal(*shape: int) -> Tensor:
        return torch.randn(count, *shape, generator=generator).to(x.device)

    x = _resampled(x, (_SPEED * uniform(1)).exp(), _SHIFT * uniform(1))
    level = x.mean(2, keepdim=True)
    gains = (_GAIN * (uniform(1, 1) + uniform(channels, 1))).exp()
    own = torch.eye(channels, device=x.device)
    mix = own + (1 - own) * normal(channels, channels) * (_CROSSTALK / math.sqrt(channels))
    return mix @ (gains * (x - level)) + level + _OFFSET * normal(channels, 1)


def _resampled(x: Tensor, speed: Tensor, shift: Tensor) -> Tensor:
    """Play each window at its speed about its middle, shifted, and mirrored beyond its ends."""
    last = x.shape[2] - 1
    steps = torch.arange(last + 1, device=x.device)
    at = (steps - last / 2) * speed + last * (0.5 + shift)
    at = last - (last - at.abs()).abs()
    before = at.floor().clamp(0, last - 1)
    places = before.long()[:, None].expand_as(x)
    return torch.lerp(x.gather(2, places), x.gather(2, places + 1), (at - before)[:, None])
