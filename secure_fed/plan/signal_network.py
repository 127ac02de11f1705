"""The sizes within the networks for signals, which follow from a window's shape alone."""

import math
from dataclasses import dataclass

_SHORT_WINDOW = 320  # steps
_BANDS_IN_ALL, _FEWEST_BANDS, _MOST_BANDS = 96, 8, 48
_OUTLINE_POINTS = 16
_NEAR_CHANNELS = 8


@dataclass(frozen=True)
class DescriptorSizes:
    """How finely `learning/descriptors.py` describes a window."""

    channels: int
    steps: int

    @property
    def bands(self) -> int:
        """The frequency bands of each channel. With few channels they are narrower."""
        wanted = max(_BANDS_IN_ALL // self.channels, _FEWEST_BANDS)
        return min(wanted, _MOST_BANDS, self.steps // 2)

    @property
    def points(self) -> int:
        """The points of each channel's outline."""
        return min(_OUTLINE_POINTS, self.steps)

    @property
    def lags(self) -> range:
        """How many places apart the channels lie that are correlated with each other."""
        return range(1, min(self.channels, _NEAR_CHANNELS + 1))

    @property
    def total(self) -> int:
        """The number of descriptors of a window."""
        pairs = sum(self.channels - lag for lag in self.lags)
        return self.channels * (4 + 2 * self.bands + self.points) + pairs


def stages_for(steps: int) -> list[tuple[int, int]]:
    """Return the channels and the kernel's length of each of `cnn1d`'s convolutions.

    A kernel of 5 has a stride of 2. A long window first passes kernels of 9, with a stride of 4.
    """
    long = max(0, math.ceil(math.log(steps / _SHORT_WINDOW, 4)))
    return [(32, 9)] * long + [(32, 5), (48, 5), (64, 5)]
