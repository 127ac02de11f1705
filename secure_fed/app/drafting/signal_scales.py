"""Draft `data.centres` and `data.scales`, by which all parties scale their signals alike.

They come from the sites' pooled rows. Every party reads the study, so they are rounded to about
one figure, and the most extreme rows do not move them.
"""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from secure_fed.app.drafting.survey import Survey
from secure_fed.data.signal_counts import OFF, named_channels
from secure_fed.data.signals import Floats
from secure_fed.errors import InputError
from secure_fed.study.keys.data_keys import MAX_COLUMNS

_EXTREME, _FEWEST_EXTREME = 0.05, 10  # the share of the rows, and their least number
_ALIKE = 10  # features whose scales differ by less than this factor share one scale


def settle_scales(
    survey: Survey,
    samples: Mapping[Path, Floats],
    target: Path | None,
    scaling: str | None,
    *,
    is_signal: bool,
) -> None:
    """Add the scales to the survey, given some rows of each party, in the study's shape.

    Raises:
        InputError: If the parties' signals seem to be in different units, and the user has not
            chosen a `scaling`.
    """
    if scaling == "window":
        survey.scaling = scaling
        return
    rows = {path: x.reshape(len(x), x.shape[1], -1) for path, x in samples.items()}
    if is_signal and scaling is None:
        _refuse_other_units(rows)
    pooled = np.concatenate([x for path, x in rows.items() if path != target])
    centres, scales = _moments(pooled)
    sizes = np.hypot(centres, scales)
    is_alike = np.quantile(sizes, 0.99) <= _ALIKE * np.quantile(scales, 0.1)
    if not is_signal and (is_alike or len(scales) > MAX_COLUMNS):
        centres, scales = np.zeros(1), np.sqrt(np.square(sizes).mean(keepdims=True))
    # A channel that never varies gets its level as its scale.
    scales = np.where(scales > 1e-6 * abs(centres), scales, abs(centres))
    survey.scales = [float(f"{scale:.1g}") if scale > 1e-30 else 1.0 for scale in scales]
    survey.centres = [
        round(float(centre), 1 - math.floor(math.log10(3 * scale))) + 0.0
        for centre, scale in zip(centres, survey.scales, strict=True)
    ]


def _moments(x: Floats) -> tuple[Floats, Floats]:
    """Return each channel's mean and standard deviation, from (rows, channels, steps)."""
    values = np.ma.masked_invalid(x)
    levels = values.mean(2)
    centres = _tamed_mean(levels.filled(np.nan))
    squares = values.var(2) + np.square(levels - centres)
    return centres, np.sqrt(_tamed_mean(squares.filled(np.nan)))


def _tamed_mean(values: Floats) -> Floats:
    """Return each column's mean, after its extremes are drawn in. NaN is left out."""
    means = []
    for column in values.T:
        ranked = np.sort(column[~np.isnan(column)])
        cut = min(max(_FEWEST_EXTREME, int(_EXTREME * len(ranked))), len(ranked) // 3)
        means.append(ranked.clip(ranked[cut], ranked[-1 - cut]).mean() if len(ranked) else 0.0)
    return np.array(means)


def _refuse_other_units(parties: Mapping[Path, Floats]) -> None:
    """Refuse a party in which a quarter of the channels or more differ from most parties'."""
    sizes = np.array([np.hypot(*_moments(x)) for x in parties.values()])
    usual = np.sort(sizes, axis=0)[len(sizes) // 2]
    for path, own in zip(parties, sizes, strict=True):
        ratios = np.divide(own, usual, out=np.ones_like(own), where=(own > 0) & (usual > 0))
        channels = np.flatnonzero((ratios > OFF) | (ratios < 1 / OFF)).tolist()
        if 4 * len(channels) >= len(own):
            raise InputError(
                f"{path}: the values of {named_channels(channels)} are about "
                f"{ratios[channels[0]]:.1g} times those of the other parties, as if in other "
                "units; convert them, or give --scaling window to scale each window by itself, or "
                "--scaling channel if the units are the same already"
            )
