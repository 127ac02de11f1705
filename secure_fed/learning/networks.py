"""The feature extractor that a study names."""

import copy
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor, nn

from secure_fed import plugins
from secure_fed.errors import InputError
from secure_fed.learning.colours import ColourAndGrey, MeanOfViews
from secure_fed.learning.dinov2 import Dinov2
from secure_fed.learning.embeddings import take_float_indices
from secure_fed.learning.hbin import GroupHybridNorm, HybridNorm
from secure_fed.learning.heads import Standardised
from secure_fed.learning.hog import Hog
from secure_fed.learning.pretrained import pretrained_weights
from secure_fed.learning.resnets import build_resnet
from secure_fed.plan.network import CONVOLUTIONS, NetworkShapes, Shapes
from secure_fed.study.keys.backbones import (
    DINOV2,
    FIXED,
    FIXED_LENGTH,
    FIXED_WIDTHS,
    LINEAR,
    RESNETS,
)
from secure_fed.study.keys.data_keys import Data
from secure_fed.study.keys.settings import Model

_NORMS: dict[str | None, Callable[[int], nn.Module]] = {
    "hbin": HybridNorm,
    "group-hbin": GroupHybridNorm,
    "batch": nn.BatchNorm2d,
    "layer": lambda channels: nn.GroupNorm(1, channels),
}


@dataclass(frozen=True)
class Network:
    """Rows pass `front`, which never changes and is in no sum, and then `trained`."""

    front: nn.Module
    trained: nn.Module
    width: int


class _MaxPool(nn.Module):
    """2×2. With no gradient to route, it spares a CPU the search for each maximum's place."""

    def forward(self, h: Tensor) -> Tensor:
        if torch.is_grad_enabled() or h.shape[2] % 2 or h.shape[3] % 2:
            return nn.functional.max_pool2d(h, 2)
        h = torch.maximum(h[:, :, ::2], h[:, :, 1::2])
        return torch.maximum(h[..., ::2], h[..., 1::2])


