"""A plan's steps as they are stored in its agreed study, and so covered by its digest.

Sentences are left out, and so is whatever has its default. So neither new wording nor a new
attribute changes a digest, and an audit needs neither the method's code nor today's defaults.
"""

from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

import msgspec

from secure_fed.errors import InputError
from secure_fed.plan.steps import Step

FORMAT = 1
KEY = "plan"


def store_steps(steps: Sequence[Step]) -> dict[str, Any]:
    """For the key `plan`."""
    return {"format": FORMAT, "steps": _plain(steps)}


def read_steps(stored: Mapping[str, Any], meanings: Mapping[str, str]) -> tuple[Step, ...]:
    """A step that `meanings` lacks is described by its name."""
    if stored["format"] > FORMAT:
        raise InputError(f"its plan has format {stored['format']}; upgrade secure-fed")
    steps = msgspec.convert(stored["steps"], tuple[Step, ...])
    return tuple(replace(s, meaning=meanings.get(s.name, f"the step {s.name}")) for s in steps)


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        given = ((f.name, getattr(value, f.name), f.default) for f in fields(value))
        return {
            name: _plain(own)
            for name, own, default in given
            if name != "meaning" and _plain(own) != _plain(default)
        }
    if isinstance(value, list | tuple | range):
        return [_plain(each) for each in value]
    # The last digits of a logarithm differ between machines.
    return float(f"{value:.12g}") if isinstance(value, float) else value
