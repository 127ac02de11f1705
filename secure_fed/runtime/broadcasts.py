"""Compose a broadcast of tensors at the coordinator, and check it at a site."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from secure_fed.arrays import Array, Named, as_array, cast, type_of
from secure_fed.learning.tensor_files import pack, unpack
from secure_fed.plan.grid import GRID
from secure_fed.plan.schedule import PlannedSum
from secure_fed.plan.steps import TARGET_ROWS, Field
from secure_fed.protocols.broadcast import Broadcast
from secure_fed.protocols.errors import Code, ViolationError

# The parts with which a site checks a broadcast. `clients/checker.py` says how.
STATE, TOTAL, TARGET_STEPS = "state", "total", "target steps"
EARLIER_STATE, EARLIER_PARTS = "earlier state", "earlier parts"

_NOT_FIELDS = (GRID, STATE, TOTAL, TARGET_STEPS, EARLIER_STATE, EARLIER_PARTS)
_ROUNDING = 1e-6


@dataclass(frozen=True)
class StepInput:
    """What a site's code is given for a step: the checked broadcast, and the round so far.

    Attributes:
        round: The round's number, from 1.
        model: The shared model's tensors, by name.
        model_digest: The digest of the shared model, as it was broadcast.
        notes: The step's own `fields`, by name.
        target: The target's rows, if the study shares them.
        group_shares: This site's part in each of two groups, if the sum is split in groups.
        opened: The surviving sites of each step whose sum has opened in this round.
    """

    round: int
    model: Named
    model_digest: bytes
    notes: Named = field(default_factory=dict)
    target: Any = None
    group_shares: tuple[float, float] | None = None
    opened: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        parts: Mapping[str, Named],
        round_: int,
        model_digest: bytes,
        opened: Mapping[str, tuple[str, ...]],
        group_shares: tuple[float, float] | None,
    ) -> "StepInput":
        """Build the input from a broadcast's parts."""
        target = parts.get("target", {}).get(TARGET_ROWS)
        model = {
            k: cast(v, "float32") if type_of(v) == "float16" else v
            for k, v in parts["model"].items()
        }
        return cls(round_, model, model_digest, parts["notes"], target, group_shares, opened)


def compose_broadcast(
    model: Mapping[str, Array],
    notes: Mapping[str, Array],
    target: Mapping[str, Array] | None = None,
    *,
    grid: bytes = b"",
) -> Broadcast:
    """Pack the tensors in parts, so that a part which a site holds is not sent again."""
    parts = {"model": pack(model), "notes": pack(notes), GRID: grid}
    parts["target"] = pack(target) if target else b""
    return Broadcast({name: data for name, data in parts.items() if data})


def fill_fields(fields: Iterable[Field], values: Mapping[str, Array]) -> dict[str, Named]:
    """Return the declared tensors among `values`, grouped by the part that carries them."""
    parts: dict[str, Named] = {"model": {}, "notes": {}, "target": {}}
    for declared in fields:
        if declared.name in values:
            parts[declared.part][declared.name] = _fitted(declared, values[declared.name])
    return parts


def _fitted(declared: Field, value: Any) -> Any:
    """Cast and clamp a value as declared, so that one site's bad sum stops no other site."""
    value = cast(value, declared.dtype)
    is_bounded = declared.dtype.startswith("float") and (declared.low, declared.high) != (
        None,
        None,
    )
    return value.clip(declared.low, declared.high) if is_bounded else value


def read_step(
    planned: PlannedSum, broadcast: Broadcast, site: str, *, tensors: bool = True
) -> StepInput:
    """Return a step's input. Raise `ViolationError` unless the broadcast is as declared."""
    parts = read_parts(broadcast, tensors=tensors)
    check_parts(parts, planned.fields)
    return step_input(planned, broadcast, parts, site)


def step_input(
    planned: PlannedSum, broadcast: Broadcast, parts: Mapping[str, Named], site: str
) -> StepInput:
    """Return a step's input from a broadcast's parts, without checking them."""
    shares = planned.groups.share(site) if planned.groups else None
    round_ = planned.spec.position.round
    return StepInput.of(parts, round_, broadcast.digests["model"], planned.opened, shares)


def read_parts(broadcast: Broadcast, *, tensors: bool = True) -> dict[str, Named]:
    """Decode the parts that hold a step's fields, as tensors or else in NumPy."""
    names = (name for name in broadcast.digests if name not in _NOT_FIELDS)
    return {name: read_part(broadcast.part(name), tensors=tensors) for name in names}


def read_part(data: bytes, *, tensors: bool) -> Named:
    """Decode one part. Raise `ViolationError` if it does not hold tensors."""
    try:
        return unpack(data, tensors=tensors)
    except Exception:  # the library raises several kinds, whose text may quote the peer
        raise ViolationError(
            Code.BAD_BROADCAST, "a part of the broadcast is not in safetensors"
        ) from None


def check_parts(parts: Mapping[str, Named], fields: Collection[Field]) -> None:
    """Raise `ViolationError` unless the names, shapes, types and ranges are as declared."""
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
        if fault := "is missing" if value is None else _fault(declared, value, target_rows):
            raise ViolationError(Code.BAD_BROADCAST, f"the broadcast's {declared.name} {fault}")


def _fault(declared: Field, value: Array, target_rows: int) -> str | None:
    most = tuple(declared.shape)
    shape = (target_rows, *most[1:]) if declared.by_target_row else most
    if tuple(value.shape) != shape or (declared.by_target_row and shape[0] > most[0]):
        return "has another shape"
    if type_of(value) != declared.dtype:
        return "has another type"
    low = -math.inf if declared.low is None else declared.low
    high = math.inf if declared.high is None else declared.high
    for extreme in map(float, (value.min(), value.max()) if math.prod(shape) else ()):
        if not (math.isfinite(extreme) and low <= extreme <= high):
            return "has a value that is not finite, or is out of its range"
    if declared.unit_rows and np.linalg.norm(as_array(value), axis=1).max() > 1 + _ROUNDING:
        return "has a row that is longer than 1"
    return None
