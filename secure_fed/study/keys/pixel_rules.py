"""The rules for reading pixels that `data.window` leaves open."""

from typing import Annotated

from pydantic import Field

from secure_fed.study.keys.section import KeySection

Window = Annotated[
    list[Annotated[float, Field(ge=-1e30, le=1e30)]], Field(min_length=2, max_length=2)
]


class PixelRules(KeySection):
    """The rules for scaling pixels. A study uses the defaults; a stored model may differ.

    Attributes:
        array_windows: Where there is no `data.window`, an `.npz` array takes the first of these
            that holds all of its pixels.
        refuses_other_scales: Whether images that are plainly on another scale are refused.
        rescale_is_unit: Whether every DICOM rescale counts as giving a physical unit, so that a
            rescaled negative is windowed in its own values.
    """

    array_windows: Annotated[list[Window], Field(max_length=8)] = []
    refuses_other_scales: bool = True
    rescale_is_unit: bool = False
