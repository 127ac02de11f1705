"""The feature extractor that a study names."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from secure_fed import plugins
from secure_fed.errors import InputError
from secure_fed.learning.cnn1d import (
    Cnn1d,
    LevelAndDetail,
    MeanAndPeak,
    convolution,
    descriptors_for,
)
from secure_fed.learning.colours import ColourAndGrey, MeanOfViews
from secure_fed.learning.dinov2 import Dinov2
from secure_fed.learning.embeddings import take_float_indices
from secure_fed.learning.frozen import (
    frozen_names,
    hold_frozen_layers,
    sha256_of_tensors,
)
from secure_fed.learning.hbin import GroupHybridNorm, HybridNorm
from secure_fed.learning.heads import Standardised
from secure_fed.learning.hog import Hog
from secure_fed.learning.machine import seeded
from secure_fed.learning.pretrained import pretrained_weights
from secure_fed.learning.resnets import build_resnet
from secure_fed.learning.spectra import Spectra
from secure_fed.learning.text_encoder import build_text
from secure_fed.learning.unet import UNet
from secure_fed.plan.network import NetworkShapes, Shapes, shapes_of, small_network
from secure_fed.plan.steps import EXTRACTOR
from secure_fed.plan.terms import Recipe
from secure_fed.study.keys.backbones import (
    CNN1D,
    DINOV2,
    FIXED,
    FIXED_LENGTH,
    LINEAR,
    RESNETS,
    SPECTRA,
    UNET,
)
from secure_fed.study.keys.data_keys import Data
from secure_fed.study.keys.settings import ModelKeys
from secure_fed.tasks import task_of


@dataclass(frozen=True)
class Network:
    """A feature extractor: a frozen `front`, which is in no sum, and then a `trained` part.

    Attributes:
        frozen: The names of the tensors within `trained` that never change, and are in no sum.
    """

    front: nn.Module
    trained: nn.Module
    width: int
    frozen: frozenset[str] = frozenset()

    def frozen_tensors(self) -> dict[str, Tensor]:
        """Return every tensor that is in no sum, under its name in a model's file."""
        stored = self.trained.state_dict()
        within = {EXTRACTOR + name: stored[name] for name in sorted(self.frozen)}
        return self.front.state_dict(prefix="front.") | within

    def pin(self) -> str | None:
        """Return the SHA-256 of the frozen tensors, or None if there are none."""
        return sha256_of_tensors(found) if (found := self.frozen_tensors()) else None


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
    "conv1d": convolution,
    "descriptors": descriptors_for,
    "level-and-detail": LevelAndDetail,
    "mean-and-peak": MeanAndPeak,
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

_JOINED_BY: dict[str, Callable[..., nn.Module]] = {CNN1D: Cnn1d, UNET: UNet}


def build_network(data: Data, model: ModelKeys, *, pretrained: bool = False) -> Network:
    front: nn.Module = nn.Identity()
    frozen = frozenset[str]()
    if model.name in RESNETS:
        front, trained = build_resnet(model, pretrained=pretrained)
        width = shapes_of(data, model).width
    elif model.name in FIXED:
        front, trained = _fixed_front(data, model, pretrained=pretrained), nn.Sequential()
        width = shapes_of(data, model).width
    elif model.encoder:
        front, trained = build_text(data, model, pretrained=pretrained)
        width, stored = model.encoder.width, trained.state_dict(keep_vars=True)
        frozen = frozenset(name for name, value in stored.items() if not value.requires_grad)
    elif model.extractor:
        trained, width = _users_module(model.extractor, data)
        if model.freeze == "all":
            front, trained = trained, nn.Sequential(OrderedDict(norm=Standardised()))
        else:
            hold_frozen_layers(trained)
            frozen = frozen_names(trained, data.input_shape)
    else:
        layers, width = small_network(data, model)
        in_order = _JOINED_BY.get(model.name, nn.Sequential)
        trained = in_order(OrderedDict((n, LAYERS[kind](*sizes)) for n, kind, sizes in layers))
        if model.initial_scale:  # only `mlp` takes it
            trained.get_parameter("dense.weight").detach().mul_(model.initial_scale)
    return Network(front.eval().requires_grad_(False), trained, width, frozen)


@contextmanager
def first_draws(seed: int) -> Iterator[None]:
    """While it lasts, torch draws the random numbers from which a study's first model follows."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.set_state(seeded(seed, "initial model").get_state())
        yield


def frozen_tensors(recipe: Recipe) -> dict[str, Tensor]:
    """Return the tensors that no sum changes, from a network that is newly built for them."""
    with first_draws(recipe.seed):
        return build_network(recipe.data, recipe.model, pretrained=True).frozen_tensors()


def blueprint(data: Data, model: ModelKeys, seed: int = 0) -> Network:
    """Return a user's network as a run with this seed builds it, or another's names and shapes."""
    with first_draws(seed), torch.device("cpu" if model.extractor else "meta"):
        return build_network(data, model)


def measure(data: Data, model: ModelKeys, seed: int = 0) -> NetworkShapes:
    """Return the shapes of any network by building it, and the pin of a user's frozen tensors."""
    network = blueprint(data, model, seed)
    module, stored = network.trained, network.trained.state_dict()

    def shapes(named: Iterable[tuple[str, Tensor]]) -> Shapes:
        summed = stored.keys() - network.frozen
        return tuple((k, tuple(v.shape)) for k, v in named if k in summed and v.is_floating_point())

    frozen = network.frozen_tensors().values()
    return NetworkShapes(
        shapes(module.named_parameters(remove_duplicate=False)),
        shapes(module.named_buffers(remove_duplicate=False)),
        network.width,
        sum(value.numel() * value.element_size() for value in frozen),
        tuple((name, tuple(stored[name].shape)) for name in sorted(network.frozen)),
        network.pin() if model.extractor else None,
    )


def _fixed_front(data: Data, model: ModelKeys, *, pretrained: bool) -> nn.Module:
    if model.name == LINEAR:
        return nn.Flatten()
    if model.name == SPECTRA:
        return nn.Sequential(Spectra(*data.input_shape), _FixedLength())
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
    if task_of(data).has_masks:
        if not isinstance(features, Tensor) or features.shape[:1] + features.shape[2:] != (
            2,
            *x.shape[2:],
        ):
            raise InputError(
                f"model.extractor {name} does not give one vector for each pixel; make it return "
                "(images, features, height, width), at the size of its input"
            )
    elif not isinstance(features, Tensor) or features.ndim != 2 or len(features) != len(x):
        raise InputError(
            f"model.extractor {name} does not give one vector for each row; make it return "
            "(rows, features), for instance by ending it with nn.Flatten()"
        )
    return module.train(), features.shape[1]
