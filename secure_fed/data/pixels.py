"""Decode an image's values, and convert them to 8 bits. No image's scale depends on another."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps
from PIL.TiffImagePlugin import TiffImageFile

from secure_fed.data import tiff

MAX_PIXELS = 64_000_000
MAX_SIDE = 2**16
PIXELS_AT_A_TIME = 2**20
BYTE = (0, 255)
GREY_MODES = ("1", "L", "LA", "La", "I", "F", "I;16", "I;16B", "I;16L", "I;16N")

_FAR_FROM_ZERO = 2**12  # widths of a window; beyond it, float32 would merge grey levels


class ImageError(Exception):
    """An image cannot be read. The message completes a sentence that begins with its name."""


@dataclass(frozen=True)
class Pixels:
    """One image, before the study's window is applied.

    Attributes:
        values: An array of shape (1 or 3, height, width).
        scale: The values that are black and white, if the image's type settles them.
        negative: Whether the least value is white. Such an image is inverted after the window.
        padding: True at the pixels that are no part of the image. They become black.
    """

    values: NDArray[Any]
    scale: tuple[int, int] | None
    negative: bool = False
    padding: NDArray[np.bool_] | None = None

    @property
    def is_deep(self) -> bool:
        """Whether a window applies, as it does to all but unsigned images of up to 8 bits."""
        return self.scale is None or self.scale[1] > BYTE[1]

    def unpadded(self) -> NDArray[Any]:
        """Return the values that are not padding, as a flat array."""
        return self.values.reshape(-1) if self.padding is None else self.values[~self.padding]

    def as_bytes(self, window: Sequence[float] | None) -> NDArray[np.uint8]:
        """Return the image as uint8. Raise `ImageError` if it needs a window and has none."""
        ends = window if window and self.is_deep else self.scale
        if ends is None:
            raise ImageError(
                "has signed, rescaled or 32-bit pixels, of no set scale; set data.window to the "
                "values that should be black and white, such as [-160, 240] for soft tissue in CT"
            )
        values = self.values
        if self.padding is not None:
            values = np.where(self.padding, 0, values)  # it may be NaN
        is_bytes = self.scale == BYTE
        shown = values.astype(np.uint8, copy=False) if is_bytes else windowed(values, ends)
        shown = 255 - shown if self.negative else shown
        return shown if self.padding is None else shown * ~self.padding


def windowed(values: NDArray[Any], ends: Sequence[float]) -> NDArray[np.uint8]:
    """Map values linearly from black at the first end to white at the second, and clip the rest."""
    if values.dtype.kind == "f" and np.isnan(values).any():
        raise ImageError("has pixels that are not numbers; fill them in")
    black, white = ends
    is_far = abs(black) > _FAR_FROM_ZERO * (white - black)
    with np.errstate(over="ignore"):
        scaled: NDArray[Any] = values.astype(np.float64 if is_far else np.float32)
        scaled -= black
        scaled *= 255 / (white - black)
    return np.asarray(np.rint(scaled.clip(0, 255, out=scaled), out=scaled), np.uint8)


def check_size(height: int, width: int) -> None:
    """Raise `ImageError` if an image is too large, or so long that resizing it exhausts memory."""
    if height * width > MAX_PIXELS or max(height, width) > MAX_SIDE:
        raise ImageError(f"has over {MAX_PIXELS:,} pixels, or a side over {MAX_SIDE:,}; shrink it")


def mirrored(values: NDArray[Any], bits: int) -> NDArray[Any]:
    """Invert integers of this many bits, so that the least possible becomes the greatest."""
    return np.asarray(~values if values.dtype.kind == "i" else ~values & (2**bits - 1))


def pixels_of(stored: Image.Image) -> Pixels:
    """Read a Pillow image upright, and as a viewer shows it."""
    if not isinstance(stored, TiffImageFile):
        is_16_bit = any(";16B" in str(tile.args) for tile in getattr(stored, "tile", ()))
        values = _upright(stored, is_16_bit=is_16_bit)
        return Pixels(values, _scale_of(values, 8 * values.itemsize))
    if tiff.has_grey_planes(stored):
        raise ImageError("has several planes of grey; save each as its own file, or them as RGB")
    tiff.load(stored)
    bits, is_negative = tiff.bits_of(stored), tiff.is_negative(stored)
    values = tiff.with_own_sign(stored, _upright(stored, is_16_bit=bits == 16))
    if is_negative and values.dtype.kind == "u":
        return Pixels(mirrored(values, bits), _scale_of(values, bits))
    return Pixels(values, _scale_of(values, bits), is_negative)


def _scale_of(values: NDArray[Any], bits: int) -> tuple[int, int] | None:
    if values.dtype == np.uint8:
        return BYTE
    return (0, 2**bits - 1) if (values.dtype.kind, values.itemsize) == ("u", 2) else None


def _upright(stored: Image.Image, *, is_16_bit: bool) -> NDArray[Any]:
    """Return the values as (1 or 3, height, width). Of 16-bit colour, Pillow keeps 8 bits."""
    stored.load()
    is_upright = stored.getexif().get(ExifTags.Base.Orientation, 1) == 1
    image = stored if is_upright else ImageOps.exif_transpose(stored)
    if image.mode[0] in "IF":
        return np.asarray(image)[None]
    width, height = image.size
    rows = max(1, PIXELS_AT_A_TIME // max(1, width))
    boxes = [(0, top, width, min(top + rows, height)) for top in range(0, max(1, height), rows)]
    array = np.concatenate([_shown(image.crop(box)) for box in boxes])
    if is_16_bit and 0 < array.max() < 16:
        raise ImageError("has 12-bit data in 16-bit colour, and would read black; save it as grey")
    return np.atleast_3d(array).transpose(2, 0, 1)


def _shown(image: Image.Image) -> NDArray[np.uint8]:
    """Return a strip of an image as grey or RGB, with white behind any transparency."""
    if image.has_transparency_data:
        straight = image.convert("LA") if image.mode == "La" else image
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, straight.convert("RGBA"))
    return np.asarray(image.convert("L" if image.mode in GREY_MODES else "RGB"))
