"""Dense and convolutional layers that oneDNN runs in one pass with the step that follows them.

Their weights are converted, and put in the order that oneDNN reads, once. These are the operators
that `torch.compile` emits for a frozen network, but calling them directly needs no compiler.
"""

from functools import cache
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from secure_fed.learning.machine import is_x86, seeded

_TYPICAL_ROWS = 808  # oneDNN chooses a layout for this many, and the layout serves any number
_TOLERANCE = 0.02  # of a trial, relative to its result; bfloat16 alone is off by about 0.003


class _PackedLayer(nn.Module):
    def __deepcopy__(self, memo: object) -> Self:
        return self  # it never changes, and torch cannot copy weights in oneDNN's order


class FusedLinear(_PackedLayer):
    """A frozen dense layer. It can also apply GELU, or add a residual, in the same pass."""

    def __init__(self, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        converted = weight.to(dtype).contiguous()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(converted, _TYPICAL_ROWS)
        self._bias = bias.to(dtype)

    def forward(self, h: Tensor, *, gelu: bool = False, plus: Tensor | None = None) -> Tensor:
        linear = torch.ops.mkldnn._linear_pointwise
        found: Tensor = (
            linear(h, self._weight, self._bias, "gelu" if gelu else "none", [], "none")
            if plus is None
            else linear.binary(h, plus, self._weight, self._bias, "add")
        )
        return found


class FusedConvolution(_PackedLayer):
    """A frozen convolution with an odd, square kernel, on images that have their channels last."""

    def __init__(self, weight: Tensor, bias: Tensor, stride: int, dtype: torch.dtype) -> None:
        super().__init__()
        geometry = [weight.shape[-1] // 2] * 2, [stride] * 2, [1, 1], 1  # padding, dilation, groups
        packed = torch.ops.mkldnn._reorder_convolution_weight(weight.to(dtype), *geometry)
        self._given = packed, bias.to(dtype), *geometry

    def forward(self, h: Tensor, *, relu: bool = True, plus: Tensor | None = None) -> Tensor:
        """Convolve, add `plus`, and apply ReLU. The result overwrites `plus`."""
        ops, last = torch.ops.mkldnn, ("relu" if relu else "none", (), "")
        found: Tensor = (
            ops._convolution_pointwise(h, *self._given, *last)
            if plus is None
            else ops._convolution_pointwise_.binary(plus, h, *self._given, "add", 1.0, *last)
        )
        return found


@cache
def can_fuse(dtype: torch.dtype) -> bool:
    """Return whether the fused layers work here. Their operators are private, so each is tried."""
    if not is_x86():
        return False
    generator, shapes = seeded(0), [(2, 32, 4, 4), (32, 32, 3, 3), (32,)]
    x, kernel, bias = (torch.randn(shape, generator=generator) / 8 for shape in shapes)
    x, weight = x.contiguous(memory_format=torch.channels_last), kernel[..., 0, 0]
    rows = x.movedim(1, -1).flatten(1, 2)
    dense, convolved = F.linear(rows, weight, bias), F.conv2d(x, kernel, bias, padding=1)
    wanted = F.gelu(dense), dense + rows, convolved.relu(), (convolved + x).relu()
    try:
        linear, convolve = (
            FusedLinear(weight, bias, dtype),
            FusedConvolution(kernel, bias, 1, dtype),
        )
        x, rows = x.to(dtype), rows.to(dtype)
        found = linear(rows, gelu=True), linear(rows, plus=rows), convolve(x)
        pairs = zip((*found, convolve(x, plus=x.clone())), wanted, strict=True)
        return all((ours - own).norm() <= _TOLERANCE * own.norm() for ours, own in pairs)
    except (AttributeError, RuntimeError, TypeError):
        return False
