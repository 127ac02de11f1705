"""What a network for masks trains on: crops of images, and their strong views.

A strong view has two parts. `Patches` moves a crop together with its mask, and `recoloured_view`
then changes only its colours. So all views of one patch share one mask, pixel for pixel. Each
image has draws of its own, and no image affects another, as DP requires.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from secure_fed import plugins
from secure_fed.errors import InputError
from secure_fed.plan.terms import Recipe

_ON_A_STRUCTURE = 1 / 3  # the share of crops that are centred on a pixel of the foreground
_MOVED = 0.8  # the share of patches; the others keep their pixels sharp
_TILT = math.radians(20)
_ZOOM = 0.3  # the most, as a logarithm


def crop_side(recipe: Recipe) -> int:
    """Return the side of a patch, which is the whole image's without `training.crop`."""
    return min(recipe.training.crop or recipe.data.image_size, recipe.data.image_size)


class Patches:
    """Cuts a random patch from each image of a batch, and the same patch from its mask."""

    def __init__(self, recipe: Recipe) -> None:
        self._side, self._size = crop_side(recipe), recipe.data.image_size
        self._is_wanted, self._moves = recipe.task.has_masks, recipe.training.augment
        self._users_view: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
        if self._is_wanted and self._moves and (name := recipe.training.strong_view):
            self._users_view, self._moves = plugins.find(name, "training.strong_view"), False

    def __call__(self, x: Tensor, y: Tensor, generator: Generator) -> tuple[Tensor, Tensor]:
        """Return the patches. The batches of other tasks, and features, come back as they are.

        Images that have no masks may come with one label each, which is not read.
        """
        if not self._is_wanted or x.ndim != 4:
            return x, y
        if y.ndim == 1:
            y = torch.full_like(x[:, 0], -1, dtype=torch.int8)
        if self._moves or self._side < self._size:
            x, y = self._cut(x, y, torch.rand(8, len(x), generator=generator))
        if self._users_view:
            pairs = map(self._users_view, x.clone(), y.clone())
            x, y = (torch.stack(each) for each in zip(*pairs, strict=True))
        return x, y

    def _cut(self, x: Tensor, y: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        side, size = self._side, self._size
        corners = (draws[:2].T * (size - side + 1)).floor()
        for row in (draws[2] < _ON_A_STRUCTURE).nonzero()[:, 0].tolist() if side < size else ():
            if len(places := (y[row] > 0).nonzero()):
                centre = places[int(float(draws[3, row]) * len(places))].flip(0).cpu()
                corners[row] = (centre - side // 2).clamp(0, size - side)
        centres = (2 * corners + side) / size - 1
        affine = torch.cat([side / size * self._motions(draws[4:]), centres[:, :, None]], 2)
        grid = F.affine_grid(affine.to(x.device), [len(x), 1, side, side], align_corners=False)
        images = F.grid_sample(x, grid, "bilinear", "border", align_corners=False)
        # What comes into view from beyond the edge has no label.
        masks = F.grid_sample(y[:, None] + 1.0, grid, "nearest", "zeros", align_corners=False)
        return images, masks[:, 0].to(y.dtype) - 1

    def _motions(self, draws: Tensor) -> Tensor:
        """Return a 2×2 matrix for each patch, which turns, zooms and perhaps mirrors it.

        A whole image is only tilted, since a class may depend on a side, as a left lung does.
        """
        is_moved = (draws[0] < _MOVED) & self._moves
        turn, zoom, mirror = is_moved * (2 * draws[1:] - 1)
        is_crop = self._side < self._size
        angle, scale = turn * (math.pi if is_crop else _TILT), (_ZOOM * zoom).exp()
        sign = torch.where((mirror < 0) & is_crop, -1.0, 1.0)
        cos, sin = scale * angle.cos(), scale * angle.sin()
        return torch.stack([sign * cos, -sin, sign * sin, cos], 1).view(-1, 2, 2)


def check_users_view(recipe: Recipe) -> None:
    """Raise `InputError` unless `training.strong_view` takes and gives an image with its mask."""
    side, name = crop_side(recipe), str(recipe.training.strong_view)
    given = torch.zeros(recipe.data.channels, side, side), torch.zeros(side, side, dtype=torch.int8)
    try:
        found = plugins.find(name, "training.strong_view")(*given)
        if [(v.shape, v.dtype) for v in found] != [(v.shape, v.dtype) for v in given]:
            raise ValueError("it gives other shapes or types")
    except Exception as error:
        raise InputError(
            f"training.strong_view {name} fails ({error}); make it take a float32 image of shape "
            f"{tuple(given[0].shape)} and its int8 mask, and return both, moved alike"
        ) from error


def recoloured_view(x: Tensor, generator: Generator) -> Tensor:
    """Change the gamma, saturation, contrast, tint and noise of images in [-1, 1]."""

    def within(reach: float, channels: int = 1) -> Tensor:
        drawn = torch.rand(len(x), channels, 1, 1, generator=generator).to(x.device)
        return reach * (2 * drawn - 1)

    channels = x.shape[1]
    x = ((x + 1) / 2).clamp(1e-3, 1) ** (within(0.4) + within(0.2, channels)).exp()
    x = torch.lerp(x, x.mean(1, keepdim=True), within(1).abs())
    mean, gain = x.mean((2, 3), keepdim=True), (within(0.5) + within(0.3, channels)).exp()
    x = mean + gain * (x - mean) + within(0.12, channels)
    x = x + within(0.02) * torch.randn(x.shape, generator=generator).to(x.device)
    return 2 * x.clamp(0, 1) - 1
