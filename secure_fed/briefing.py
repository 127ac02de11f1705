"""A broadcast as tensors: how the coordinator composes one, and how a site checks it."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch
from safetensors.torch import load
from torch import Tensor

from secure_fed.learning.extractor import Tensors
from secure_fed.learning.tensor_files import pack
from secure_fed.protocols.broadcast import Broadcast
from secure_fed.protocols.errors import Code, ViolationError
from secure_fed.protocols.pods import Groups

TARGET_ROWS = "target rows"

_ITEM_BYTES = {"uint8": 1, "float32": 4, "float64": 8, "int64": 8}
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Field:
    """One tensor of a step's broadcast. Its values are finite, and from `low` to `high`."""

    name: str
    meaning: str
    part: Literal["model", "notes", "target"]
    shape: tuple[int, ...]
    dtype: Literal["uint8", "float32", "float64", "int64"] = "float32"
    low: float = -math.inf
    high: float = math.inf
    unit_rows: bool = False  # no row is longer than 1
    by_target_row: bool = False  # the first axis is the target's rows, and `shape` has the most
    after: str | None = None  # sent exactly when history has this step's sum in the same round
    optional: bool = False

    @property
    def nbytes(self) -> int:
        return _ITEM_BYTES[self.dtype] * math.prod(self.shape)

    def is_due(self, opened: Collection[str]) -> bool:
        return self.after is None or self.after in opened

    def fitted(self, value: Tensor) -> Tensor:
        """In the declared type and range, so that a sum that one site spoilt stops no other."""
        value = value.to(getattr(torch, self.dtype))
        is_bounded = value.is_floating_point() and (self.low, self.high) != (-math.inf, math.inf)
        return value.clamp(self.low, self.high) if is_bounded else value

    def fault(self, value: Tensor, target_rows: int) -> str | None:
        shape = (target_rows, *self.shape[1:]) if self.by_target_row else self.shape
        if tuple(value.shape) != shape or (self.by_target_row and shape[0] > self.shape[0]):
            return "has another shape"
        if value.dtype != getattr(torch, self.dtype):
            return "has another type"
        for extreme in map(float, value.aminmax() if value.numel() else ()):
            if not (math.isfinite(extreme) and self.low <= extreme <= self.high):
                return "has a value that is not finite, or is out of its range"
        if self.unit_rows and float(value.norm(dim=1).max()) > 1 + _ROUNDING:
            return "has a row that is longer than 1"
        return None


@dataclass(frozen=True)
class Briefing:
    """A broadcast as a site's half of a method sees it. `opened` and `groups` come from history."""

    round: int
    model: Tensors
    model_digest: bytes
    notes: Tensors = field(default_factory=dict)
    target: Tensor | None = None
    groups: Groups | None = None
    opened: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # step -> its survivors


def compose_broadcast(
    model: Mapping[str, Tensor], notes: Mapping[str, Tensor], target: Tensor | None = None
) -> Broadcast:
    parts = {"model": pack(model), "notes": pack(notes)}
    if target is not None:
        parts["target"] = pack({TARGET_ROWS: target})
    return Broadcast(parts)


def fill_fields(fields: Iterable[Field], values: Mapping[str, Tensor]) -> dict[str, Tensors]:
    """The declared tensors among `values`, by part."""
    parts: dict[str, Tensors] = {"model": {}, "notes": {}, "target": {}}
    for declared in fields:
        if declared.name in values:
            parts[declared.part][declared.name] = declared.fitted(values[declared.name])
    return parts


def read_parts(broadcast: Broadcast) -> dict[str, Tensors]:
    try:
        return {name: load(data) for name, data in broadcast.parts.items()}
    except Exception:  # the library raises several kinds, whose text may quote the peer
        raise ViolationError(Code.BAD_BROADCAST, "a part of the broadcast is no tensors") from None


def check_parts(parts: Mapping[str, Tensors], fields: Collection[Field]) -> None:
    """Require exactly the declared names, shapes, types and ranges."""
    if parts.keys() != {"model", "notes", *(declared.part for declared in fields)}:
        raise ViolationError(Code.BAD_BROADCAST, "the broadcast's parts are not the step's")
    found = {(part, name) for part, tensors in parts.items() for name in tensors}
    if found - {(declared.part, declared.name) for declared in fields}:
        raise ViolationError(Code.BAD_BROADCAST, "the broadcast has a field that is not due")
    target = parts.get("target", {}).get(TARGET_ROWS)
    target_rows = max(1, len(target)) if target is not None and target.ndim else 1
    for declared in fields:
        value = parts[declared.part].get(declared.name)
        if value is None and declared.optional:
            continue
        if fault := "is missing" if value is None else declared.fault(value, target_rows):
            raise ViolationError(Code.BAD_BROADCAST, f"the broadcast's {declared.name} {fault}")
