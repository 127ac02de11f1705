"""`secure-fed export`: the model as a `torch.export` program, which needs only torch to run."""

import json
from collections.abc import Collection
from pathlib import Path

import torch

from secure_fed.learning.model import load_model
from secure_fed.storage import refuse_to_replace, replacing

FORMAT = 1
NOTES = "secure-fed.json"


def export_model(run: Path, out: Path, *, force: bool, plugins: Collection[str] = ()) -> None:
    refuse_to_replace(out, force=force)
    model = load_model(run, plugins=plugins)
    data = model._data
    shape = data.input_shape
    example = torch.zeros(2, *shape, dtype=torch.float32 if data.scaled else torch.float64)
    batch = {"x": {0: torch.export.Dim("rows")}}
    program = torch.export.export(model, (example,), dynamic_shapes=batch)
    for node in program.graph.nodes:  # these would name files of the machine that exported it
        node.meta.pop("stack_trace", None)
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
