"""Compare what a site has replayed with what the coordinator sent, allowing for rounding.

Two machines can differ in the last digits of a matrix product, or of a logarithm.
"""

import math
import re
from collections.abc import Mapping

import numpy as np

from secure_fed.arrays import Array, as_array, library_of, type_of

_NUMBER = re.compile(r"([-−]?\d+(?:\.\d+)?(?:e[-+]?\d+)?)")
_NOTHING = 1e-12  # what is left of terms that cancel


def first_difference(
    own: Mapping[str, Array], theirs: Mapping[str, Array], tolerance: float
) -> str | None:
    """Name a tensor that differs by more than `tolerance` times its largest value, if one does."""
    if own.keys() != theirs.keys():
        return "list of tensors"
    return next((name for name in own if not _is_close(own[name], theirs[name], tolerance)), None)


def _is_close(own: Array, theirs: Array, tolerance: float) -> bool:
    if (tuple(own.shape), type_of(own)) != (tuple(theirs.shape), type_of(theirs)):
        return False
    ours, others = as_array(own), as_array(theirs)
    if ours.dtype.kind != "f":
        return np.array_equal(ours, others)
    largest = float(abs(ours).max(initial=0, where=np.isfinite(ours)))
    room = max(tolerance, float(library_of(own).finfo(own.dtype).eps)) * largest + _NOTHING
    with np.errstate(all="ignore"):
        gaps = abs(np.subtract(ours, others, dtype=np.float64))
    return bool(((gaps <= room) | (ours == others) | (np.isnan(ours) & np.isnan(others))).all())


def are_alike(own: object, theirs: object, tolerance: float) -> bool:
    """Whether two JSON documents are equal but for the rounding of numbers, in texts too."""
    if isinstance(own, dict) and isinstance(theirs, dict) and own.keys() == theirs.keys():
        return all(are_alike(own[key], theirs[key], tolerance) for key in own)
    if isinstance(own, list) and isinstance(theirs, list) and len(own) == len(theirs):
        return all(are_alike(*pair, tolerance) for pair in zip(own, theirs, strict=True))
    if isinstance(own, float) and isinstance(theirs, float):
        is_close = math.isclose(own, theirs, rel_tol=tolerance, abs_tol=_NOTHING)
        return is_close or (math.isnan(own) and math.isnan(theirs))
    if isinstance(own, str) and isinstance(theirs, str) and own != theirs:
        return _are_alike_texts(_NUMBER.split(own), _NUMBER.split(theirs), tolerance)
    return type(own) is type(theirs) and own == theirs


def _are_alike_texts(own: list[str], theirs: list[str], tolerance: float) -> bool:
    ours, others = ([float(n.replace("−", "-")) for n in text[1::2]] for text in (own, theirs))
    return own[::2] == theirs[::2] and are_alike(ours, others, tolerance)
