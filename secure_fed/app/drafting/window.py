"""Propose `data.window` for images of more than 8 bits."""

from collections.abc import Iterable, Sequence

import numpy as np

from secure_fed.app.drafting.kinds import round_range
from secure_fed.data.pixels import BYTE, Pixels

SAMPLE = 100  # images from each site

_STRAY_PIXELS, _STRAY_IMAGES = 0.001, 0.02  # the shares that may lie outside, at each end
_MOST_PIXELS = 2**16  # of one image, to judge it by


def guess_window(sites: Iterable[Iterable[Pixels]]) -> list[float] | None:
    """Rounded outward. None if the images' own scales serve, as they do when they are filled."""
    spans, is_needed = list[Sequence[float]](), False
    for images in sites:
        found = [(_span(each), each.scale) for each in images if each.scale != BYTE]
        if not found:
            continue
        lows, highs = zip(*(span for span, _ in found), strict=True)
        low = float(np.quantile(lows, _STRAY_IMAGES, method="higher"))
        high = float(np.quantile(highs, 1 - _STRAY_IMAGES, method="lower"))
        spans.append((low, high))
        is_needed |= any(not scale or high - low < (scale[1] - scale[0]) / 2 for _, scale in found)
    if not is_needed:
        return None
    return round_range(min(low for low, _ in spans), max(high for _, high in spans))


def _span(image: Pixels) -> tuple[float, float]:
    values = image.values.reshape(-1)
    values = values[:: 2 * (len(values) // _MOST_PIXELS // 2) + 1].astype(np.float64)
    values = values[np.isfinite(values)]
    low, high = np.quantile(values, [_STRAY_PIXELS, 1 - _STRAY_PIXELS]) if len(values) else (0, 0)
    return low, high
