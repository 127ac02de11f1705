"""Tensors at rest: safetensors, with one JSON document of notes that carries the format."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from secure_fed.errors import InputError
from secure_fed.storage import parse_json

# One key only: safetensors orders several at random, and equal models must be equal files.
_KEY = "secure-fed"


def pack(tensors: Mapping[str, Tensor], notes: Mapping[str, Any] | None = None) -> bytes:
    metadata = None if notes is None else {_KEY: json.dumps(notes, sort_keys=True)}
    return save({name: value.detach().contiguous() for name, value in tensors.items()}, metadata)


def read_tensors(path: Path, newest: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safe_open(path, framework="pt") as file:
            notes = parse_json((file.metadata() or {}).get(_KEY, ""), path, newest)
            return {name: file.get_tensor(name).clone() for name in file.keys()}, notes  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(f"{path} is damaged ({error}); restore it from a backup") from None
