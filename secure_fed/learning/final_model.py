"""The check that a site makes of a final model before it signs or keeps it."""

import json
from typing import Any

import torch
from safetensors.torch import load

from secure_fed.learning.frozen import is_same_frozen
from secure_fed.learning.networks import frozen_tensors
from secure_fed.learning.tensor_files import pack
from secure_fed.plan import published
from secure_fed.plan.model_file import model_notes
from secure_fed.plan.plan import Plan
from secure_fed.protocols.errors import Code, ViolationError
from secure_fed.storage import NOTES_KEY


def check_final_model(plan: Plan, model: bytes, *, ended_early: bool = False) -> None:
    """Raise `ViolationError` unless the file has the study's own notes and tensors."""
    described = notes_in(pack({}, model_notes(plan)))
    has_network = "model" in described
    fitted = {field.name: tuple(field.shape) for field in plan.declaration.own_model(plan)}
    trained = _trained_shapes(plan) if has_network else fitted
    try:
        tensors, notes = load(model), notes_in(model)
        if plan.largest_results:  # an analysis sends its results with the model
            published.Published.in_notes(notes)
            notes.pop(published.KEY, None)
    except Exception:  # the library raises several kinds, whose text may quote the peer
        raise ViolationError(Code.BAD_MODEL, "the final model is not a model file") from None
    if notes != described:
        raise ViolationError(Code.BAD_MODEL, "the final model describes other data, code or plan")
    if not tensors and (ended_early or not has_network):  # the run ends with no model
        return
    frozen = frozen_tensors(plan) if has_network and plan.network.front_bytes else {}
    shapes = trained | {name: tuple(value.shape) for name, value in frozen.items()}
    if {name: tuple(value.shape) for name, value in tensors.items()} != shapes:
        raise ViolationError(Code.BAD_MODEL, "the final model is not the study's network")
    for name in trained:
        value = tensors[name]
        is_real = value.is_floating_point() or not has_network
        if not (is_real and value.float().isfinite().all()):
            raise ViolationError(Code.BAD_MODEL, f"the final model's {name} is not finite numbers")
    for name, value in frozen.items():
        if not is_same_frozen(tensors[name], value):
            raise ViolationError(Code.BAD_MODEL, f"the final model changes the frozen {name}")


def _trained_shapes(plan: Plan) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the tensors that the run trained."""
    head = plan.task.head.stored(torch.empty(plan.head_shape, device="meta"))
    trained = {each.name: tuple(each.shape) for each in plan.extractor_changes}
    return trained | {name: tuple(value.shape) for name, value in head.items()}


def notes_in(file: bytes) -> dict[str, Any]:
    """Read the notes from a file's JSON header, since safetensors reads them only from a path."""
    metadata = json.loads(file[8 : 8 + int.from_bytes(file[:8], "little")])["__metadata__"]
    if metadata.keys() != {NOTES_KEY}:
        raise ValueError("the file has other notes")
    return {**json.loads(metadata[NOTES_KEY])}
