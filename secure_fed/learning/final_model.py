"""The check that a site makes of a final model before it signs or keeps it."""

import json
from typing import Any

from safetensors.torch import load

from secure_fed.learning.networks import blueprint
from secure_fed.learning.tensor_files import pack
from secure_fed.plan import published
from secure_fed.plan.model_file import model_notes
from secure_fed.plan.plan import Plan
from secure_fed.plan.steps import EXTRACTOR
from secure_fed.protocols.errors import Code, ViolationError
from secure_fed.storage import NOTES_KEY


def check_final_model(plan: Plan, model: bytes) -> None:
    """Require the study's own description of data and network, and that network's tensors."""
    trained, front = _shapes(plan)
    described = pack({}, model_notes(plan))
    try:
        tensors, notes = load(model), _notes(model)
        if not plan.declaration.network:  # an analysis sends its results with the model
            published.Published.in_notes(notes)
            notes.pop(published.KEY, None)
    except Exception:  # the library raises several kinds, whose text may quote the peer
        raise ViolationError(Code.BAD_MODEL, "the final model is no model file") from None
    if notes != _notes(described):
        raise ViolationError(Code.BAD_MODEL, "the final model describes other data, code or plan")
    if not tensors and not plan.declaration.network:  # the run ends with no model
        return
    if {name: tuple(value.shape) for name, value in tensors.items()} != trained | front:
        raise ViolationError(Code.BAD_MODEL, "the final model is not the study's network")
    for name in trained:
        value = tensors[name]
        is_real = value.is_floating_point() or not plan.declaration.network
        if not (is_real and value.float().isfinite().all()):
            raise ViolationError(Code.BAD_MODEL, f"the final model's {name} is not finite numbers")


def _shapes(plan: Plan) -> tuple[dict[str, tuple[int, ...]], dict[str, tuple[int, ...]]]:
    """Of the tensors that the run made, and of a network's frozen front."""
    if not plan.declaration.network:
        return {f.name: tuple(f.shape) for f in plan.declaration.own_model(plan)}, {}
    network, classes = blueprint(plan.data, plan.model), plan.outputs
    stored = network.trained.state_dict(prefix=EXTRACTOR)
    trained = {name: tuple(v.shape) for name, v in stored.items() if v.is_floating_point()}
    trained |= {"head.weight": (classes, network.width), "head.bias": (classes,)}
    front = {name: tuple(v.shape) for name, v in network.front.state_dict(prefix="front.").items()}
    return trained, front


def _notes(file: bytes) -> dict[str, Any]:
    """safetensors gives a file's notes only from a path. They are in its header, which is JSON."""
    metadata = json.loads(file[8 : 8 + int.from_bytes(file[:8], "little")])["__metadata__"]
    if metadata.keys() != {NOTES_KEY}:
        raise ValueError("the file has other notes")
    return {**json.loads(metadata[NOTES_KEY])}
