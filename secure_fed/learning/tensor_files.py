"""Read and write safetensors files, with one JSON document of notes that gives the format.

Tensors and NumPy arrays of the same values give the same bytes.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy

from secure_fed.arrays import Array, Named, as_tensor, copy_of, is_tensor
from secure_fed.storage import NOTES_KEY, open_tensors

_Value = TypeVar("_Value")


def pack(values: Mapping[str, Array], notes: Mapping[str, Any] | None = None) -> bytes:
    """Return a file of these tensors or arrays."""
    metadata = None if notes is None else {NOTES_KEY: json.dumps(notes, sort_keys=True)}
    if any(map(is_tensor, values.values())):
        from safetensors.torch import save  # NumPy has no bfloat16

        return save({k: as_tensor(v).detach().contiguous() for k, v in values.items()}, metadata)
    return safetensors.numpy.save(
        {k: np.asarray(v, order="C") for k, v in values.items()}, metadata
    )


def unpack(data: bytes, *, tensors: bool) -> Named:
    """Return what a file's bytes hold, as tensors or else in NumPy."""
    if tensors:
        from safetensors.torch import load

        return load(data)
    return safetensors.numpy.load(data)


def read_tensors(path: Path, newest: int, *, tensors: bool = True) -> tuple[Named, dict[str, Any]]:
    """Return what a file holds, as tensors or else in NumPy, and its notes."""
    with open_tensors(path, newest, "pt" if tensors else "np") as (file, notes):
        return {name: copy_of(file.get_tensor(name)) for name in file.keys()}, notes  # noqa: SIM118


def in_group(values: Mapping[str, _Value], prefix: str) -> dict[str, _Value]:
    """Return the values whose names begin with `prefix`, with that prefix removed."""
    return {key.removeprefix(prefix): v for key, v in values.items() if key.startswith(prefix)}
