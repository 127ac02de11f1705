"""`secure-fed export` saves a model so that it runs without secure-fed: as ONNX, or for torch."""

import json
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from torch import nn

from secure_fed.app.text_export import TokenModel, text_files, text_notes, token_axes, tokenised
from secure_fed.errors import InputError
from secure_fed.extras import require
from secure_fed.learning.loading import load_model
from secure_fed.storage import refuse_to_replace, replacing, write_bytes

FORMAT = 1
NOTES = "secure-fed.json"


def is_onnx(out: Path) -> bool:
    """Return whether a file's name asks for ONNX."""
    return out.suffix.lower() == ".onnx"


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    force: bool = False,
    extractor: nn.Module | Callable[[], nn.Module] | None = None,
    plugins: Collection[str] = (),
) -> None:
    """Save a run's model so that it runs without secure-fed, with notes on its inputs and classes.

    Args:
        run: A run's folder, or its model file.
        out: The new file. A name that ends in `.onnx` gets ONNX, which takes raw data, and which is
            checked against `predict` first. Any other gets a `torch.export` program.
        force: Whether to replace a file that exists.
        extractor: As for `load_model`.
        plugins: As for `load_model`.

    Raises:
        InputError: If `out` exists, the model cannot be loaded or converted, or ONNX is asked for
            and the extra `onnx` is not installed. Nothing is written then.
    """
    refuse_to_replace(out := Path(out), force=force)
    if is_onnx(out):
        require("onnx", "writing ONNX")
    model = load_model(run, extractor=extractor, plugins=plugins)
    data = model._data
    shape = data.input_shape
    described = data.model_dump(mode="json", exclude_none=True)
    notes = {
        "format": FORMAT,
        "task": data.task,
        "classes": model.classes,
        **({"time_bins": data.time_bins} if data.time_bins else {}),
        "input_shape": shape,
        **({} if data.scaled else {"scaled": False}),
        "columns": [{"name": name} | described["columns"][name] for name in sorted(data.columns)],
        **text_notes(data),
        **data.model_dump(include={"centres", "scales", "scaling"}, exclude_none=True),
    }
    if is_onnx(out):
        from secure_fed.app.onnx_export.writer import as_onnx

        del notes["input_shape"]  # the file declares its own inputs
        write_bytes(out, as_onnx(model, notes))
        return
    if data.text:
        program = _traced(TokenModel(model), tokenised(data), token_axes(data))
    else:
        example = torch.zeros(2, *shape, dtype=torch.float32 if data.scaled else torch.float64)
        program = _traced(model, (example,), {0: torch.export.Dim("rows")})
    with replacing(out) as scratch, scratch.open("wb") as file:
        torch.export.save(program, file, extra_files={NOTES: json.dumps(notes)} | text_files(data))


def _traced(
    model: nn.Module, inputs: tuple[torch.Tensor, ...], free_axes: dict[int, Any]
) -> torch.export.ExportedProgram:
    """Trace the model for any number of rows, and remove this machine's paths from the result."""
    try:
        program = torch.export.export(model, inputs, dynamic_shapes=(free_axes,) * len(inputs))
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
