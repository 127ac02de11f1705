"""Strong augmentations ("strong views") of a batch, drawn independently for each row."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from secure_fed import plugins
from secure_fed.extras import DeferredModule
from secure_fed.learning.patches import recoloured_view
from secure_fed.learning.signal_views import signal_view
from secure_fed.learning.text_encoder import token_dropout
from secure_fed.plan.terms import Recipe

if TYPE_CHECKING:
    from torchvision.transforms.v2 import functional as vision
else:  # it takes seconds to import, and only images need it
    vision = DeferredModule("torchvision.transforms.v2.functional", "augmenting images")

StrongView = Callable[[Tensor, Generator], Tensor]

_PICKS = 2  # RandAugment's operations for each image
_INVERTED, _GREY = 0.3, 0.25
_FEATURE_NOISE = 0.1
_FEATURES_MASKED = 0.15


def strong_views_for(recipe: Recipe) -> StrongView:
    if recipe.task.has_masks:  # `Patches` moves images with their masks, also by a user's view
        return (lambda x, _: x) if recipe.training.strong_view else recoloured_view
    if name := recipe.training.strong_view:
        return _row_by_row(plugins.find(name, "training.strong_view"))
    if recipe.data.kind == "signals" and recipe.model.freeze != "all":
        return signal_view
    if recipe.model.lora_rank:
        return token_dropout
    if recipe.data.kind != "images" or recipe.model.freeze == "all":
        return noisy_view
    view = photograph_view if recipe.model.statistics == "pretrained" else image_view
    if recipe.training.cutout:
        return lambda x, generator: _cut_out(view(x, generator), generator)
    return view


def noisy_view(x: Tensor, generator: Generator) -> Tensor:
    noise = torch.randn(x.shape, generator=generator).to(x.device)
    kept = torch.rand(x.shape, generator=generator).to(x.device) >= _FEATURES_MASKED
    return (x + _FEATURE_NOISE * noise) * kept  # 0 is also what a missing value reads as


def image_view(x: Tensor, generator: Generator) -> Tensor:
    """Apply RandAugment and a change of colours to images in [-1, 1]."""
    images = _rand_augment((x + 1) / 2, generator) * 2 - 1
    return _recolour(images, generator)


def photograph_view(x: Tensor, generator: Generator) -> Tensor:
    """Augment as `image_view` does, but make no negatives: a pretrained network saw none."""
    images = _rand_augment((x + 1) / 2, generator) * 2 - 1
    grey = torch.rand(len(x), 1, 1, 1, generator=generator) < _GREY
    images = torch.where(grey.to(x.device), images.mean(1, keepdim=True), images)
    gain, shift = _signed(generator, 2, *x.shape[:2], 1, 1).to(x.device)
    return torch.addcmul(0.3 * shift, images, 1 + 0.45 * gain).clamp(-1, 1)


def _row_by_row(change: Callable[[Tensor], Tensor]) -> StrongView:
    """Apply a user's function to one row at a time, since DP forbids mixing rows."""
    return lambda x, generator: torch.stack([change(row) for row in x.clone()])


def _cut_out(x: Tensor, generator: Generator) -> Tensor:
    """Grey out a square, of half the image's side, around a random point."""
    side = x.shape[-1]
    centres = torch.rand(2, len(x), 1, generator=generator) * side
    rows, columns = ((torch.arange(side) - centres).abs() < side / 4).to(x.device)
    return x.masked_fill(rows[:, None, :, None] & columns[:, None, None, :], 0)


def _signed(generator: Generator, *shape: int) -> Tensor:
    return torch.rand(shape, generator=generator) * 2 - 1


def _blend(toward: Callable[[Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda x, m: torch.lerp(toward(x), x, 1 + 0.8 * m).clamp(0, 1)


def _posterize(x: Tensor, m: Tensor) -> Tensor:
    levels = 2 ** (6 - 4 * m.abs()).round()
    return (x * levels).floor() / levels


# Each takes images in [0, 1] and a magnitude in [-1, 1] for each.
_COLOUR_OPERATIONS: tuple[Callable[[Tensor, Tensor], Tensor], ...] = (
    _blend(torch.zeros_like),  # brightness
    _blend(lambda x: x.mean((1, 2, 3), keepdim=True)),  # contrast
    _blend(lambda x: x.mean(1, keepdim=True)),  # saturation
    _blend(lambda x: vision.adjust_sharpness(x, 0.0)),  # sharpness
    lambda x, m: vision.autocontrast(x),
    lambda x, m: torch.where(x > 1 - m.abs() / 2, 1 - x, x),  # solarize
    _posterize,
)


def _rand_augment(images: Tensor, generator: Generator) -> Tensor:
    """Apply random colour operations, and then all the geometric ones in a single warp."""
    count = len(images)
    for _ in range(_PICKS):
        picks = torch.randint(2 * len(_COLOUR_OPERATIONS), (count,), generator=generator)
        magnitudes = _signed(generator, count, 1, 1, 1).to(images.device)
        for number, operation in enumerate(_COLOUR_OPERATIONS):  # other picks are the identity
            chosen = (picks == number).nonzero()[:, 0].to(images.device)
            if len(chosen):
                images[chosen] = operation(images[chosen], magnitudes[chosen])
    turn, zoom, shear, across, down = _signed(generator, 5, count)
    angle, scale = turn * math.radians(15), torch.exp(0.25 * zoom)
    cos, sin = scale * angle.cos(), scale * angle.sin()
    affine = torch.stack([cos, 0.2 * shear - sin, 0.15 * across, sin, cos, 0.15 * down], dim=1)
    grid = F.affine_grid(affine.view(-1, 2, 3).to(images.device), list(images.shape), False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _recolour(x: Tensor, generator: Generator) -> Tensor:
    """Give each channel a random gain and shift, and invert some of the images."""
    count, channels = x.shape[:2]
    gain, shift = _signed(generator, 2, count, channels, 1, 1)
    sign = torch.where(torch.rand(count, 1, 1, 1, generator=generator) < _INVERTED, -1.0, 1.0)
    scale = sign * (0.75 + 0.45 * gain)
    return torch.addcmul((0.3 * shift).to(x.device), x, scale.to(x.device)).clamp(-1, 1)
