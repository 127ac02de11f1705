"""Settle `data.window`, the one scale on which all parties read images of more than 8 bits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from secure_fed.app.drafting.disclosure import round_range
from secure_fed.app.drafting.image_sets import ImageSet
from secure_fed.data.pixels import BYTE, Pixels
from secure_fed.data.shading import LEAST_CONTRAST, SIGNED_UNIT, UNIT, WORD
from secure_fed.errors import InputError

_USUAL_SCALES = (UNIT, SIGNED_UNIT, BYTE, WORD)  # the scales on which arrays are usually saved
_STRAY_PIXELS, _STRAY_IMAGES = 0.001, 0.02  # the shares that may lie outside, at each end
_LEAST_IMAGES = 10  # this many images reach each end of a window, so that it reveals no one image
_MOST_PIXELS = 2**16  # of one image, to judge it by
_FLAT = LEAST_CONTRAST / 255  # an image that spans less of its scale has lost its contrast

Span = tuple[float, float]


@dataclass(frozen=True)
class _Party:
    """The pixel ranges in a sample of one party's images of over 8 bits."""

    path: Path
    spans: list[Span]  # one for each image
    scales: list[tuple[int, int] | None]  # those of the images' own types
    extremes: Span | None  # of the whole array, for an `.npz` file

    @property
    def span(self) -> Span:
        """The range that the images usually reach, ignoring a few outlying images."""
        return _common(self.spans, _LEAST_IMAGES)

    @property
    def width(self) -> float:
        return self.span[1] - self.span[0]

    @property
    def share_of_type(self) -> float:
        """The least share of a type's range that its images fill, or 0 if a type cannot serve."""
        shares = []
        for scale in set(self.scales):
            spans = [s for s, own in zip(self.spans, self.scales, strict=True) if own == scale]
            (low, high), usual = _common(spans, 1), np.median([end - start for start, end in spans])
            if not scale or not _holds(scale, self.extremes or scale) or usual <= _FLAT * scale[1]:
                return 0
            shares.append((high - low) / scale[1])
        return min(shares)

    def share_of(self, window: Sequence[float]) -> float:
        """Return the share of the window that the images fill."""
        low, high = np.clip(self.span, window[0], window[1])
        return float(high - low) / (window[1] - window[0])


def settle_window(
    sites: Sequence[ImageSet], target: ImageSet | None, given: Sequence[float] | None
) -> tuple[list[float] | None, list[str]]:
    """Return the window, or None if the images' own types serve, and what to tell the user.

    The target's pixels set the window's ends only if no site has images that need one.

    Raises:
        InputError: The parties seem to be on different scales, and no window is `given`.
    """
    if given and not -1e30 <= given[0] < given[1] <= 1e30:
        raise InputError(f"--window is {given[0]:g} {given[1]:g}; give black, and then white")
    at_sites = [party for site in sites if (party := _look_at(site))]
    parties = at_sites + ([party] if target and (party := _look_at(target)) else [])
    if not parties:
        unused = ["the window is not used on these images, which have 8 bits"]
        return (list(given), unused) if given else (None, [])
    if given:
        return list(given), _of_small_shares(parties, given)
    if usual := _usual_scale(parties):
        window = [float(end) for end in usual]
        remark = "are taken to run from black at {:g} to white at {:g}; if not, change data.window"
    elif _types_serve(parties):
        return None, ["the images have over 8 bits, and each is shown over its type's whole range"]
    else:
        pooled = [span for party in at_sites or parties for span in party.spans]
        spans = [_common(pooled, _LEAST_IMAGES), *(party.span for party in at_sites)]
        window = round_range(min(low for low, _ in spans), max(high for _, high in spans))
        remark = (
            "are shown from black at {:g} to white at {:g}; set data.window to the window that a "
            "clinician would use"
        )
    _refuse_other_scales(parties, window)
    remarks = [f"the images have over 8 bits, and {remark.format(*window)}"]
    return window, remarks + _of_small_shares(parties, window)


def _look_at(images: ImageSet) -> _Party | None:
    found = [(_span(each), each.scale) for each in images.sample if each.is_deep or images.extremes]
    if not found:
        return None
    return _Party(images.path, [s for s, _ in found], [s for _, s in found], images.extremes)


def _usual_scale(parties: Sequence[_Party]) -> Span | None:
    """Return the first customary scale, such as 0 to 1, that all the arrays fit and make use of."""
    extremes = [party.extremes for party in parties if party.extremes]
    if len(extremes) < len(parties):
        return None
    low, high = min(low for low, _ in extremes), max(high for _, high in extremes)
    scale = next((scale for scale in _USUAL_SCALES if _holds(scale, (low, high))), None)
    if scale is None or high - low < (scale[1] - scale[0]) / 2:
        return None
    if scale == SIGNED_UNIT and low > -0.5:  # from 0 to 1, with an overshoot
        return None
    return scale if max(party.share_of(scale) for party in parties) > 2 * _FLAT else None


def _types_serve(parties: Sequence[_Party]) -> bool:
    """Return whether each image can be shown over its own type's range, with no window."""
    least = min(party.share_of_type for party in parties)
    # One window would darken a 12-bit scanner's images beside a 14-bit scanner's.
    differ = len({scale for party in parties for scale in party.scales}) > 1
    tops = [party.span[1] for party in parties]
    return least >= 0.5 or (least > 0 and differ and max(tops) > 2 * min(tops))


def _refuse_other_scales(parties: Sequence[_Party], window: Sequence[float]) -> None:
    widest, *others = sorted(parties, key=lambda party: -party.share_of(window))
    has_negatives = tuple(window) == SIGNED_UNIT and any(p.span[0] < -0.5 for p in parties)
    for party in [*others, widest] if others else ():
        is_lost = party.width > 0 and party.share_of(window) < _FLAT
        is_clipped = party.width * _FLAT > window[1] - window[0]
        is_unit = has_negatives and _holds(UNIT, party.extremes or party.span)
        if is_lost or is_clipped or is_unit:
            other = others[0] if party is widest else widest
            (low, high), (start, end) = (round_range(*each.span) for each in (party, other))
            raise InputError(
                f"{party.path} has pixels from {low:g} to {high:g}, and {other.path} from "
                f"{start:g} to {end:g}, so no one data.window suits both; save them on one scale "
                "or in 8 bits, or give --window BLACK WHITE if they are on one scale already"
            )


def _of_small_shares(parties: Sequence[_Party], window: Sequence[float]) -> list[str]:
    most = max(party.share_of(window) for party in parties)
    return [
        f"{party.path} fills only a small part of data.window; if it has a scale of its own, save "
        "its images in the window's units, or in 8 bits"
        for party in parties
        if party.share_of(window) < max(most / 2, _FLAT)
    ]


def _holds(scale: Sequence[float], span: Span) -> bool:
    return scale[0] <= span[0] and span[1] <= scale[1]


def _common(spans: Sequence[Span], least: int) -> Span:
    """Return the range whose ends at least `least` images reach, or half if they are few."""
    rank = min(max(least, math.ceil(_STRAY_IMAGES * len(spans))), (len(spans) + 1) // 2)
    lows, highs = map(sorted, zip(*spans, strict=True))
    return lows[rank - 1], highs[-rank]


def _span(image: Pixels) -> Span:
    values = image.unpadded()
    values = values[:: 2 * (len(values) // _MOST_PIXELS // 2) + 1].astype(np.float64)
    values = values[np.isfinite(values)]
    low, high = np.quantile(values, [_STRAY_PIXELS, 1 - _STRAY_PIXELS]) if len(values) else (0, 0)
    return float(low), float(high)
