"""Bring windows of signals, or embeddings, to the study's shape and scale.

What becomes of a row depends on that row and on the study alone, as differential privacy requires.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secure_fed.data.read_counts import ReadCounts
from secure_fed.data.signal_counts import FAR_OFF, OFF, SignalCounts
from secure_fed.errors import InputError
from secure_fed.study.keys.data_keys import Data

Floats = NDArray[np.float64]

LIMIT = 1000.0  # in scales: a value further from its channel's centre is read as this far


def arranged(x: NDArray[Any], shape: Sequence[int]) -> NDArray[Any] | None:
    """Return the rows in this shape, or None if they do not have it.

    Axes of length 1 are ignored, and rows of two axes may have them in the other order.
    """
    own, wanted = ([size for size in each if size != 1] for each in (x.shape[1:], shape))
    if own == wanted:
        return x.reshape(len(x), *shape)
    if len(shape) == len(own) == 2 and own == wanted[::-1]:
        return x.reshape(len(x), *own).transpose(0, 2, 1)
    return None


def prepared(
    stored: NDArray[Any], data: Data, at: Callable[[int], str]
) -> tuple[NDArray[np.float32], ReadCounts]:
    """Return rows as a network takes them, with counts of how they were read.

    Args:
        stored: Some rows, in their own units.
        data: The study's `[data]` section.
        at: Gives the words that name a row in a message, from its place in `stored`.

    Raises:
        InputError: If a row has another shape, or values that cannot be read.
    """
    is_signal = data.kind == "signals"
    x = arranged(stored, data.input_shape)
    if x is None or not (is_signal or x.ndim == 2 or x.shape == stored.shape):
        fix = "cut or resample all windows to one length, with the same channels, or " * is_signal
        raise InputError(
            f"{at(0)} has shape {list(stored.shape[1:])}, not {data.shape}; {fix}fix data.shape"
        )
    x = x.astype(np.float64, order="C")
    values = x.reshape(len(x), -1)
    for row in np.flatnonzero((abs(values) > np.finfo(np.float32).max).any(1)).tolist():
        raise InputError(
            f"{at(row)} has an infinite value; save a missing value as NaN, and values above "
            "65,504 as float32"
        )
    is_nan = np.isnan(values)
    for row in np.flatnonzero(is_nan.all(1) if is_signal else is_nan.any(1)).tolist():
        raise InputError(f"{at(row)} {'is all' if is_signal else 'has a'} NaN; remove or fill it")
    along = (-1, *[1] * (x.ndim - 2))
    centres, scales = (np.reshape(v, along) for v in (data.centres or 0.0, data.scales or 1.0))
    if not is_signal:
        with np.errstate(over="ignore"):
            return ((x - centres) / scales).astype(np.float32), ReadCounts(len(x))
    for row, channel in np.argwhere(np.isnan(x).any(2)):
        x[row, channel] = _filled(x[row, channel], centres[channel % len(centres), 0])
    counts = SignalCounts(int(is_nan.any(1).sum()))
    if data.scaling == "window":
        x = x - x[:, :, :1]  # so that a flat channel is exactly 0
        centres, scales = x.mean(2, keepdims=True), x.std(2, keepdims=True)
        scales[scales == 0] = 1
    else:
        counts += _off_scale(x, centres, scales)
    scaled = ((x - centres) / scales).clip(-LIMIT, LIMIT)
    return scaled.astype(np.float32), ReadCounts(len(x), signals=counts)


def _filled(values: Floats, centre: float) -> Floats:
    """Fill one channel's gaps with straight lines, and a gap at an end with a mirror image.

    A mirror image keeps the rhythm and the strength of a short window that was padded with NaN.
    """
    known = np.flatnonzero(~np.isnan(values))
    if len(known) == 0:
        return np.full_like(values, centre)
    first, last = known[0], known[-1]
    inner = np.interp(np.arange(first, last + 1), known, values[known])
    return np.pad(inner, (first, len(values) - 1 - last), mode="reflect")


def _off_scale(x: Floats, centres: Floats, scales: Floats) -> SignalCounts:
    """Count the windows in which each channel is much larger or smaller than the study expects."""
    ratios = np.sqrt(np.square(x).mean(2)) / np.hypot(centres, scales)[:, 0]
    ratios[ratios == 0] = 1  # a sensor that is switched off has no units
    factors = np.maximum(ratios, 1 / ratios)
    off, far_off = (tuple((factors > limit).sum(0).tolist()) for limit in (OFF, FAR_OFF))
    return SignalCounts(off=off, far_off=far_off)
