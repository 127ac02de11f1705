"""`secure-fed export` saves a model as a `torch.export` program, which needs only torch to run."""

import json
from collections.abc import Collection
from pathlib import Path

import torch

from secure_fed.errors import InputError
from secure_fed.learning.model import Model, load_model
from secure_fed.storage import refuse_to_replace, replacing

FORMAT = 1
NOTES = "secure-fed.json"


def export_model(run: Path, out: Path, *, force: bool, plugins: Collection[str] = ()) -> None:
    """Save a run's model to `out`, with notes on its inputs and its classes."""
    refuse_to_replace(out, force=force)
    model = load_model(run, plugins=plugins)
    data = model._data
    shape = data.input_shape
    example = torch.zeros(2, *shape, dtype=torch.float32 if data.scaled else torch.float64)
    program = _traced(model, example)
    described = data.model_dump(mode="json", exclude_none=True)
    notes = {
        "format": FORMAT,
        "task": data.task,
        "classes": model.classes,
        **({"time_bins": data.time_bins} if data.time_bins else {}),
        "input_shape": shape,
        **({} if data.scaled else {"scaled": False}),
        "columns": [{"name": name} | described["columns"][name] for name in sorted(data.columns)],
    }
    with replacing(out) as scratch, scratch.open("wb") as file:
        torch.export.save(program, file, extra_files={NOTES: json.dumps(notes)})


def _traced(model: Model, example: torch.Tensor) -> torch.export.ExportedProgram:
    """Trace the model for any number of rows, and remove this machine's paths from the result."""
    batch = {"x": {0: torch.export.Dim("rows")}}
    try:
        program = torch.export.export(model, (example,), dynamic_shapes=batch)
    except Exception as error:  # torch raises many kinds, and a user's network may raise any
        raise InputError(
            f"torch.export cannot trace this model ({type(error).__name__}); remove any step of "
            "model.extractor that depends on a tensor's values or on the number of rows, or use "
            "the model through secure_fed.load_model"
        ) from error
    for module in program.graph_module.modules():  # `autocast` and `no_grad` make nested graphs
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                node.meta.pop("stack_trace", None)
    return program
