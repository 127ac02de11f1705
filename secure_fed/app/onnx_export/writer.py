"""Convert a model to ONNX, and check the result with ONNX Runtime before it is written."""

import json
import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, compose, helper
from onnxscript import opset18
from torch import Tensor, nn

from secure_fed.app.onnx_export.inputs import (
    PREFIX,
    ROWS,
    ArrayInputs,
    ImageInputs,
    MaskInputs,
    OnnxInputs,
)
from secure_fed.app.onnx_export.tables import TableInputs
from secure_fed.app.onnx_export.texts import TextInputs
from secure_fed.app.text_export import text_files
from secure_fed.errors import InputError
from secure_fed.learning.model import Model

NOTES = "secure-fed"
# By `data.kind`. Any other kind's file takes the batch that `Model.read` gives.
INPUTS: dict[str, type[OnnxInputs]] = {
    "table": TableInputs,
    "images": ImageInputs,
    "signals": ArrayInputs,
    "tensors": ArrayInputs,
    "text": TextInputs,
}

_OPSET, _ML_OPSET = 18, 2  # 18 is the first that resizes with antialiasing
_TOLERANCE = 1e-3  # of the largest prediction
_BATCH_SIZES = (1, 7)  # neither is that of the traced example
_INSTEAD = "give --out a name that ends in .pt2, or use the model through secure_fed.load_model"


class _Predicting(nn.Module):
    def __init__(self, inputs: OnnxInputs) -> None:
        super().__init__()
        self.prepare, self.model, self._run = inputs.prepare, inputs.model, inputs.run

    def forward(self, x: Tensor) -> Tensor:
        return self._run(self.prepare(x))


def as_onnx(model: Model, notes: Mapping[str, Any]) -> bytes:
    """Return an ONNX file that gives what `model.predict` gives, for any number of rows.

    Raises:
        InputError: If the model cannot be converted, or if the file predicts something else.
    """
    kind = MaskInputs if model._task.has_masks else INPUTS.get(model._data.kind, OnnxInputs)
    inputs = kind(model)
    proto = _joined(inputs, _converted(inputs))
    helper.set_model_props(proto, {NOTES: json.dumps(notes)} | text_files(model._data))
    content: bytes = proto.SerializeToString()
    _check(content, inputs)
    return content


def _converted(inputs: OnnxInputs) -> onnx.ModelProto:
    module = _Predicting(inputs).eval()
    if sum(value.nbytes for value in module.state_dict().values()) > onnx.checker.MAXIMUM_PROTOBUF:
        raise InputError(f"this model is larger than the 2 GB of an ONNX file; {_INSTEAD}")
    try:
        with _quiet(), torch.no_grad():
            program = torch.onnx.export(
                module,
                (inputs.example(),),
                dynamo=True,
                dynamic_shapes={"x": inputs.free_axes()},
                opset_version=_OPSET,
                custom_translation_table={torch.ops.aten.hypot.default: _hypot},
                verbose=False,
            )
    except Exception as error:  # torch raises many kinds, and a user's network may raise any
        raise InputError(
            f"torch cannot convert this model to ONNX ({type(error).__name__}); remove any step of "
            "model.extractor that depends on a tensor's values or on the number of rows, "
            f"{_INSTEAD}"
        ) from error
    assert program is not None
    program.model.graph.metadata_props.clear()
    for node in program.model.graph.all_nodes():  # the exporter notes this machine's paths on each
        node.metadata_props.clear()
    proto: onnx.ModelProto = program.model_proto
    return proto


def _hypot(a: Any, b: Any) -> Any:
    """Translate `torch.hypot`, which `hog` uses and the exporter does not know."""
    return opset18.Sqrt(opset18.Add(opset18.Mul(a, a), opset18.Mul(b, b)))


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the exporter's remarks on its own workings. The check decides whether it worked."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _joined(inputs: OnnxInputs, converted: onnx.ModelProto) -> onnx.ModelProto:
    """Put the nodes that prepare the inputs before the converted model, and name its output."""
    proto = compose.add_prefix(converted, f"{PREFIX}model/", rename_functions=False, inplace=True)
    graph, taken = proto.graph, {declared.name for declared in inputs.declared}
    first, result = list(inputs.nodes), graph.output[0]
    shape = [axis.dim_value for axis in result.type.tensor_type.shape.dim[1:]]
    found, outputs = inputs.outputs(result.name, shape), []
    nodes = [
        *first,
        helper.make_node("Identity", [inputs.result], [graph.input[0].name]),
        *graph.node,
        *inputs.nodes[len(first) :],
    ]
    for name, (node, own) in found.items():
        while name in taken:
            name += "_"
        nodes.append(helper.make_node("Cast", [node], [name], to=TensorProto.DOUBLE))
        outputs.append(helper.make_tensor_value_info(name, TensorProto.DOUBLE, [ROWS, *own]))
    graph.CopyFrom(helper.make_graph(nodes, NOTES, inputs.declared, outputs, graph.initializer))
    if any(node.domain == "ai.onnx.ml" for node in inputs.nodes):
        proto.opset_import.append(helper.make_opsetid("ai.onnx.ml", _ML_OPSET))
    return proto


def _check(content: bytes, inputs: OnnxInputs) -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is read when the library loads
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options, rng = onnxruntime.SessionOptions(), np.random.default_rng(0)
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    samples = [sample for rows in _BATCH_SIZES for sample in inputs.samples(rows, rng)]
    try:
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        results = [session.run(None, feeds)[-1] for feeds, _ in samples]
    except Exception as error:  # its errors have no base class of their own
        cause = " ".join(str(error).split())
        raise InputError(f"ONNX Runtime cannot run this model ({cause:.200}); {_INSTEAD}") from None
    for found, (_, expected) in zip(results, samples, strict=True):
        allowed = _TOLERANCE * expected.abs().max().item()
        if found.shape != expected.shape or not np.allclose(found, expected.numpy(), 0, allowed):
            raise InputError(
                f"in ONNX Runtime this model predicts other values than in secure-fed; {_INSTEAD}"
            )
