"""The convolutions of `unet`, and what a study of masks must satisfy. No torch is needed."""

from collections.abc import Iterator

from secure_fed.study.keys.backbones import UNET
from secure_fed.study.keys.settings import Settings
from secure_fed.tasks import task_of

_WIDTHS = (1, 1.5, 2, 3)  # each level's channels, as a multiple of `model.width`
LEVELS = len(_WIDTHS)
GRAIN = 2 ** (LEVELS - 1)  # the network takes images whose sides are multiples of this
_MOST_FEATURES = 256

# Statistics of one image differ between a crop and the whole image. So only the first layer, in
# which they carry the image's style, is hybrid.
_AFTER_THE_FIRST = {"hbin": "batch", "group-hbin": "layer"}


def convolutions(
    channels: int, width: int, norm: str
) -> Iterator[tuple[str, tuple[int, ...], str | None]]:
    """Yield each convolution's name, the shape of its weight, and the norm that follows it."""
    widths, later = [int(width * each) for each in _WIDTHS], _AFTER_THE_FIRST.get(norm, norm)
    yield "down0", (width, 2 * channels, 3, 3), norm
    for level in range(1, LEVELS):
        yield f"down{level}", (widths[level], widths[level - 1], 3, 3), later
        yield f"across{level}", (widths[level], widths[level], 3, 3), later
    for level in reversed(range(LEVELS - 1)):
        yield f"narrow{level}", (widths[level], widths[level + 1], 1, 1), None
        yield f"up{level}", (widths[level], widths[level], 3, 3), later


def mask_conflicts(settings: Settings) -> Iterator[str]:
    """Yield each key that does not suit a task of masks, or that only such a task takes."""
    data, model, training = settings.data, settings.model, settings.training
    if not task_of(data).has_masks:
        if model.name == UNET:
            yield f"model.name {UNET} predicts masks, and data.task is {data.task}; remove it"
        if training.crop:
            yield f"training.crop is for masks, and data.task is {data.task}; remove it"
        return
    if model.name not in (UNET, "custom"):
        yield f"model.name {model.name} gives no features for each pixel; use {UNET}"
    elif model.freeze == "all":
        yield f"model.freeze is all, but {data.task} trains its network; remove it"
    if model.name == UNET:
        for key, side in (("data.image_size", data.image_size), ("training.crop", training.crop)):
            if side and side % GRAIN:
                yield f"{key} is {side}; give {UNET} a multiple of {GRAIN}"
        if (model.width or 0) > _MOST_FEATURES:
            yield f"model.width is {model.width}; give {UNET} at most {_MOST_FEATURES}"
    if training.cutout:
        yield "training.cutout would hide what a mask shows; remove it"
    if settings.target and settings.target.share:
        yield f"target.share is not for {data.task}, which would sum every pixel; set it to false"
