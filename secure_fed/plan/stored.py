"""The part of a plan that is stored beside the study's keys: the wire version and the steps.

All of it is covered by the digest. Sentences are left out, so new wording changes no digest. Every
other attribute is stored unless it is None or False, so an audit needs neither the method's code
nor the defaults of its own release.
"""

from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

import msgspec

from secure_fed.errors import InputError
from secure_fed.plan.network import NetworkShapes
from secure_fed.plan.steps import EXTRACTOR, Step
from secure_fed.plan.terms import Terms
from secure_fed.protocols.messages import WIRE_VERSION
from secure_fed.study.keys.data_keys import Data
from secure_fed.tasks import task_of

KEY = "plan"
REPLAYED, TOLERANCE = "replayed", "replay_tolerance"

_TOLERANCE = 1e-4  # of a tensor's largest value; a thousand rounds in float32 drift far less
FROZEN, MEMBERS = "frozen_sha256", "analyses"


def store(terms: Terms, steps: Sequence[Step], *, adapts: bool, replayed: bool) -> dict[str, Any]:
    """Return what a stored plan holds under the key `plan`."""
    left_out = {"meaning"} if terms.private else {"meaning", "share"}  # a share is of DP's budget
    stored = {"wire": WIRE_VERSION, "steps": _plain(steps, left_out), "adapts": adapts}
    if terms.network.frozen_sha256:
        stored[FROZEN] = terms.network.frozen_sha256
    stored |= {REPLAYED: replayed, TOLERANCE: _TOLERANCE}
    if terms.formula:
        stored["formula"] = terms.formula.as_stored()
    if terms.members:
        stored[MEMBERS] = [dict(member.plan.agreed) for member in terms.members]
    if terms.view:
        stored["view"] = msgspec.json.decode(msgspec.json.encode(terms.view))
    return stored


def check_wire(stored: Mapping[str, Any]) -> None:
    """Raise `InputError` unless this release speaks the plan's wire version."""
    if stored["wire"] != WIRE_VERSION:
        raise InputError(
            f"its plan has wire version {stored['wire']!r:.20}, and this release {WIRE_VERSION}; "
            "upgrade secure-fed"
        )


def read_steps(stored: Mapping[str, Any], meanings: Mapping[str, str]) -> tuple[Step, ...]:
    """Return the stored steps. One that `meanings` lacks is described by its name."""
    steps = msgspec.convert(stored["steps"], tuple[Step, ...])
    return tuple(replace(s, meaning=meanings.get(s.name, f"the step {s.name}")) for s in steps)


def network_of(
    steps: Sequence[Step], data: Data, frozen_sha256: str | None = None
) -> NetworkShapes:
    """Return the shapes of the trained tensors, as the steps broadcast and sum them."""
    shapes = {field.name: field.shape for field in steps[0].fields}
    statistics = {each.name for step in steps for each in step.sums if each.kind == "statistic"}
    tensors = [(k, v) for k, v in shapes.items() if k.startswith(EXTRACTOR)]
    return NetworkShapes(
        tuple((k.removeprefix(EXTRACTOR), v) for k, v in tensors if k not in statistics),
        tuple((k.removeprefix(EXTRACTOR), v) for k, v in tensors if k in statistics),
        task_of(data).head.width(tuple(shapes["head"])) if shapes.get("head") else 1,
        frozen_sha256=frozen_sha256,
    )


def _plain(value: Any, left_out: set[str]) -> Any:
    if is_dataclass(value):
        given = ((f.name, getattr(value, f.name)) for f in fields(value) if f.name not in left_out)
        return {k: _plain(v, left_out) for k, v in given if v is not None and v is not False}
    if isinstance(value, list | tuple | range):
        return [_plain(each, left_out) for each in value]
    # The last digits of a logarithm differ between machines.
    return float(f"{value:.12g}") if isinstance(value, float) else value
