"""Decode a mask, whether it holds grey values, a palette or colours, and number its classes."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from secure_fed.data.image_files import open_image
from secure_fed.data.npz_file import ImageArchive
from secure_fed.data.pixels import GREY_MODES, ImageError
from secure_fed.errors import InputError
from secure_fed.study.keys.data_keys import Data
from secure_fed.tasks.base import UNLABELLED

MaskValue = int | str  # a grey level, or a colour such as "#ff0000"

MASK_SUFFIXES = (".png", ".tif", ".tiff", ".bmp", ".gif", ".webp", ".jpg", ".jpeg")
WHITE = 255

_FORMATS = ("PNG", "TIFF", "BMP", "GIF", "WEBP", "JPEG")
_MOST_VALUES = 256
_FEW_GREYS = 8  # a mask of two classes has more only if its edges were smoothed
_NEAR = 32  # grey levels, from black or from white
_WIDEST_EDGE = 5  # pixels
_NOT_A_MASK = "save it as a PNG with one value or colour for each class"


@dataclass(frozen=True)
class StoredMask:
    """A mask as it was saved.

    Attributes:
        codes: A whole number for each pixel, as (height, width).
        shown: The value that a viewer shows for each code in the mask, in the codes' order.
        is_palette: Whether the codes are a palette's indices, and so may be the classes too.
    """

    codes: NDArray[Any]
    shown: Mapping[int, MaskValue]
    is_palette: bool = False

    @classmethod
    def open(cls, path: Path) -> "StoredMask":
        """Read a mask's file. Raise `ImageError` if it is not a mask."""
        with open_image(path, _FORMATS) as image:
            return cls.of(image)

    @classmethod
    def of(cls, given: Any) -> "StoredMask":
        """Take a Pillow image, or an array with at most a further axis for colour."""
        if not isinstance(given, Image.Image):
            return _of_array(np.squeeze(np.asarray(given)))
        is_lossy, image = given.format in ("JPEG", "MPO"), ImageOps.exif_transpose(given)
        if image.mode == "P":
            mask = _of_palette(image)
            if len(mask.shown) <= _FEW_GREYS or any(
                isinstance(v, str) for v in mask.shown.values()
            ):
                return mask
        if image.mode in GREY_MODES and image.mode not in ("LA", "La"):
            return _of_array(np.asarray(image), is_lossy=is_lossy)
        return _of_array(np.asarray(image.convert("RGBA")), is_lossy=is_lossy)

    def classes(self, data: Data) -> NDArray[np.int8]:
        """Return each pixel's class as int8. Raise `ImageError` for a value that is not listed."""
        meanings = _meanings(data, set(self.shown.values()))
        values = list(self.shown.values())
        is_shown = all(meanings.get(value, UNLABELLED) != UNLABELLED for value in values)
        lists_colours = any(isinstance(value, str) for value in meanings)
        if self.is_palette and not (is_shown or lists_colours):
            values, meanings = list(self.shown), _meanings(data, set(self.shown))
        for value in (value for value in values if value not in meanings):
            listed = ", ".join(str(each) for each in meanings if each != UNLABELLED)
            raise ImageError(
                f"has the value {value}, and the study's masks have {listed:.200}; correct it, or "
                "list it in data.mask_values or data.mask_ignored"
            )
        numbers = np.array([meanings[value] for value in values], np.int8)
        return numbers[np.searchsorted(list(self.shown), self.codes)]


def values_by_class(data: Data) -> list[list[MaskValue]]:
    """Return the values that mark each class. By default that is the class's own number."""
    return data.mask_values or [[number] for number in range(len(data.classes))]


def _meanings(data: Data, found: set[MaskValue]) -> dict[MaskValue, int]:
    """Return the class of each known value, for a mask that has the values `found`."""
    meanings = {value: n for n, own in enumerate(values_by_class(data)) for value in own}
    marks = found - {0}
    is_plain = len(data.classes) == 2 and 1 in (meanings.get(1), meanings.get(WHITE))
    if is_plain and marks in ({1}, {WHITE}):  # 0/1 and 0/255 mean the same
        meanings = dict.fromkeys(marks, 1) | meanings
    return meanings | dict.fromkeys([UNLABELLED, *(data.mask_ignored or ())], UNLABELLED)


