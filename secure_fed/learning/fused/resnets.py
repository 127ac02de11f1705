"""The frozen form of a ResNet, with each normalisation folded into the convolution before it."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from secure_fed.learning.fused.layers import FusedConvolution
from secure_fed.learning.resnets import FixedNorm
from secure_fed.study.keys.backbones import STAGES

_PIXELS_IN_A_PASS = 2**18  # for each thread; the activations of more would not fit in its cache


def _folded(layer: nn.Conv2d, norm: FixedNorm) -> tuple[Tensor, Tensor]:
    """Return the weight and the bias of one convolution that does what these two layers do."""
    return layer.weight * norm.scale[:, None], norm.shift.flatten()


class _ResidualBlock(nn.Module):
    """One of torchvision's blocks, of two convolutions or of three."""

    def __init__(self, block: Any, dtype: torch.dtype) -> None:
        super().__init__()

        def fused(layer: nn.Conv2d, norm: FixedNorm) -> FusedConvolution:
            return FusedConvolution(*_folded(layer, norm), layer.stride[0], dtype)

        pairs = [(block.conv1, block.bn1), (block.conv2, block.bn2)]
        pairs += [(block.conv3, block.bn3)] if hasattr(block, "conv3") else []
        self.first = nn.Sequential(*(fused(*pair) for pair in pairs[:-1]))
        self.last = fused(*pairs[-1])
        self.shortcut = None if block.downsample is None else fused(*block.downsample)

    def forward(self, h: Tensor) -> Tensor:
        residual = h if self.shortcut is None else self.shortcut(h, relu=False)
        found: Tensor = self.last(self.first(h), plus=residual)
        return found


class FusedResNet(nn.Module):
    """Computes what the front of `build_resnet` does, when all its stages are frozen."""

    def __init__(self, front: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.standardise, self.pool, self._dtype = front.standardise, front.stem.maxpool, dtype
        self.stem, folded = copy.deepcopy(front.stem.conv1), _folded(*front.stem[:2])
        self.stem.weight, self.stem.bias = (nn.Parameter(each.to(dtype), False) for each in folded)
        blocks = (block for name in STAGES[1:] for block in getattr(front, name))
        self.blocks = nn.Sequential(*(_ResidualBlock(block, dtype) for block in blocks))

    def forward(self, x: Tensor) -> Tensor:
        size = max(1, torch.get_num_threads() * _PIXELS_IN_A_PASS // x.shape[2:].numel())
        return torch.cat([*map(self._features, x.tensor_split(-(-len(x) // size)))])

    def _features(self, x: Tensor) -> Tensor:
        h = self.standardise(x).to(self._dtype).contiguous(memory_format=torch.channels_last)
        h = self.blocks(self.pool(self.stem(h)).relu_())  # in this order, ReLU has less to do
        features: Tensor = h.float().mean((2, 3))
        return features