class _FixedLength(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return FIXED_LENGTH * nn.functional.normalize(features.float())


def build_network(data: Data, model: Model, *, pretrained: bool = False) -> Network:
    front: nn.Module = nn.Identity()
    if model.name in RESNETS:
        front, trained = build_resnet(model, pretrained=pretrained)
        width = 512 if model.name == "resnet18" else 2048
    elif model.name in FIXED:
        front, trained = _fixed_front(data, model, pretrained=pretrained), nn.Sequential()
        width = FIXED_WIDTHS.get(model.name) or math.prod(data.input_shape)
    elif model.extractor:
        trained, width = _users_module(model.extractor, data)
        if model.freeze == "all":
            front, trained = trained, nn.Sequential(OrderedDict(norm=Standardised()))
    else:
        layers, width = _small_network(data, model)
        trained = nn.Sequential(OrderedDict(layers))
    return Network(front.eval().requires_grad_(False), trained, width)


def blueprint(data: Data, model: Model) -> Network:
    """A shared copy, good for its names and shapes alone."""
    return _blueprint(data.model_dump_json(), model.model_dump_json())


def measure(data: Data, model: Model) -> NetworkShapes:
    """The shapes of any network, a user's included, found by building it."""
    network = blueprint(data, model)
    module, stored = network.trained, network.trained.state_dict()

    def shapes(named: Iterable[tuple[str, Tensor]]) -> Shapes:
        return tuple((k, tuple(v.shape)) for k, v in named if k in stored and v.is_floating_point())

    return NetworkShapes(
        shapes(module.named_parameters(remove_duplicate=False)),
        shapes(module.named_buffers(remove_duplicate=False)),
        network.width,
        sum(value.nbytes for value in network.front.state_dict().values()),
    )


@lru_cache(maxsize=4)
def _blueprint(data_json: str, model_json: str) -> Network:
    data, model = Data.model_validate_json(data_json), Model.model_validate_json(model_json)
    with torch.random.fork_rng(devices=[]), torch.device("cpu" if model.extractor else "meta"):
        return build_network(data, model)


def _fixed_front(data: Data, model: Model, *, pretrained: bool) -> nn.Module:
    if model.name == LINEAR:
        return nn.Flatten()
    weights = pretrained_weights(model) if pretrained and model.sha256 else None
    features = Dinov2(data.image_size, weights) if model.name == DINOV2 else Hog()
    layers: dict[str, nn.Module] = {"features": features}
    if model.name == DINOV2 and model.colour == "muted":
        layers = {"views": ColourAndGrey(), **layers, "mean": MeanOfViews()}
    return nn.Sequential(OrderedDict(layers, length=_FixedLength()))


def _small_network(data: Data, model: Model) -> tuple[dict[str, nn.Module], int]:
    shape, width = data.input_shape, model.width or 0
    if model.name == "mlp":
        flatten: dict[str, nn.Module] = {"flatten": nn.Flatten()} if len(shape) > 1 else {}
        dense = _dense(math.prod(shape), width)
        dense["dense"].get_parameter("weight").detach().mul_(model.initial_scale or 1)
        return flatten | dense, width
    layers = _convolutions(data, model)
    if model.name == "conv4":
        return layers | {"flatten": nn.Flatten()}, 64 * (data.image_size // 16) ** 2
    if model.name == "digit5":
        layers |= _flattened(data.image_size // 4, 8)
        layers |= _dense(128 * min(8, data.image_size // 4) ** 2, width * 3 // 2, "0")
        return layers | _dense(width * 3 // 2, width), width
    layers |= _flattened(data.image_size // 8, 4)
    return layers | _dense(64 * min(4, data.image_size // 8) ** 2, width), width


def _convolutions(data: Data, model: Model) -> dict[str, nn.Module]:
    widths, kernel, pools = CONVOLUTIONS[model.name]
    layers: dict[str, nn.Module] = {}
    channels: int = data.channels
    for number, width in enumerate(widths, 1):
        layers[f"conv{number}"] = nn.Conv2d(channels, width, kernel, 1, kernel // 2, bias=False)
        if number <= pools:
            layers[f"pool{number}"] = _MaxPool()
        layers[f"norm{number}"] = _NORMS[model.norm](width)
        layers[f"relu{number}"] = nn.ReLU()
        channels = width
    return layers


def _flattened(side: int, most: int) -> dict[str, nn.Module]:
    shrink: dict[str, nn.Module] = {"shrink": nn.AdaptiveAvgPool2d(most)} if side > most else {}
    return shrink | {"flatten": nn.Flatten()}


def _dense(inputs: int, width: int, suffix: str = "") -> dict[str, nn.Module]:
    layers = {"dense": nn.Linear(inputs, width), "norm": nn.LayerNorm(width), "relu": nn.ReLU()}
    return {name + suffix: layer for name, layer in layers.items()}


def _users_module(name: str, data: Data) -> tuple[nn.Module, int]:
    """A fresh copy, and the number of features that it gives."""
    given, x = plugins.find(name, "model.extractor"), torch.zeros(2, *data.input_shape)
    try:
        module = copy.deepcopy(given) if isinstance(given, nn.Module) else given()
        if not isinstance(module, nn.Module):
            raise TypeError(f"it gives a {type(module).__name__}")
        take_float_indices(module)
        with torch.no_grad():
            features = module.cpu().eval()(x)
    except Exception as error:
        raise InputError(
            f"model.extractor {name} fails on a batch of shape {tuple(x.shape)} ({error}); give a "
            "torch.nn.Module for such rows, or a function of no arguments that makes one"
        ) from error
    if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != len(x):
        raise InputError(
            f"model.extractor {name} does not give one vector for each row; make it return "
            "(rows, features), for instance by ending it with nn.Flatten()"
        )
    return module.train(), features.shape[1]
