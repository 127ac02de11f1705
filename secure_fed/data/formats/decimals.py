"""Parse many numbers such as `-12.5` straight from their bytes."""

import numpy as np
from numpy.typing import NDArray

from secure_fed.data.formats.packed import PackedTexts


def plain_decimals(texts: PackedTexts) -> NDArray[np.float64]:
    """Return each text's number if it is digits, with at most a minus and a mark, or else NaN."""
    codes = texts.codes
    is_comma = codes == ord(",")
    digits, marks, length = (
        own.sum(1, np.uint8)
        for own in (codes - np.uint8(ord("0")) < 10, is_comma | (codes == ord(".")), codes > 0)
    )
    is_plain = (digits > 0) & (marks <= 1) & (digits + marks + (codes[:, 0] == ord("-")) == length)
    pointed = np.where(is_comma, np.uint8(ord(".")), codes).view(texts.array.dtype)[:, 0]
    values = np.full(len(texts), np.nan)
    values[is_plain] = pointed[is_plain].astype(np.float64)
    return values
