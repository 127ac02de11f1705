"""The check that a site makes of a final model before it signs or keeps it."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from secure_fed.arrays import Named, as_array, cast, type_of
from secure_fed.learning.tensor_files import pack, unpack
from secure_fed.plan import published
from secure_fed.plan.model_file import model_notes
from secure_fed.plan.plan import Plan
from secure_fed.protocols.errors import Code, ViolationError
from secure_fed.storage import NOTES_KEY


def check_final_model(plan: Plan, model: bytes, *, ended_early: bool = False) -> None:
    """Raise `ViolationError` unless the file has the study's own notes and tensors."""
    described = notes_in(pack({}, model_notes(plan)))
    has_network = "model" in described
    try:
        tensors, notes = unpack(model, tensors=plan.uses_torch), notes_in(model)
        if plan.largest_results:  # an analysis sends its results with the model
            published.Published.in_notes(notes)
            notes.pop(published.KEY, None)
    except Exception:  # the library raises several kinds, whose text may quote the peer
        raise ViolationError(Code.BAD_MODEL, "the final model is not a model file") from None
    if notes != described:
        raise ViolationError(Code.BAD_MODEL, "the final model describes other data, code or plan")
    if not tensors and (ended_early or not has_network):  # the run ends with no model
        return
    if has_network:
        _check_network(plan, tensors)
    else:
        fitted = {field.name: tuple(field.shape) for field in plan.declaration.own_model(plan)}
        _check_shapes(tensors, fitted)
        _check_finite(tensors, fitted, must_be_floats=False)


def _check_network(plan: Plan, tensors: Named) -> None:
    from secure_fed.learning.frozen import is_same_frozen  # these import torch
    from secure_fed.learning.model import trained_shapes
    from secure_fed.learning.networks import frozen_tensors

    trained, frozen = trained_shapes(plan), frozen_tensors(plan) if plan.network.front_bytes else {}
    _check_shapes(tensors, trained | {name: tuple(value.shape) for name, value in frozen.items()})
    _check_finite(tensors, trained, must_be_floats=True)
    for name, value in frozen.items():
        if not is_same_frozen(tensors[name], value):
            raise ViolationError(Code.BAD_MODEL, f"the final model changes the frozen {name}")


def _check_shapes(tensors: Named, shapes: Mapping[str, tuple[int, ...]]) -> None:
    if {name: tuple(value.shape) for name, value in tensors.items()} != shapes:
        raise ViolationError(Code.BAD_MODEL, "the final model is not the study's network")


def _check_finite(tensors: Named, names: Iterable[str], *, must_be_floats: bool) -> None:
    for name in names:
        is_real = "float" in type_of(tensors[name]) or not must_be_floats
        if not (is_real and np.isfinite(as_array(cast(tensors[name], "float32"))).all()):
            raise ViolationError(Code.BAD_MODEL, f"the final model's {name} is not finite numbers")


def notes_in(file: bytes) -> dict[str, Any]:
    """Read the notes from a file's JSON header, since safetensors reads them only from a path."""
    metadata = json.loads(file[8 : 8 + int.from_bytes(file[:8], "little")])["__metadata__"]
    if metadata.keys() != {NOTES_KEY}:
        raise ValueError("the file has other notes")
    return {**json.loads(metadata[NOTES_KEY])}
