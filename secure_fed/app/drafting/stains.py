"""Detect a colour cast that differs between the parties, as from a stain or a scanner."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from secure_fed.app.drafting.image_sets import ImageSet
from secure_fed.data.pixels import Pixels

_LEAST_CAST = 0.01  # of a channel's share of the light: less is rounding, or too faint to matter
_MOST_SIDE = 64  # pixels that are looked at along each side


def differ_in_stain(parties: Sequence[ImageSet]) -> bool:
    """Return whether an image's overall colour varies more between the parties than within them.

    Ordinary photographs vary far more within a party, and their colours help to tell the classes.
    """
    samples = [np.array([_tint(image) for image in party.preview]) for party in parties]
    between = np.var([sample.mean(0) for sample in samples], axis=0).sum()
    within = np.median([sample.var(0).sum() for sample in samples])
    return bool(between > max(within, _LEAST_CAST**2))


def _tint(image: Pixels) -> NDArray[np.float64]:
    """Return the shares of red, green and blue in an image, which brightness does not change."""
    step = max(1, max(image.values.shape[1:]) // _MOST_SIDE)
    values = np.nan_to_num(image.values[:, ::step, ::step].astype(np.float64), posinf=0, neginf=0)
    light = np.broadcast_to(np.abs(values).mean((1, 2)), 3) + 1e-12
    return np.asarray(light / light.sum())
