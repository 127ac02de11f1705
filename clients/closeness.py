"""Compare what a site has replayed with what the coordinator sent, allowing for rounding.

Two machines can differ in the last digits of a matrix product, or of a logarithm.
"""

import math
import re
from collections.abc import Mapping

import torch
from torch import Tensor

_NUMBER = re.compile(r"([-−]?\d+(?:\.\d+)?(?:e[-+]?\d+)?)")
_NOTHING = 1e-12  # what is left of terms that cancel


def first_difference(
    own: Mapping[str, Tensor], theirs: Mapping[str, Tensor], tolerance: float
) -> str | None:
    """Name a tensor that differs by more than `tolerance` times its largest value, if one does."""
    if own.keys() != theirs.keys():
        return "list of tensors"
    return next((name for name in own if not _is_close(own[name], theirs[name], tolerance)), None)


def _is_close(own: Tensor, theirs: Tensor, tolerance: float) -> bool:
    if (own.shape, own.dtype) != (theirs.shape, theirs.dtype):
        return False
    if not (own.is_floating_point() and own.numel()):
        return own.equal(theirs)
    largest = float(own.nan_to_num(0, 0, 0).abs().max())
    room = max(tolerance, torch.finfo(own.dtype).eps) * largest + _NOTHING
    return torch.allclose(own.double(), theirs.double(), rtol=0, atol=room, equal_nan=True)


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
