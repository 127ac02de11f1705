"""The limits and checks of the `[data]` keys that describe signals and embeddings."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from secure_fed.study.keys.data_keys import Data

MAX_CHANNELS = 1024
MIN_STEPS, MAX_STEPS = 8, 2**18


def is_window(shape: list[int]) -> bool:
    """Return whether this is the shape of a window of signals, within the limits."""
    return len(shape) == 2 and shape[0] <= MAX_CHANNELS and MIN_STEPS <= shape[1] <= MAX_STEPS


def signal_conflicts(data: "Data") -> Iterator[str]:
    """Yield the problems of `data.shape`, `data.centres`, `data.scales` and `data.scaling`."""
    if (data.kind in ("tensors", "signals")) != (data.shape is not None):
        yield (
            "data.shape goes with data.kind = 'tensors' or 'signals', for one row; give both or "
            "neither"
        )
    elif data.kind == "signals" and not is_window(data.shape or []):
        yield (
            f"data.shape is {data.shape}; give [channels, steps], with up to {MAX_CHANNELS:,} "
            f"channels and {MIN_STEPS} to {MAX_STEPS:,} steps"
        )
    if data.scaling and data.kind != "signals":
        yield "data.scaling is for signals; remove it"
    for key, values in (("centres", data.centres), ("scales", data.scales)):
        if values is None:
            continue
        if not data.shape or data.scaling == "window":
            yield f"data.{key} is for signals or tensors that are scaled by channel; remove it"
        elif len(values) not in (1, data.shape[0]):
            yield (
                f"data.{key} has {len(values)} values; give one for each of the {data.shape[0]} "
                "channels or features, or one for all"
            )
