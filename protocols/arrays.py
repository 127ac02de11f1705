"""Turn what a user gives for a sum into an array of floats, or say why it is not one."""

import numpy as np
from numpy.typing import ArrayLike

from secure_fed.protocols.fixed_point import Floats


def real_array(values: ArrayLike) -> Floats:
    """An array of floats is returned as it is, without a copy.

    Raises `ValueError`, with a text that follows the array's name and quotes none of its values.
    """
    if _has_masked_values(values):
        raise ValueError("has masked values, which a sum cannot leave out; fill them in first")
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError("is ragged; give rows of equal length") from None
    if array.dtype.kind not in "fiub":
        raise ValueError(f"has dtype {array.dtype}; give real numbers")
    return array if array.dtype.kind == "f" else array.astype(np.float64)


def _has_masked_values(values: object) -> bool:
    """`np.asarray` would bring back the numbers that lie under a mask, also within a list."""
    if isinstance(values, list | tuple):
        return any(_has_masked_values(part) for part in values if not isinstance(part, int | float))
    return isinstance(values, np.ma.MaskedArray) and bool(np.ma.is_masked(values))
