"""Choose the form and the number type in which a frozen pretrained encoder runs.

A fused form does the same arithmetic on each row as the plain one, and shares no scale or statistic
between the rows of a batch. Model files, `predict` and `export` always use the plain form.
"""

import torch
from torch import nn

from secure_fed.learning.dinov2 import Dinov2
from secure_fed.learning.fused.layers import can_fuse
from secure_fed.learning.fused.resnets import FusedResNet
from secure_fed.learning.fused.transformers import FusedBert, FusedDinov2
from secure_fed.learning.machine import emulates_bfloat16
from secure_fed.learning.text_encoder import TextEncoder
from secure_fed.plan.terms import Recipe
from secure_fed.study.keys.backbones import DINOV2_SHA256, RESNETS, STAGES
from secure_fed.study.keys.encoders import E5_SHA256

# The weights whose accuracy in bfloat16 `benchmarks.encoders` has measured
MEASURED_IN_BFLOAT16 = {DINOV2_SHA256, E5_SHA256, RESNETS["resnet18"], RESNETS["resnet50"]}


def has_frozen_encoder(recipe: Recipe) -> bool:
    """Return whether the network is wholly frozen, and its pinned weights decide its features."""
    model = recipe.model
    return model.freeze == "all" and model.sha256 is not None and not model.extractor


def fused_type(recipe: Recipe, device: torch.device) -> torch.dtype | None:
    """Return the number type of the encoder's fused form, or None if the plain form is to run."""
    if device.type != "cpu" or recipe.precision == "full" or not has_frozen_encoder(recipe):
        return None
    if recipe.precision == "mixed":
        return torch.bfloat16 if can_fuse(torch.bfloat16) else None
    is_suited = recipe.model.sha256 in MEASURED_IN_BFLOAT16 and not emulates_bfloat16(device)
    wanted = [torch.bfloat16, torch.float32] if is_suited else [torch.float32]
    return next(filter(can_fuse, wanted), None)


@torch.no_grad()
def fused(front: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Return a frozen front in its fused form, where it has one. The front itself is used up."""
    parts = dict(front.named_children())
    if STAGES[-1] in parts:
        return nn.Sequential(FusedResNet(front, dtype)).eval()
    for name, part in parts.items():
        if isinstance(part, Dinov2):
            setattr(front, name, FusedDinov2(part, dtype))
        elif isinstance(part, TextEncoder) and FusedBert.can_replace(part.network):
            part.network = FusedBert(part.network, dtype)
    return front.eval()