def _value_of(code: int) -> MaskValue:
    """Return the value of a colour that is packed in 24 bits. A grey is its level."""
    return code & 0xFF if code == (code & 0xFF) * 0x010101 else f"#{code:06x}"


def _of_palette(image: Image.Image) -> StoredMask:
    indices, palette = np.asarray(image), bytes(image.getpalette() or ()).ljust(768, b"\0")
    shown = {
        index: _value_of(int.from_bytes(palette[3 * index : 3 * index + 3]))
        for index in np.flatnonzero(np.bincount(indices.ravel())).tolist()
    }
    if len(set(shown.values())) < len(shown):  # the palette does not tell the indices apart
        return StoredMask(indices, {index: index for index in shown})
    return StoredMask(indices, shown, is_palette=True)


def _of_array(values: NDArray[Any], *, is_lossy: bool = False) -> StoredMask:
    is_colour = values.ndim == 3 and values.shape[2] in (3, 4) and values.dtype == np.uint8
    if values.dtype.kind not in "buif" or not (is_colour or values.ndim == 2):
        raise ImageError("is not a mask; give one whole number for each pixel, as (height, width)")
    if is_colour:
        colours = _flattened(values)
        if np.ptp(colours, axis=2).max() > (_NEAR if is_lossy else 0):
            codes = colours.astype(np.int32) @ np.array([2**16, 2**8, 1], np.int32)
            return StoredMask(codes, {code: _value_of(code) for code in _distinct(codes, is_lossy)})
        values = colours[:, :, 1]
    if values.dtype.kind in "bf":
        if not (values == values.astype(float).clip(-1, 2**24).round()).all():
            raise ImageError("has values that are not whole numbers; give each pixel one class")
        values = (values != 0 if values.dtype.kind == "b" else values).astype(np.int32)
    if _is_smoothed(values, is_lossy=is_lossy):
        values = np.where(values > WHITE // 2, WHITE, 0).astype(np.uint8)
        is_lossy = False
    return StoredMask(values, {code: code for code in _distinct(values, is_lossy)})


def _flattened(colours: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return RGB in which transparency is background, and a shape in black on it is white."""
    rgb, is_clear = colours[:, :, :3], (colours[:, :, 3:] <= WHITE // 2).any(2, keepdims=True)
    if is_clear.any() and not (rgb * ~is_clear).any():
        rgb = np.full_like(rgb, WHITE)
    return np.where(is_clear, np.uint8(0), rgb)


def _distinct(codes: NDArray[Any], is_lossy: bool) -> list[int]:
    found: list[int] = np.unique(codes).tolist()
    if is_lossy and len(found) > 2:
        raise ImageError(f"is a JPEG, which blurs the classes into each other; {_NOT_A_MASK}")
    if len(found) > _MOST_VALUES:
        raise ImageError(f"has {len(found):,} different values; {_NOT_A_MASK}")
    return found


def _is_smoothed(values: NDArray[Any], *, is_lossy: bool = False) -> bool:
    """Return whether this is white on black, with greys only where JPEG or resizing leaves them."""
    if values.dtype != np.uint8 or values.max() <= WHITE // 2:
        return False
    if not is_lossy and np.count_nonzero(np.bincount(values.ravel())) <= _FEW_GREYS:
        return False
    is_between = (values >= _NEAR) & (values <= WHITE - _NEAR)
    from scipy.ndimage import minimum_filter  # it is slow to import, and `init` imports this

    return not minimum_filter(is_between, _WIDEST_EDGE, mode="constant").any()


def check_mask_size(mask: StoredMask, size: tuple[int, ...]) -> None:
    """Raise `ImageError` unless the mask has its image's height and width."""
    if mask.codes.shape != tuple(size):
        (height, width), (own_height, own_width) = size, mask.codes.shape
        raise ImageError(
            f"is {own_width} × {own_height} pixels, and its image is {width} × {height}; save "
            "both at one size"
        )


def masks_in(archive: ImageArchive) -> NDArray[Any]:
    """Return an `.npz` file's masks as they are stored, one for each image."""
    masks = archive.label_array()
    if masks.ndim < 3 or len(masks) != archive.shape[0]:
        raise InputError(
            f"{archive.path}: {archive.label_name} has shape {masks.shape}; give a mask for each "
            f"of the {archive.shape[0]} images, as (images, height, width)"
        )
    return masks
