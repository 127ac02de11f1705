"""An image's stored values, and how they become 8 bits. No image's scale depends on another."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, SAMPLEFORMAT
from torch import Tensor

MAX_PIXELS = 64_000_000
MAX_SIDE = 2**16
PIXELS_AT_A_TIME = 2**20
BYTE = (0, 255)
GREY_MODES = ("1", "L", "LA", "I", "F", "I;16", "I;16B", "I;16L", "I;16N")

_LEAST_CONTRAST = 32  # grey levels; 12 bits that are read as 16 have at most half as many
_WHITE_IS_ZERO, _SIGNED = 0, (2,)  # in a TIFF's tags


class ImageError(Exception):
    """Completes a sentence that begins with the image's name."""


@dataclass(frozen=True)
class Pixels:
    """`values` is (1 or 3, H, W). `scale` is black and white, if the image's type settles them.

    Where white is zero, values with no unit are mirrored, so that one window serves both
    polarities. Values with a unit, such as Hounsfield's, are kept, and are shown `negative`.
    """

    values: NDArray[Any]
    scale: tuple[int, int] | None
    negative: bool = False

    def as_bytes(self, window: Sequence[float] | None) -> Tensor:
        """8-bit images are taken as they are, whatever the window."""
        if self.scale == BYTE:
            return torch.from_numpy(self.values.astype(np.uint8, copy=False))
        if (ends := window or self.scale) is None:
            raise ImageError(
                "has signed, rescaled or 32-bit pixels, of no set scale; set data.window to the "
                "values that should be black and white, such as [-160, 240] for soft tissue in CT"
            )
        if self.values.dtype.kind == "f" and np.isnan(self.values).any():
            raise ImageError("has pixels that are not numbers; fill them in")
        shown = windowed(self.values, ends)
        return torch.from_numpy(255 - shown if self.negative else shown)


def windowed(values: NDArray[Any], ends: Sequence[float]) -> NDArray[np.uint8]:
    """Linear from black at the first end to white at the second, and held between them."""
    black, white = ends
    with np.errstate(over="ignore"):
        scaled = values.astype(np.float32)
        scaled -= black
        scaled *= 255 / (white - black)
    return np.asarray(np.rint(scaled.clip(0, 255, out=scaled), out=scaled), np.uint8)


def count_flat(images: Tensor) -> int:
    """How many of these uint8 images have almost no contrast."""
    flat = images.flatten(1)
    return int((flat.amax(1) - flat.amin(1) < _LEAST_CONTRAST).sum())


def check_size(height: int, width: int) -> None:
    """Resizing a very thin image takes memory out of all proportion to its pixels."""
    if height * width > MAX_PIXELS or max(height, width) > MAX_SIDE:
        raise ImageError(f"has over {MAX_PIXELS:,} pixels, or a side over {MAX_SIDE:,}; shrink it")


def mirrored(values: NDArray[Any], bits: int) -> NDArray[Any]:
    """Whole numbers of so many bits, with the least and the greatest changing places."""
    return np.asarray(~values if values.dtype.kind == "i" else ~values & (2**bits - 1))


def pixels_of(stored: Image.Image) -> Pixels:
    """Upright, and as a viewer shows it."""
    tags = getattr(stored, "tag_v2", {})
    has_lost_bits = any(";16" in str(tile.args) for tile in getattr(stored, "tile", ()))
    stored.load()
    is_upright = stored.getexif().get(ExifTags.Base.Orientation, 1) == 1
    image = stored if is_upright else ImageOps.exif_transpose(stored)
    if image.mode[0] in "IF":
        return _deep(np.asarray(image)[None], tags)
    width, height = image.size
    rows = max(1, PIXELS_AT_A_TIME // max(1, width))
    boxes = [(0, top, width, min(top + rows, height)) for top in range(0, max(1, height), rows)]
    array = np.concatenate([_shown(image.crop(box)) for box in boxes])
    if has_lost_bits and 0 < array.max() < 16:  # Pillow keeps the upper half of 16-bit colour
        raise ImageError("has 12-bit data in 16-bit colour, and would read black; save it as grey")
    if tags.get(SAMPLEFORMAT) == _SIGNED:
        return Pixels(array.view(np.int8)[None], None)
    return Pixels(np.atleast_3d(array).transpose(2, 0, 1), BYTE)


def _shown(image: Image.Image) -> NDArray[np.uint8]:
    """Each conversion is a copy, so a large image comes here in strips."""
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return np.asarray(image.convert("L" if image.mode in GREY_MODES else "RGB"))


def _deep(values: NDArray[Any], tags: Any) -> Pixels:
    """Pillow neither scales these nor, as it does for 8 bits, minds that white is zero."""
    is_negative = tags.get(PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO
    if values.dtype.kind != "u":
        return Pixels(values, None, is_negative)
    bits = tags.get(BITSPERSAMPLE, (16,))[0]
    return Pixels(mirrored(values, bits) if is_negative else values, (0, 2**bits - 1))
