"""The names and shapes of a built-in network's tensors, found without torch.

`plan` and `audit` need them. A small network is declared once, as the `Layer`s from which
`learning/networks.py` also builds it. The shapes of norms and of pretrained backbones come from
`measured_shapes.json`, which `python -m tests.plan.measured_shapes` writes from the real modules.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from secure_fed.plan.signal_network import DescriptorSizes, stages_for
from secure_fed.plan.text_network import adapter_shapes, frozen_bytes
from secure_fed.plan.unet import convolutions
from secure_fed.study.keys.backbones import (
    CNN1D,
    DINOV2,
    FIXED,
    FIXED_WIDTHS,
    PATCH,
    RESNETS,
    UNET,
    frozen_stages,
)
from secure_fed.study.keys.data_keys import Data
from secure_fed.study.keys.settings import ModelKeys

Shapes = tuple[tuple[str, tuple[int, ...]], ...]

MEASURED_SHAPES = Path(__file__).with_name("measured_shapes.json")

# name -> each convolution's channels, their kernel's side, how many are followed by pooling, and
# the longest side of the last feature map that the dense layers take
_CONVOLUTIONS = {
    "cnn": ((24, 48, 64), 3, 3, 4),
    "conv4": ((64, 64, 64, 64), 3, 4, None),
    "digit5": ((64, 64, 128), 5, 2, 8),
}


@dataclass(frozen=True)
class NetworkShapes:
    """The extractor's tensors that sites train, and the number of features that it gives."""

    parameters: Shapes
    statistics: Shapes  # buffers of real numbers, such as running means
    width: int
    front_bytes: int = 0  # of all that is frozen, which travels only with the final model
    frozen: Shapes = ()  # the frozen tensors that lie among the trained ones of a user's network
    frozen_sha256: str | None = None  # of all that is frozen in a user's network


class Layer(NamedTuple):
    """One layer of a network. `sizes` is its weight's shape, or else its channels or side."""

    name: str
    kind: str  # a key of `LAYERS` in `learning/networks.py`
    sizes: tuple[int, ...] = ()


class _Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: Literal["parameter", "statistic"] = "parameter"


def small_network(data: Data, model: ModelKeys) -> tuple[list[Layer], int]:
    """Return the layers of a network that is not pretrained, and its number of features."""
    shape, width = data.input_shape, model.width or 0
    if model.name == "mlp":
        flatten = [Layer("flatten", "flatten")] if len(shape) > 1 else []
        return [*flatten, *_dense(math.prod(shape), width)], width
    if model.name == CNN1D:
        return [*_along_time(*shape, norm=str(model.norm), width=width)], width
    if model.name == UNET:
        return [*_of_unet(data.channels, width, str(model.norm))], width
    widths, kernel, pools, longest = _CONVOLUTIONS[model.name]
    layers, channels, side = [], int(data.channels), data.image_size // 2**pools
    for number, out in enumerate(widths, 1):
        layers.append(Layer(f"conv{number}", "conv", (out, channels, kernel, kernel)))
        if number <= pools:
            layers.append(Layer(f"pool{number}", "pool"))
        layers += Layer(f"norm{number}", str(model.norm), (out,)), Layer(f"relu{number}", "relu")
        channels = out
    if longest and side > longest:
        layers.append(Layer("shrink", "shrink", (side := longest,)))
    layers, features = [*layers, Layer("flatten", "flatten")], channels * side**2
    if model.name == "conv4":
        return layers, features
    if model.name == "digit5":
        layers, features = [*layers, *_dense(features, width * 3 // 2, "0")], width * 3 // 2
    return [*layers, *_dense(features, width)], width


def _along_time(channels: int, steps: int, *, norm: str, width: int) -> Iterator[Layer]:
    """Yield the layers of `cnn1d`."""
    into = 2 * channels + 1
    yield Layer("descriptors", "descriptors", (channels, steps))
    yield Layer("input", "level-and-detail")
    for number, (out, length) in enumerate(stages_for(steps), 1):
        yield Layer(f"conv{number}", "conv1d", (out, into, 1, length))
        yield from (Layer(f"norm{number}", norm, (out,)), Layer(f"relu{number}", "relu"))
        into = out
    yield Layer("pool", "mean-and-peak")
    yield from _dense(2 * into + DescriptorSizes(channels, steps).total, width)


def _of_unet(channels: int, width: int, first_norm: str) -> Iterator[Layer]:
    for name, shape, norm in convolutions(channels, width, first_norm):
        yield Layer(name, "conv", shape)
        if norm:
            yield Layer(f"{name}_norm", norm, shape[:1])


def _dense(inputs: int, width: int, suffix: str = "") -> Iterator[Layer]:
    yield Layer(f"dense{suffix}", "dense", (width, inputs))
    yield Layer(f"norm{suffix}", "dense-norm", (width,))
    yield Layer(f"relu{suffix}", "relu")


def shapes_of(data: Data, model: ModelKeys) -> NetworkShapes:
    """Return the shapes of a built-in network."""
    if keys := model.encoder:
        adapters = tuple(adapter_shapes(keys, model.lora_rank))
        return NetworkShapes(adapters, (), keys.width, frozen_bytes(keys))
    trained: list[Layer] = []
    front_values = 0
    if model.name in RESNETS:
        front, trained, width = _resnet(model)
        front_values = sum(math.prod(t.shape) for layer in front for t in _tensors(layer))
    elif model.name in FIXED:
        width = FIXED_WIDTHS.get(model.name) or math.prod(data.input_shape)
        if model.name == DINOV2:
            per_patch, rest = _measured()[DINOV2]
            front_values = per_patch * (data.image_size // PATCH) ** 2 + rest
    else:
        trained, width = small_network(data, model)
    tensors = [tensor for layer in trained for tensor in _tensors(layer)]
    return NetworkShapes(
        tuple((t.name, t.shape) for t in tensors if t.kind == "parameter"),
        tuple((t.name, t.shape) for t in tensors if t.kind == "statistic"),
        width,
        4 * front_values,
    )


def _resnet(model: ModelKeys) -> tuple[list[Layer], list[Layer], int]:
    """Return the frozen layers that have tensors, the trained ones, and the number of features."""
    front, trained = [Layer("standardise", "fixed", (3,))], list[Layer]()
    frozen = frozen_stages(model.freeze)
    for convolution, after, shape in _measured()[model.name]:
        stage = convolution.partition(".")[0]
        norm = "hbin" if stage in (model.hbin_stages or ()) else "batch"
        norm = "fixed" if stage in frozen or model.norm == "fixed" else norm
        layers = front if stage in frozen else trained
        layers += Layer(convolution, "conv", tuple(shape)), Layer(after, norm, (shape[0],))
    return front, trained, (trained or front)[-1].sizes[0]


def _tensors(layer: Layer) -> Iterator[_Tensor]:
    if layer.kind in ("conv", "conv1d", "dense"):
        yield _Tensor(f"{layer.name}.weight", layer.sizes)
    if layer.kind == "dense":
        yield _Tensor(f"{layer.name}.bias", layer.sizes[:1])
    for name, kind, axes in _measured()["norms"].get(layer.kind, ()):
        shape = tuple(per_channel * layer.sizes[0] + rest for per_channel, rest in axes)
        yield _Tensor(f"{layer.name}.{name}", shape, kind)


@cache
def _measured() -> Any:
    return json.loads(MEASURED_SHAPES.read_text())
