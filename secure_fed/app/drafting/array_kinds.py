"""Tell whether an `.npz` file holds images, windows of signals or embeddings, or else ask.

The shape and the type of the array settle most files. For the rest, neighbouring values are
compared: they are related along both axes of an image, along the steps of a signal, and along no
axis of an embedding.
"""

import math
from pathlib import Path

import numpy as np

from secure_fed.data.array_file import ArrayArchive
from secure_fed.data.signals import Floats
from secure_fed.errors import InputError

_KINDS = {"images": "images", "signals": "signals", "embeddings": "tensors"}  # --kind: data.kind

_SAMPLED_VALUES, _SAMPLED_ROWS = 2**20, 200
_LEAST_SIDE = 8  # pixels
_OBLONG, _LONG = 2, 4  # the longer axis over the shorter
_FEWEST_STEPS = 32  # fewer values in a row are taken for features
_LAGS = 8
_UNRELATED, _RELATED = 2.0, 4.0  # as `_relatedness` measures it
_ALIKE = 30  # the steps of a signal differ less than this in their spread


def kind_of_arrays(path: Path, given: str | None) -> str:
    """Return the `data.kind` of a site's data. `given` is the user's `--kind`, if any.

    Raises:
        InputError: If the data does not settle it.
    """
    if given in _KINDS:
        return _KINDS[given]
    if given:
        raise InputError(f"--kind is {given!r:.60}; give images, signals or embeddings")
    if path.suffix.lower() != ".npz" or path.is_dir():
        return "images"
    archive = ArrayArchive(path, "train")
    axes = [size for size in archive.shape[1:] if size > 1]
    if len(axes) > 2 or archive.is_named_images:
        return "images"
    x = archive.sample(min(_SAMPLED_ROWS, max(4, _SAMPLED_VALUES // math.prod(axes))))
    x = x.reshape(len(x), *(axes or [1]))
    x[abs(x) > 1e100] = np.nan
    is_pixels = archive.dtype.kind == "b" or archive.dtype == np.uint8
    is_pixels = is_pixels or not ((x < 0).any() or (x > 1).any())
    is_flat = len(archive.shape) == 2
    found = _of_planes(x, is_pixels) if len(axes) == 2 else _of_lines(x, is_pixels, is_flat)
    if found is None:
        images = (
            "--kind images"
            if len(axes) == 2
            else "reshape flattened images to (images, height, width)"
        )
        raise InputError(
            f"{archive.where} has shape {archive.shape}, and it is not plain what it holds; give "
            f"--kind signals, or {'--kind embeddings, or ' * (len(axes) < 2)}{images}"
        )
    return found


def _of_planes(x: Floats, is_pixels: bool) -> str | None:
    x = x if x.shape[1] <= x.shape[2] else x.transpose(0, 2, 1)
    _, short, long = x.shape
    if long >= _LONG * short:
        return None if is_pixels and short >= _LEAST_SIDE else "signals"
    if is_pixels:
        return "images"
    if long >= _OBLONG * short:
        return "signals" if short < _LEAST_SIDE and long >= _FEWEST_STEPS / 2 else None
    across, along = sorted([_relatedness(x, 1), _relatedness(x.transpose(0, 2, 1), 1)])
    return None if across < _UNRELATED and along > 2 * _RELATED else "images"


def _of_lines(x: Floats, is_pixels: bool, is_flat: bool) -> str | None:
    steps = x.shape[1]
    if steps < _FEWEST_STEPS:
        return "tensors" if is_flat else None
    if is_pixels and any(math.isqrt(steps // n) ** 2 * n == steps for n in (1, 3)):
        return None
    centred = np.ma.masked_invalid(x)
    centred, spreads = centred - centred.mean(0), centred.std(0).filled(0)
    related = _relatedness((centred / np.where(spreads, spreads, 1)).filled(0)[:, None], _LAGS)
    if related < _UNRELATED:
        return "tensors" if is_flat else None
    low, high = np.quantile(spreads, [0.25, 0.75])
    return "signals" if related > _RELATED and high < _ALIKE * low else None


def _relatedness(x: Floats, lags: int) -> float:
    """Measure the autocorrelation along the last axis, such that independent values give 1."""
    masked = np.ma.masked_invalid(x)
    lines = (masked - masked.mean(2, keepdims=True)).filled(0).reshape(-1, x.shape[2])
    power = np.square(lines).sum(1)
    if not power.any():
        return 0.0
    lines, power = lines[power > 0], power[power > 0]
    found = [(lines[:, lag:] * lines[:, :-lag]).sum(1) / power for lag in range(1, lags + 1)]
    return float(np.square(found).mean() * x.shape[2])
