"""torchvision's ResNets, cut into a frozen front and the stages that are trained."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from secure_fed.errors import InputError
from secure_fed.learning.hbin import HybridNorm
from secure_fed.learning.heads import Standardised
from secure_fed.learning.pretrained import pretrained_weights
from secure_fed.study.keys.backbones import STAGES, frozen_stages
from secure_fed.study.keys.settings import ModelKeys

_IMAGENET_MEAN, _IMAGENET_SPREAD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_START_AS_BATCH_NORM = 3.0  # the logit of 95%: the weights were trained with batch statistics


class FixedNorm(nn.Module):
    """A constant scale and shift for each channel. One grey channel spreads over all."""

    scale: Tensor
    shift: Tensor

    def __init__(self, scale: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.register_buffer("scale", scale.detach()[:, None, None].clone())
        self.register_buffer("shift", shift.detach()[:, None, None].clone())

    def forward(self, h: Tensor) -> Tensor:
        return torch.addcmul(self.shift.to(h.dtype), h, self.scale.to(h.dtype))


class _KeptBatchNorm(nn.BatchNorm2d):
    """Trains its scale and shift, but always normalises by the statistics that it was given."""

    def forward(self, h: Tensor) -> Tensor:
        return F.batch_norm(h, self.running_mean, self.running_var, self.weight, self.bias)


def imagenet_scaling() -> FixedNorm:
    """Return a layer that maps [-1, 1] to the scale that ImageNet networks expect."""
    mean, spread = torch.tensor(_IMAGENET_MEAN), torch.tensor(_IMAGENET_SPREAD)
    return FixedNorm(0.5 / spread, (0.5 - mean) / spread)


def build_resnet(model: ModelKeys, *, pretrained: bool) -> tuple[nn.Module, nn.Module]:
    import torchvision  # it takes as long to import as torch, and other networks do without it

    net = torchvision.models.get_model(model.name)
    net.fc = nn.Identity()
    if pretrained:
        _load(net, model)
    stem = OrderedDict(conv1=net.conv1, bn1=net.bn1, relu=net.relu, maxpool=net.maxpool)
    parts = (nn.Sequential(stem), net.layer1, net.layer2, net.layer3, net.layer4)
    front: OrderedDict[str, nn.Module] = OrderedDict(standardise=imagenet_scaling())
    trained, frozen = OrderedDict[str, nn.Module](), frozen_stages(model.freeze)
    for name, stage in zip(STAGES, parts, strict=True):
        if name in frozen or model.norm == "fixed":
            _replace_norms(stage, _fixed)
        elif name in (model.hbin_stages or ()):
            _replace_norms(stage, partial(_hybrid, keeps=model.statistics == "pretrained"))
        elif model.statistics == "pretrained":
            _replace_norms(stage, _kept)
        (front if name in frozen else trained)[name] = stage
    (trained or front).update(pool=net.avgpool, flatten=nn.Flatten())
    return nn.Sequential(front), nn.Sequential(trained or OrderedDict(norm=Standardised()))


def _load(net: nn.Module, model: ModelKeys) -> None:
    weights, wanted = pretrained_weights(model), net.state_dict()
    shapes = {name: value.shape for name, value in weights.items() if not name.startswith("fc.")}
    for name in sorted(wanted.keys() | shapes.keys()):
        if name.endswith("num_batches_tracked"):
            continue
        if name not in wanted or shapes.get(name) != wanted[name].shape:
            raise InputError(
                f"the weights do not fit {model.name}, first at {name!r:.60}; set model.weights to "
                "a file with torchvision's or timm's names, or correct model.name"
            )
        wanted[name].copy_(weights[name])


def _replace_norms(module: nn.Module, convert: Callable[[nn.BatchNorm2d], nn.Module]) -> None:
    for name, child in module.named_children():
        if isinstance(child, nn.BatchNorm2d):
            setattr(module, name, convert(child))
        else:
            _replace_norms(child, convert)


def _fixed(norm: nn.BatchNorm2d) -> nn.Module:
    assert norm.running_mean is not None
    assert norm.running_var is not None
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return FixedNorm(scale, norm.bias - norm.running_mean * scale)


def _kept(norm: nn.BatchNorm2d) -> nn.Module:
    kept = _KeptBatchNorm(norm.num_features)
    kept.load_state_dict(norm.state_dict())
    return kept


def _hybrid(norm: nn.BatchNorm2d, *, keeps: bool) -> nn.Module:
    hybrid = HybridNorm(norm.num_features, keeps_statistics=keeps)
    hybrid.load_state_dict(norm.state_dict(), strict=False)
    with torch.no_grad():
        hybrid.mean_mix[0] = hybrid.var_mix[0] = 0 if keeps else _START_AS_BATCH_NORM
    return hybrid
