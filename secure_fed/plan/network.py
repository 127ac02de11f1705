"""The names and shapes of a network's tensors, worked out without building it.

`plan` and `audit` need them, and must not load torch. A test holds them to the real modules.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from secure_fed.study.keys.backbones import (
    DINOV2,
    FIXED,
    FIXED_WIDTHS,
    PATCH,
    RESNETS,
    STAGES,
    frozen_stages,
)
from secure_fed.study.keys.data_keys import Data
from secure_fed.study.keys.settings import Model

Shapes = tuple[tuple[str, tuple[int, ...]], ...]

# name -> each convolution's channels, their kernel's side, and how many are followed by pooling
CONVOLUTIONS = {
    "cnn": ((24, 48, 64), 3, 3),
    "conv4": ((64, 64, 64, 64), 3, 4),
    "digit5": ((64, 64, 128), 5, 2),
}
_BLOCKS = {"resnet18": (2, 2, 2, 2), "resnet50": (3, 4, 6, 3), "resnet101": (3, 4, 23, 3)}


@dataclass(frozen=True)
class NetworkShapes:
    """The extractor's tensors that sites train, and the number of features that it gives."""

    parameters: Shapes
    statistics: Shapes  # buffers of real numbers, such as running means
    width: int
    front_bytes: int = 0  # of the frozen front, which travels only with the final model


class _Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: Literal["parameter", "statistic"] = "parameter"


def shapes_of(data: Data, model: Model) -> NetworkShapes:
    """Of a built-in network."""
    front: list[_Tensor] = []
    if model.name in RESNETS:
        front, trained, width = _resnet(model)
    elif model.name in FIXED:
        front = _dinov2(data.image_size) if model.name == DINOV2 else []
        trained, width = [], FIXED_WIDTHS.get(model.name) or math.prod(data.input_shape)
    else:
        trained, width = _small(data, model)
    return NetworkShapes(
        tuple((t.name, t.shape) for t in trained if t.kind == "parameter"),
        tuple((t.name, t.shape) for t in trained if t.kind == "statistic"),
        width,
        4 * sum(math.prod(t.shape) for t in front),
    )


def _small(data: Data, model: Model) -> tuple[list[_Tensor], int]:
    width = model.width or 0
    if model.name == "mlp":
        return [*_dense(math.prod(data.input_shape), width)], width
    widths, kernel, pools = CONVOLUTIONS[model.name]
    tensors, channels, side = [], int(data.channels), data.image_size // 2**pools
    for number, out in enumerate(widths, 1):
        tensors.append(_Tensor(f"conv{number}.weight", (out, channels, kernel, kernel)))
        tensors += _norm(f"norm{number}", model.norm, out)
        channels = out
    if model.name == "conv4":
        return tensors, channels * side**2
    if model.name == "digit5":
        tensors += _dense(channels * min(8, side) ** 2, width * 3 // 2, "0")
        return [*tensors, *_dense(width * 3 // 2, width)], width
    return [*tensors, *_dense(channels * min(4, side) ** 2, width)], width


def _dense(inputs: int, width: int, suffix: str = "") -> Iterator[_Tensor]:
    yield _Tensor(f"dense{suffix}.weight", (width, inputs))
    yield _Tensor(f"dense{suffix}.bias", (width,))
    yield from _norm(f"norm{suffix}", "layer", width)


def _norm(name: str, kind: str | None, channels: int) -> Iterator[_Tensor]:
    if kind == "group-hbin":
        yield _Tensor(f"{name}.learned.values", (2 * channels + 4,))
        return
    if kind == "fixed":
        yield from (
            _Tensor(f"{name}.{t}", (channels, 1, 1), "statistic") for t in ("scale", "shift")
        )
        return
    yield from (_Tensor(f"{name}.{t}", (channels,)) for t in ("weight", "bias"))
    if kind == "hbin":
        yield from (_Tensor(f"{name}.{t}_mix", (2,)) for t in ("mean", "var"))
    if kind in ("hbin", "batch"):
        yield from (
            _Tensor(f"{name}.running_{t}", (channels,), "statistic") for t in ("mean", "var")
        )


def _dinov2(image_size: int) -> list[_Tensor]:
    """Only their sizes matter, so a part's tensors stand as one."""
    width, blocks = FIXED_WIDTHS[DINOV2], 12
    return [
        *_norm("standardise", "fixed", 3),
        _Tensor("patches", (width, 3 * PATCH**2 + 1)),
        _Tensor("class token and positions", ((image_size // PATCH) ** 2 + 2, width)),
        _Tensor("blocks", (blocks, 12 * width + 15, width)),
        *_norm("norm", "layer", width),
    ]


def _resnet(model: Model) -> tuple[list[_Tensor], list[_Tensor], int]:
    front, frozen = [*_norm("standardise", "fixed", 3)], frozen_stages(model.freeze)
    trained: list[_Tensor] = []
    for stage in STAGES:
        norm = "hbin" if stage in (model.hbin_stages or ()) else "batch"
        norm = "fixed" if stage in frozen or model.norm == "fixed" else norm
        for convolution, after, shape in _convolutions(model.name, stage):
            tensors = front if stage in frozen else trained
            tensors.append(_Tensor(f"{stage}.{convolution}.weight", shape))
            tensors += _norm(f"{stage}.{after}", norm, shape[0])
    return front, trained, 512 if model.name == "resnet18" else 2048


def _convolutions(name: str, stage: str) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Each convolution of a stage, in torchvision's order: its name, its norm's, and its shape."""
    if stage == "stem":
        yield "conv1", "bn1", (64, 3, 7, 7)
        return
    number, is_basic = STAGES.index(stage) - 1, name == "resnet18"
    inner = 64 * 2**number
    out = inner if is_basic else 4 * inner
    layers = [(inner, 3), (out, 3)] if is_basic else [(inner, 1), (inner, 3), (out, 1)]
    for block in range(_BLOCKS[name][number]):
        channels = entering = out if block else out // 2 if number else 64
        for index, (width, kernel) in enumerate(layers, 1):
            yield f"{block}.conv{index}", f"{block}.bn{index}", (width, channels, kernel, kernel)
            channels = width
        if entering != out:
            yield f"{block}.downsample.0", f"{block}.downsample.1", (out, entering, 1, 1)
