"""Bring a party's images to 8 bits on the study's scale, and refuse them if they are on another.

Nothing here is fitted to the pixels. Black and white are the ends of `data.window` or, without
one, follow from an image's type. So every site reads the same value as the same grey.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secure_fed.data.pixels import BYTE, ImageError, Pixels, windowed
from secure_fed.errors import InputError
from secure_fed.study.keys.data_keys import Data
from secure_fed.study.keys.pixel_rules import PixelRules

LEAST_CONTRAST = 32  # grey levels; 12 bits that are read as 16 have at most half as many
UNIT, SIGNED_UNIT, WORD = (0, 1), (-1, 1), (0, 65_535)

_WIDE = 100  # a window of this width is not meant for values from -1 to 1
_MARGIN, _STRAYS = 0.25, 0.1  # interpolation overshoots, but not so far in so many pixels
_SET_WINDOW = (
    "set data.window to the values that should be black and white (`secure-fed init` drafts it)"
)


def scale_of_type(dtype: np.dtype[Any]) -> tuple[int, int]:
    """Return the values of black and white for an array of this type, if there is no window."""
    if dtype.kind in "bf":
        return UNIT
    return WORD if (dtype.kind, dtype.itemsize) == ("u", 2) else BYTE


def is_deep(dtype: np.dtype[Any]) -> bool:
    """Return whether a window applies to an array of this type."""
    return dtype not in (np.uint8, np.bool_)


class Shading:
    """Converts the images of one file, folder or Dataset. Call `finish` after the last."""

    def __init__(self, data: Data, where: object) -> None:
        self.rules = data.pixel_rules or PixelRules()
        self._window, self._where = data.window, where
        self._images = self._flat = self._flat_integers = 0
        self._low, self._high = math.inf, -math.inf
        self._judged = self._outside = 0  # pixels

    def picture(self, pixels: Pixels) -> NDArray[np.uint8]:
        """Return one decoded image as uint8 of shape (1, channels, height, width)."""
        x = pixels.as_bytes(self._window)[None]
        self._images += 1
        if pixels.is_deep and (values := pixels.unpadded()).size:
            inside = x if pixels.padding is None else x[:, ~pixels.padding]
            self._note(values, inside)
        return x

    def arrays(self, values: NDArray[Any]) -> NDArray[np.uint8]:
        """Return images of shape (N, channels, height, width) as uint8.

        Raises:
            ImageError: The study has no window, and a value is outside the scale of its type.
        """
        deep, (black, white) = is_deep(values.dtype), scale_of_type(values.dtype)
        if deep and not self._window and (values.min() < black or values.max() > white):
            raise ImageError(
                f"has {values.dtype.name} pixels that are not all from {black} to {white}; "
                f"{_SET_WINDOW}, or save the pixels as uint8"
            )
        ends = self._window if deep and self._window else (black, white)
        shown = values if values.dtype == np.uint8 else windowed(values, ends)
        x = np.array(shown, order="C")
        self._images += len(x)
        if deep:
            self._note(values, x)
        return x

    def take_flat(self) -> int:
        """Return how many images of over 8 bits lost their contrast since the last call."""
        flat, self._flat = self._flat, 0
        return flat

    def finish(self) -> None:
        """Raise `InputError` if the images as a whole are clearly on another scale."""
        if not self.rules.refuses_other_scales:
            return
        if not self._window and self._flat_integers > self._images / 2:
            raise InputError(
                f"{self._where}: most of the images fill only a sliver of their type's range, as "
                f"12 bits do in 16, and would lose their contrast; {_SET_WINDOW}, or save the "
                "pixels as uint8"
            )
        if self._window and (found := self._other_scale(*self._window)):
            raise InputError(
                f"{self._where}: {found}, but data.window is [{self._window[0]:g}, "
                f"{self._window[1]:g}]; save the pixels in the window's units, or as uint8"
            )

    def _other_scale(self, black: float, white: float) -> str | None:
        """Return the evidence that the pixels are not in the window's units, if there is any."""
        if -1 <= self._low < self._high <= 1 and white - black > _WIDE:
            return "all the pixels lie from -1 to 1"
        if self._low == 0 < self._high <= 1 and (black, white) == SIGNED_UNIT:
            return "the pixels run from 0 to 1"
        if self._outside > self._judged * (0.5 if (black, white) == BYTE else _STRAYS):
            return "many of the pixels lie far outside the window"
        return None

    def _note(self, values: NDArray[Any], shown: NDArray[np.uint8]) -> None:
        levels = shown.reshape(len(shown), -1)
        flat = int((np.ptp(levels, 1) < LEAST_CONTRAST).sum())
        self._flat += flat
        self._flat_integers += flat if values.dtype.kind != "f" else 0
        self._low = min(self._low, float(values.min()))
        self._high = max(self._high, float(values.max()))
        # A clinical window clips on purpose. These three name a whole scale, and should not.
        window = tuple(self._window or ())
        if window in (UNIT, SIGNED_UNIT):
            far = (values < window[0] - _MARGIN) | (values > window[1] + _MARGIN)
            self._judged, self._outside = self._judged + far.size, self._outside + int(far.sum())
        elif window == BYTE:
            self._judged += int((values > 0).sum())
            self._outside += int((values > 2 * BYTE[1]).sum())
