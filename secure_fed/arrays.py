"""Cross between NumPy and PyTorch, without importing PyTorch unless a tensor is asked for.

Data is read, summed, checked and scored in NumPy. Only a network, and a user's own method, compute
with tensors. The layers between them carry either kind of array, and read both through `as_array`.
"""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import numpy as np
from numpy.typing import NDArray
from typing_extensions import TypeIs, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

Array: TypeAlias = Union[NDArray[Any], "Tensor"]
Kind = TypeVar("Kind", NDArray[Any], "Tensor", default="Tensor")  # one of the two, throughout

# A method's state or summands, by name. They are tensors if its plan `uses_torch`.
Named = dict[str, Any]


def is_tensor(value: object) -> TypeIs["Tensor"]:
    """Return whether this is a tensor. If it is, PyTorch has been imported already."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def library_of(value: Array) -> Any:
    """Return the module `torch` or `numpy`, for arithmetic that is written once for both."""
    return sys.modules["torch"] if is_tensor(value) else np


def type_of(value: Array) -> str:
    """Return the name of an array's type, such as `float32`, which both libraries spell alike."""
    return str(value.dtype).removeprefix("torch.")


def as_array(value: Array) -> NDArray[Any]:
    """Return the values in NumPy. A tensor on the CPU is not copied, unless it is bfloat16."""
    if not is_tensor(value):
        return np.asarray(value)
    return (value.float() if type_of(value) == "bfloat16" else value).numpy(force=True)


def as_tensor(value: Array) -> "Tensor":
    """Return the values as a tensor, which shares an array's memory wherever PyTorch allows it."""
    import torch

    if is_tensor(value):
        return value
    array = np.asarray(value)
    can_share = array.flags.writeable and min(array.strides, default=0) >= 0
    return torch.from_numpy(array if can_share else array.copy())


def of_kind(value: Array, *, tensor: bool) -> Any:
    """Return the values as a tensor, or else in NumPy."""
    return as_tensor(value) if tensor else as_array(value)


def all_of_kind(values: Mapping[str, Any], *, tensors: bool) -> Named:
    """Return `of_kind` for each of the values."""
    return {name: of_kind(value, tensor=tensors) for name, value in values.items()}


def like(model: Kind, value: Array) -> Kind:
    """Return the values as the same kind of array as `model`."""
    found: Kind = of_kind(value, tensor=is_tensor(model))
    return found


def copy_of(value: Array) -> Any:
    """Return a copy of the same kind. That of a tensor is on the CPU, and has no gradient."""
    return value.detach().to("cpu", copy=True) if is_tensor(value) else np.array(value)


def cast(value: Kind, name: str) -> Kind:
    """Return the values in the type of this name. They are copied only if theirs is another."""
    if is_tensor(value):
        return value.to(getattr(library_of(value), name))
    with np.errstate(all="ignore"):
        return np.asarray(value).astype(name, copy=False)
