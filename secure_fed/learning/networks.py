"""The shipped feature extractors."""

from collections import OrderedDict
from collections.abc import Callable

from torch import nn

from secure_fed.data.tables import feature_count
from secure_fed.learning.hbin import GroupHybridNorm, HybridNorm
from secure_fed.study.settings import Data, Model

_NORMS: dict[str, Callable[[int], nn.Module]] = {
    "hbin": HybridNorm,
    "group-hbin": GroupHybridNorm,
    "batch": nn.BatchNorm2d,
    "layer": lambda channels: nn.GroupNorm(1, channels),
}


def feature_width(model: Model) -> int:
    return model.width


def build_extractor(data: Data, model: Model) -> nn.Module:
    if model.name == "mlp":
        layers = _dense(feature_count(data), feature_width(model))
    else:
        layers = _convolutions(data, model.norm)
        side = min(4, data.image_size // 8)
        if data.image_size // 8 > side:
            layers["shrink"] = nn.AdaptiveAvgPool2d(side)
        layers["flatten"] = nn.Flatten()
        layers |= _dense(64 * side * side, feature_width(model))
    return nn.Sequential(OrderedDict(layers))


def _convolutions(data: Data, norm: str) -> dict[str, nn.Module]:
    layers: dict[str, nn.Module] = {}
    channels: int = data.channels
    for number, width in enumerate((24, 48, 64), 1):
        layers[f"conv{number}"] = nn.Conv2d(channels, width, 3, padding=1, bias=False)
        layers[f"pool{number}"] = nn.MaxPool2d(2)
        layers[f"norm{number}"] = _NORMS[norm](width)
        layers[f"relu{number}"] = nn.ReLU()
        channels = width
    return layers


def _dense(inputs: int, width: int) -> dict[str, nn.Module]:
    return {"dense": nn.Linear(inputs, width), "norm": nn.LayerNorm(width), "relu": nn.ReLU()}
