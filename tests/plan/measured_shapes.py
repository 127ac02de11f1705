"""Measures the real modules. Run it to rewrite `secure_fed/plan/measured_shapes.json`."""

import json

import torch
from torch import nn

from secure_fed.learning.dinov2 import Dinov2
from secure_fed.learning.networks import LAYERS
from secure_fed.learning.resnets import FixedNorm, build_resnet
from secure_fed.plan.network import MEASURED_SHAPES
from secure_fed.study.keys.backbones import DINOV2, PATCH, RESNETS
from secure_fed.study.keys.settings import ModelKeys

NORMS = {kind: LAYERS[kind] for kind in ("dense-norm", "hbin", "group-hbin", "batch", "layer")}
NORMS["fixed"] = lambda channels: FixedNorm(torch.ones(channels), torch.ones(channels))


def line(x1, y1, x2, y2):
    """The slope and the intercept of a size that grows evenly."""
    slope = (y2 - y1) // (x2 - x1)
    return [slope, y1 - slope * x1]


def norm(build):
    """Each tensor's name and kind, and its axes as lines in the number of channels."""
    small, large = build(32), build(64)
    kinds = {name: "parameter" for name, _ in small.named_parameters()}
    pairs = zip(small.state_dict().items(), large.state_dict().values(), strict=True)
    found = []
    for (name, one), other in pairs:
        axes = [line(32, a, 64, b) for a, b in zip(one.shape, other.shape, strict=True)]
        found += [[name, kinds.get(name, "statistic"), axes]] * one.is_floating_point()
    return found


def resnet(name):
    """Each convolution's name, that of the norm after it, and the shape of its weight."""
    _, net = build_resnet(ModelKeys(name=name, norm="batch", freeze="none"), pretrained=False)
    layers = [(k, m) for k, m in net.named_modules() if isinstance(m, nn.Conv2d | nn.BatchNorm2d)]
    pairs = zip(layers[::2], layers[1::2], strict=True)
    return [[k, after, list(convolution.weight.shape)] for (k, convolution), (after, _) in pairs]


def dinov2_values(side):
    return sum(value.numel() for value in Dinov2(side * PATCH, None).state_dict().values())


def measured():
    with torch.device("meta"):
        found = {"norms": {kind: norm(build) for kind, build in NORMS.items()}}
        found[DINOV2] = line(4, dinov2_values(2), 9, dinov2_values(3))  # in the number of patches
        return found | {name: resnet(name) for name in RESNETS}


if __name__ == "__main__":
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in measured().items())
    MEASURED_SHAPES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
