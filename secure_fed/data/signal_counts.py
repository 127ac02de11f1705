"""Counts of how windows of signals were read. They are shown to the file's owner alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest

OFF, FAR_OFF = 6, 30  # how many times larger or smaller a channel is than the study expects

_NEARLY_ALL = 0.9
_FEWEST_WINDOWS = 10  # fewer may all be at rest
_MOST_NAMED = 8


@dataclass(frozen=True)
class SignalCounts:
    """The windows with gaps and, for each channel, those in which it is off its scale."""

    gaps: int = 0
    off: tuple[int, ...] = ()
    far_off: tuple[int, ...] = ()

    def __add__(self, other: "SignalCounts") -> "SignalCounts":
        off, far_off = (
            tuple(map(sum, zip_longest(*pair, fillvalue=0)))
            for pair in ((self.off, other.off), (self.far_off, other.far_off))
        )
        return SignalCounts(self.gaps + other.gaps, off, far_off)

    def refusals(self, windows: int) -> Iterator[str]:
        """Yield a problem if half of the channels or more are clearly in other units."""
        if (channels := _usually(self.far_off, windows)) and 2 * len(channels) >= len(self.off):
            yield _other_units(channels, FAR_OFF)

    def misfits(self, windows: int) -> Iterator[str]:
        """Yield a warning for each sign that the file does not mean what the study assumes."""
        if self.gaps:
            yield f"{self.gaps:,} of {windows:,} windows have gaps (NaN), which are filled in"
        if channels := _usually(self.off, windows):
            yield _other_units(channels, OFF)


def _usually(counts: tuple[int, ...], windows: int) -> list[int]:
    least = max(_FEWEST_WINDOWS, _NEARLY_ALL * windows)
    return [channel for channel, count in enumerate(counts) if count >= least]


def named_channels(channels: list[int]) -> str:
    """Return words that name these channels by their indices."""
    listed = ", ".join(map(str, channels[:_MOST_NAMED])) + ", …" * (len(channels) > _MOST_NAMED)
    return f"channel{'s' * (len(channels) > 1)} {listed} (counted from 0)"


def _other_units(channels: list[int], factor: int) -> str:
    return (
        f"in nearly all windows, the values of {named_channels(channels)} are over {factor} times "
        "larger or smaller than data.centres and data.scales expect, as if in other units; convert "
        "them, or correct those keys"
    )
