"""What an ONNX file takes for each kind of data, and how it prepares that for the model."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

from secure_fed.data.signals import LIMIT, prepared
from secure_fed.learning.model import Model
from secure_fed.study.keys.data_keys import Data

ROWS = "rows"  # the name of the axis that may have any length
PREFIX = "secure_fed/"  # of every name but the inputs' and the output's, so that none clashes
OUTPUT = "predictions"

Shape = Sequence[int | str]
Feeds = Mapping[str, NDArray[Any]]


class OnnxInputs:
    """The first nodes of an ONNX file. This base class takes a batch as `Model.read` gives it.

    A subclass declares other inputs, and adds the nodes that make one tensor of them. `prepare`
    then turns that tensor into the model's batch, for the steps that are easier to say in torch.
    """

    def __init__(self, model: Model) -> None:
        self.model, self.data = model, model._data
        self.declared: list[onnx.ValueInfoProto] = []
        self.nodes: list[onnx.NodeProto] = []
        self.prepare: nn.Module = nn.Identity()
        self.result = self.build()

    def build(self) -> str:
        """Declare the inputs and add the nodes. Return the name of the tensor for `prepare`."""
        return self.declare("x", TensorProto.FLOAT, *self.data.input_shape)

    def example(self) -> Tensor:
        """Return two rows of the tensor that `prepare` takes, to trace the model with."""
        return torch.zeros(2, *self.data.input_shape)

    def free_axes(self) -> dict[int, Any]:
        """Return the axes of that tensor which may have any length."""
        return {0: torch.export.Dim(ROWS)}

    def samples(self, rows: int, rng: np.random.Generator) -> Iterator[tuple[Feeds, Tensor]]:
        """Yield made-up inputs for the file, each with what `predict` gives for the same data."""
        x = rng.random((rows, *self.data.input_shape), np.float32)
        yield {"x": x}, self.model._predict(torch.from_numpy(x))

    def run(self, batch: Tensor) -> Tensor:
        """Return what the converted model gives for a prepared batch."""
        return self.model._predict(batch)

    def outputs(self, result: str, shape: Shape) -> dict[str, tuple[str, Shape]]:
        """Add any nodes that follow the model's `result`, of which one row has this shape.

        Return each output's node and one row's shape, by name. The last is what `samples` gives.
        """
        return {OUTPUT: (result, shape)}

    def declare(self, name: str, dtype: int, *shape: int | str) -> str:
        """Declare an input, of which one row has this shape, and return its name."""
        self.declared.append(helper.make_tensor_value_info(name, dtype, [ROWS, *shape]))
        return name

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        """Add a node, and return the name of its output."""
        output = f"{PREFIX}input_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def constant(self, value: Any, dtype: type[np.generic] = np.float32) -> str:
        """Add a constant, and return its name."""
        return self.node("Constant", value=numpy_helper.from_array(np.array(value, dtype)))


class ArrayInputs(OnnxInputs):
    """Takes windows of signals, embeddings or other tensors, in their own units."""

    def build(self) -> str:
        self.prepare = _Scaling(self.data)
        return super().build()

    def samples(self, rows: int, rng: np.random.Generator) -> Iterator[tuple[Feeds, Tensor]]:
        centres, scales = (values.numpy() for values in _centres_and_scales(self.data))
        x = (centres + scales * rng.random((rows, *self.data.input_shape))).astype(np.float32)
        yield {"x": x}, self.model._predict(torch.from_numpy(prepared(x, self.data, str)[0]))


def _centres_and_scales(data: Data) -> tuple[Tensor, Tensor]:
    along = (-1, *[1] * (len(data.input_shape) - 1))
    given = data.centres or [0.0], data.scales or [1.0]
    centres, scales = (torch.tensor(each, dtype=torch.float64).view(along) for each in given)
    return centres, scales


class _Scaling(nn.Module):
    """Does what `signals.prepared` does to rows that have no gaps."""

    def __init__(self, data: Data) -> None:
        super().__init__()
        self._data, (self._centres, self._scales) = data, _centres_and_scales(data)

    def forward(self, x: Tensor) -> Tensor:
        x, scales = x.double() - self._centres, self._scales
        if self._data.scaling == "window":
            x = x - x[:, :, :1]  # so that a flat channel is exactly 0
            x = x - x.mean(2, keepdim=True)
            scales = x.square().mean(2, keepdim=True).sqrt()
            scales = torch.where(scales == 0, 1.0, scales)
        scaled = (x / scales).float()
        return scaled.clamp(-LIMIT, LIMIT) if self._data.kind == "signals" else scaled


class ImageInputs(OnnxInputs):
    """Takes images of any one size, as uint8 or, if the study has a window, in its units."""

    def build(self) -> str:
        data, node, constant = self.data, self.node, self.constant
        dtype = TensorProto.FLOAT if data.window else TensorProto.UINT8
        x = self.declare("images", dtype, data.channels, "height", "width")
        x = node("Cast", x, to=TensorProto.FLOAT)
        if data.window:
            black, white = data.window
            x = node("Mul", node("Sub", x, constant(black)), constant(255 / (white - black)))
            x = self._as_bytes(x)
        rows_and_channels, size = node("Shape", x, end=2), constant(data.input_shape[1:], np.int64)
        sizes = node("Concat", rows_and_channels, size, axis=0)
        x = node("Resize", x, "", "", sizes, mode="linear", antialias=1, exclude_outside=1)
        return node("Sub", node("Div", self._as_bytes(x), constant(127.5)), constant(1))

    def _as_bytes(self, x: str) -> str:
        return self.node("Round", self.node("Clip", x, self.constant(0), self.constant(255)))

    def samples(self, rows: int, rng: np.random.Generator) -> Iterator[tuple[Feeds, Tensor]]:
        channels, height, width = self.data.input_shape
        for size in ((height, width), (2 * height + 5, width - 3)):
            values = rng.random((rows, channels, *size), np.float32)
            black, white = self.data.window or (0, 256)
            x = (black + values * (white - black)).astype("f4" if self.data.window else "u1")
            yield {"images": x}, self.expected(x)

    def expected(self, images: NDArray[Any]) -> Tensor:
        """Return what the file should give for these images."""
        return self.model.predict(images)


class MaskInputs(ImageInputs):
    """Takes images, and gives masks and each class's probabilities at the images' own size."""

    def run(self, batch: Tensor) -> Tensor:
        logits: Tensor = self.model(batch)
        return logits

    def outputs(self, result: str, shape: Shape) -> dict[str, tuple[str, Shape]]:
        node = self.node
        sizes = node(
            "Concat", node("Shape", result, end=2), node("Shape", "images", start=2), axis=0
        )
        logits = node("Resize", result, "", "", sizes, mode="linear")
        return {
            OUTPUT: (node("ArgMax", logits, axis=1, keepdims=0), ("height", "width")),
            "probabilities": (node("Softmax", logits, axis=1), (shape[0], "height", "width")),
        }

    @torch.no_grad()
    def expected(self, images: NDArray[Any]) -> Tensor:
        logits = self.model(self.model.read(images))
        return nn.functional.interpolate(logits, images.shape[2:], mode="bilinear").softmax(1)
