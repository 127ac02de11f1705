"""Hybrid batch-instance normalisation (Wu and Gong, ICCV 2021)."""

from typing import Any

import torch
from torch import Tensor, nn

_EPSILON = 1e-5
_MOMENTUM = 0.1


class _Moments(torch.autograd.Function):
    """Each image's and channel's mean and variance, with both gradients in one pass over `h`."""

    @staticmethod
    def forward(ctx: Any, h: Tensor) -> tuple[Tensor, Tensor]:
        mean = h.mean((2, 3))
        ctx.save_for_backward(h, mean)  # not h - mean: these two can be differentiated again
        centred = h - mean[..., None, None]
        return mean, centred.mul_(centred).mean((2, 3))

    @staticmethod
    def backward(ctx: Any, to_mean: Tensor, to_var: Tensor) -> Tensor:
        h, mean = ctx.saved_tensors
        pixels = h.shape[2] * h.shape[3]
        return _affine(h, 2 * to_var / pixels, (to_mean - 2 * to_var * mean) / pixels)


def _affine(h: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return (h * scale[..., None, None]).add_(shift[..., None, None])


class HybridNorm(nn.Module):
    """Normalise by a learned mix of the batch's statistics and each image's own.

    Instance statistics carry an image's style, so leaning on them removes what differs
    between domains; batch statistics keep what tells the classes apart.
    """

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int, *, keeps_statistics: bool = False) -> None:
        super().__init__()
        self._keeps_statistics = keeps_statistics  # the running ones, in training too
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.mean_mix = nn.Parameter(torch.zeros(2))  # logits of (batch, instance)
        self.var_mix = nn.Parameter(torch.zeros(2))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))

    def forward(self, h: Tensor) -> Tensor:
        h = h.to(self.weight.dtype)  # under mixed precision too: a variance needs the digits
        mean_in, var_in = _Moments.apply(h)
        if self.training and not self._keeps_statistics:
            mean_bn = mean_in.mean(0)
            # mean(σ²_in + μ²_in) - μ²_bn, in a form that rounding cannot make negative.
            var_bn = (var_in + (mean_in - mean_bn).square()).mean(0)
            with torch.no_grad():
                self.running_mean.lerp_(mean_bn, _MOMENTUM)
                self.running_var.lerp_(var_bn, _MOMENTUM)
        else:
            mean_bn, var_bn = self.running_mean, self.running_var
        mean_mix, var_mix = self.mean_mix.softmax(0), self.var_mix.softmax(0)
        mean = mean_mix[0] * mean_bn + mean_mix[1] * mean_in
        var = var_mix[0] * var_bn + var_mix[1] * var_in
        scale = self.weight * (var + _EPSILON).rsqrt()
        return _affine(h, scale, self.bias - mean * scale)


class PerRow(nn.Module):
    """Hands each row its own copy of some parameters, so that their gradients stay apart."""

    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self.values = nn.Parameter(values)

    def forward(self, h: Tensor) -> Tensor:
        return self.values.expand(h.shape[0], -1)  # `len` would fix the size of an export's batch


class GroupHybridNorm(nn.Module):
    """HBIN for DP, which uses each image's statistics over all channels in place of a batch's."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self._sizes = [channels, channels, 2, 2]  # γ, β, and the logits of the two mixes
        self.learned = PerRow(torch.cat([torch.ones(channels), torch.zeros(channels + 4)]))

    def forward(self, h: Tensor) -> Tensor:
        weight, bias, mean_mix, var_mix = torch.split(self.learned(h), self._sizes, dim=1)
        h = h.to(weight.dtype)
        mean_in, var_in = _Moments.apply(h)
        mean_gn = mean_in.mean(1, keepdim=True)
        var_gn = (var_in + (mean_in - mean_gn).square()).mean(1, keepdim=True)
        mean = torch.lerp(mean_gn, mean_in, mean_mix.softmax(1)[:, 1:])
        var = torch.lerp(var_gn, var_in, var_mix.softmax(1)[:, 1:])
        scale = weight * (var + _EPSILON).rsqrt()
        return _affine(h, scale, bias - mean * scale)
