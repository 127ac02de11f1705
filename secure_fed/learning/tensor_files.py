"""Read and write safetensors files, with one JSON document of notes that gives the format."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import Tensor

from secure_fed.storage import NOTES_KEY, open_tensors


def pack(tensors: Mapping[str, Tensor], notes: Mapping[str, Any] | None = None) -> bytes:
    metadata = None if notes is None else {NOTES_KEY: json.dumps(notes, sort_keys=True)}
    return save({name: value.detach().contiguous() for name, value in tensors.items()}, metadata)


def read_tensors(path: Path, newest: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
    with open_tensors(path, newest, "pt") as (file, notes):
        return {name: file.get_tensor(name).clone() for name in file.keys()}, notes  # noqa: SIM118


def in_group(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the tensors whose names begin with `prefix`, with that prefix removed."""
    return {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}
