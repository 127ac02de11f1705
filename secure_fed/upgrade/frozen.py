"""Frozen backbones of format 1, which were followed by a layer norm that the sites trained."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from secure_fed.plan.network import NetworkShapes
from secure_fed.plan.steps import EXTRACTOR
from secure_fed.study.keys.backbones import FIXED_LENGTH, RESNETS
from secure_fed.study.keys.settings import ModelKeys

if TYPE_CHECKING:
    from torch import Tensor

_NORM = "norm.weight", "norm.bias"


def with_trained_norm(shapes: NetworkShapes, model: ModelKeys) -> NetworkShapes:
    """Return the shapes that a built-in network had in format 1, given today's."""
    if model.name not in RESNETS or model.freeze != "all":
        return shapes
    return replace(shapes, parameters=tuple((name, (shapes.width,)) for name in _NORM))


def with_norm_in_head(tensors: dict[str, "Tensor"], model: ModelKeys) -> dict[str, "Tensor"]:
    """Return a model's tensors, with any such layer's scale and shift folded into the head."""
    names = [EXTRACTOR + name for name in _NORM]
    if model.freeze != "all" or not {*names, "head.weight", "head.bias"} <= tensors.keys():
        return tensors
    (scale, shift), weight = (tensors[name] for name in names), tensors["head.weight"]
    return {name: value for name, value in tensors.items() if name not in names} | {
        "head.weight": weight * scale * (math.sqrt(len(scale)) / FIXED_LENGTH),
        "head.bias": tensors["head.bias"] + weight @ shift,
    }
