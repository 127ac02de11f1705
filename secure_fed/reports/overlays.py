"""Draw a model's masks over a few of a party's own images, for `templates/overlays.html`.

The pictures are made where the images lie, after the run, and are in no message and no metrics.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from numpy.typing import NDArray

from secure_fed.data.read import stream
from secure_fed.data.rows import ArrayRows, is_labelled
from secure_fed.errors import InputError
from secure_fed.learning.loading import open_model
from secure_fed.learning.predictor import Predictor
from secure_fed.plan.plan import Plan
from secure_fed.reports.plots import embed_pixels
from secure_fed.study.keys.data_keys import Data

_IMAGES = 4
_HEIGHT = 256  # pixels
_OPACITY = 0.65
# Cyan and yellow come first, since they stand out on tissue and on grey.
_COLOURS = np.array(
    [(0, 0.9, 1), (1, 0.9, 0), (1, 0.2, 0.8), *colormaps["tab20"](range(20))[:, :3]]
)


@dataclass(frozen=True)
class Overlays:
    """Each image's pictures as data URLs by their captions, and each class's colour."""

    pictures: list[dict[str, str]]
    colours: dict[str, str]


def overlays_of(model: Predictor, rows: ArrayRows) -> Overlays:
    """Draw the first few of these images, with their predicted masks and any true ones."""
    rows = rows.take(np.arange(min(len(rows), _IMAGES)))
    colours = np.resize(_COLOURS, (len(model.classes) - 1, 3))
    pictures = []
    for x, y, has_mask in zip(rows.x, rows.y, is_labelled(rows.y), strict=True):
        masks = {"Image": np.zeros_like(y), "Predicted": model._predict(x[None])[0]}
        masks |= {"True": y} if has_mask else {}
        pictures.append({caption: _drawn(x, mask, colours) for caption, mask in masks.items()})
    return Overlays(pictures, dict(zip(model.classes[1:], map(to_hex, colours), strict=True)))


def overlays_from(model: Predictor, source: Path | str, data: Data) -> Overlays | None:
    """Draw the first few images of a party's own data, unless it can no longer be read."""
    with suppress(InputError):
        return overlays_of(model, next(stream(source, data, "optional", "test")))
    return None


def coordinators_overlays(plan: Plan, folder: Path) -> Overlays | None:
    """Draw the model in a run's folder on the target or, without one, on the evaluation set."""
    source = (plan.target and plan.target.source) or plan.evaluation.source
    if not (plan.task.has_masks and source):
        return None
    return overlays_from(open_model(folder, plugins=plan.plugins.values()), source, plan.data)


def _drawn(x: NDArray[Any], mask: NDArray[Any], colours: NDArray[np.float64]) -> str:
    pixels = np.broadcast_to(x, (3, *mask.shape)).transpose(1, 2, 0).astype(np.float64)
    shown = mask > 0
    pixels[shown] += _OPACITY * (255 * colours[mask[shown] - 1] - pixels[shown])
    return embed_pixels(pixels.round().astype(np.uint8), _HEIGHT)
