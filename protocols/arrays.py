"""Turn what a user gives for a sum into an array of floats, or say why it is not one."""

import numpy as np
from numpy.typing import ArrayLike

from secure_fed.protocols.fixed_point import Floats


def real_array(values: ArrayLike) -> Floats:
    """Return `values` as an array of floats, without a copy if it is one already.

    The text of its `ValueError` is meant to follow the array's name, and quotes no value.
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
    """Look for masked values, even in a list, since `np.asarray` would expose them."""
    if type(values) is np.ndarray:  # the usual case, which need not import `np.ma`
        return False
    if isinstance(values, list | tuple):
        return any(_has_masked_values(part) for part in values if not isinstance(part, int | float))
    return isinstance(values, np.ma.MaskedArray) and bool(np.ma.is_masked(values))
