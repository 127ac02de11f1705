"""Dice and IoU (intersection over union) between predicted masks and true ones.

Both are computed for each image and each class other than the background. A class that is in
neither mask has no score there. An image's score is the mean over its classes, and the reported
score is the mean over the images that have one.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secure_fed.plan.scores import Scores
from secure_fed.scores.derivatives import Floats, Smooth
from secure_fed.scores.sample import ScoreSheet, within_unit

_NAMES = ("dice", "iou")
_NORMAL_REACH = 1.96  # standard deviations, for 95%


def pixel_counts(called: NDArray[Any], true: NDArray[Any], classes: int) -> Floats:
    """Count each image's pixels of each class: those in both masks, and those in either.

    A pixel whose true class is negative is left out. The result is (images, 2, classes - 1).
    """
    counts = np.zeros((len(true), 2, classes - 1))
    for row, (one, other) in enumerate(zip(called, true, strict=True)):
        pairs = (other.ravel().astype(int) + 1) * classes + one.ravel().astype(int)
        table = np.bincount(pairs, minlength=(classes + 1) * classes).reshape(-1, classes)[1:]
        both = table.diagonal()
        counts[row] = np.stack([both, table.sum(0) + table.sum(1) - both])[:, 1:]
    return counts


def entries(counts: Floats) -> Floats:
    """Return what each image adds to a total: 1 if it has a score, its Dice, its IoU, and 1.

    The two scores are centred on one half, which lessens the noise that DP needs for them.
    """
    both, either = counts[:, 0], counts[:, 1]
    shown = (either > 0).sum(1)
    is_scored = (shown > 0).astype(np.float64)
    by_class = 2 * both / (both + either).clip(min=1), both / either.clip(min=1)
    centred = (each.sum(1) / shown.clip(min=1) - is_scored / 2 for each in by_class)
    return np.stack([is_scored, *centred, np.ones_like(is_scored)], 1)


def add_means(sheet: ScoreSheet, totals: Smooth) -> None:
    """Add the mean Dice and IoU, given the totals of `entries`."""
    sample, images = sheet.sample, totals[0]
    if not sample.is_clear(images) or float(images) < 0.5:
        return
    for name, total in zip(_NAMES, totals[1:], strict=False):
        sheet.add(name, mean := total / images + 0.5)
        if sample.noise:  # no values from 0 to 1 vary more than those that are all 0 or 1
            value = sheet.keys[name]
            spread = math.sqrt(value * (1 - value) / float(images))
            reach = _NORMAL_REACH * math.hypot(spread, sample.noise_of(mean))
            sheet.intervals[name] = [within_unit(value - reach), within_unit(value + reach)]


def add_images(sheet: ScoreSheet, counts: Floats, classes: Sequence[str]) -> None:
    """Add the scores of images with these `pixel_counts`, and each class's if there are several."""
    weights = sheet.sample.totals
    add_means(sheet, weights @ entries(counts))
    if len(classes) > 2:
        by_class = sheet.keys["by_label"] = {}
        for number, name in enumerate(classes[1:]):
            own, values = ScoreSheet(sheet.sample), entries(counts[:, :, number, None])
            add_means(own, weights @ values)
            by_class[name] = Scores(len(counts), events=int(values[:, 0].sum()), **own.keys)
