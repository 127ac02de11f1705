"""The feature extractor that a study names."""

import copy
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
from secure_fed.plan.network import NetworkShapes, Shapes, shapes_of, small_network
from secure_fed.study.keys.backbones import DINOV2, FIXED, FIXED_LENGTH, LINEAR, RESNETS
from secure_fed.study.keys.data_keys import Data
from secure_fed.study.keys.settings import ModelKeys


@dataclass(frozen=True)
class Network:
    """A feature extractor: a frozen `front`, which is in no sum, and then a `trained` part."""

    front: nn.Module
    trained: nn.Module
    width: int


class _MaxPool(nn.Module):
    """2×2 max pooling, which is quicker on a CPU when no gradient is needed."""

    def forward(self, h: Tensor) -> Tensor:
        if torch.is_grad_enabled() or h.shape[2] % 2 or h.shape[3] % 2:
            return nn.functional.max_pool2d(h, 2)
        h = torch.maximum(h[:, :, ::2], h[:, :, 1::2])
        return torch.maximum(h[..., ::2], h[..., 1::2])


class _FixedLength(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return FIXED_LENGTH * nn.functional.normalize(features.float())


# Each kind of `Layer`, as a function of its sizes.
LAYERS: dict[str, Callable[..., nn.Module]] = {
    "conv": lambda out, into, side, _: nn.Conv2d(into, out, side, 1, side // 2, bias=False),
    "dense": lambda out, into: nn.Linear(into, out),
    "dense-norm": nn.LayerNorm,
    "hbin": HybridNorm,
    "group-hbin": GroupHybridNorm,
    "batch": nn.BatchNorm2d,
    "layer": lambda channels: nn.GroupNorm(1, channels),
    "pool": _MaxPool,
    "shrink": nn.AdaptiveAvgPool2d,
    "flatten": nn.Flatten,
    "relu": nn.ReLU,
}


def build_network(data: Data, model: ModelKeys, *, pretrained: bool = False) -> Network:
    front: nn.Module = nn.Identity()
    if model.name in RESNETS:
        front, trained = build_resnet(model, pretrained=pretrained)
        width = shapes_of(data, model).width
    elif model.name in FIXED:
        front, trained = _fixed_front(data, model, pretrained=pretrained), nn.Sequential()
        width = shapes_of(data, model).width
    elif model.extractor:
        trained, width = _users_module(model.extractor, data)
        if model.freeze == "all":
            front, trained = trained, nn.Sequential(OrderedDict(norm=Standardised()))
    else:
        layers, width = small_network(data, model)
        trained = nn.Sequential(OrderedDict((n, LAYERS[kind](*sizes)) for n, kind, sizes in layers))
        if model.initial_scale:  # only `mlp` takes it
            trained.get_parameter("dense.weight").detach().mul_(model.initial_scale)
    return Network(front.eval().requires_grad_(False), trained, width)


def blueprint(data: Data, model: ModelKeys) -> Network:
    """Return a cached copy of the network, to be used only for its names and shapes."""
    return _blueprint(data.model_dump_json(), model.model_dump_json())


def measure(data: Data, model: ModelKeys) -> NetworkShapes:
    """Return the shapes of any network, including a user's, by building it."""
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
    data, model = Data.model_validate_json(data_json), ModelKeys.model_validate_json(model_json)
    with torch.random.fork_rng(devices=[]), torch.device("cpu" if model.extractor else "meta"):
        return build_network(data, model)


def _fixed_front(data: Data, model: ModelKeys, *, pretrained: bool) -> nn.Module:
    if model.name == LINEAR:
        return nn.Flatten()
    weights = pretrained_weights(model) if pretrained and model.sha256 else None
    features = Dinov2(data.image_size, weights) if model.name == DINOV2 else Hog()
    layers: dict[str, nn.Module] = {"features": features}
    if model.name == DINOV2 and model.colour == "muted":
        layers = {"views": ColourAndGrey(), **layers, "mean": MeanOfViews()}
    return nn.Sequential(OrderedDict(layers, length=_FixedLength()))


def _users_module(name: str, data: Data) -> tuple[nn.Module, int]:
    """Return a fresh copy of the user's network, and the number of features that it gives."""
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
