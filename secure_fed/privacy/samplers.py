"""Opacus's table of per-sample gradients, with our entries for convolutions and for `PerRow`.

A sampler takes a layer, a list of its inputs and the gradient at its output. For each of the
layer's parameters, it returns one gradient for each sample of the batch. The table is a copy, so
a program that uses Opacus itself is not affected.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from secure_fed.learning.hbin import PerRow
from secure_fed.privacy.from_opacus import GradSampleModule

Samples = Mapping[Tensor, Tensor]


def row_gradients(
    layer: nn.Module, inputs: Tensor, backprops: Tensor, views: int, wanted: Tensor
) -> Samples:
    """Return the `wanted` rows' gradients for one layer. A row is `views` consecutive samples."""
    sampler = SAMPLERS[type(layer)]
    if _goes_row_by_row(layer, inputs):
        return sampler(layer, [inputs], backprops, views, wanted.tolist())
    found = sampler(layer, [inputs], backprops)
    if views > 1:
        found = {p: torch.unflatten(each, 0, (-1, views)).sum(1) for p, each in found.items()}
    return {p: each[wanted] for p, each in found.items()}


def _goes_row_by_row(layer: nn.Module, inputs: Tensor) -> bool:
    """Return True for a plain convolution on a CPU. A GPU is quicker on a whole batch."""
    if not isinstance(layer, nn.Conv2d) or not inputs.is_cpu:
        return False
    is_plain = (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
    return is_plain and layer.bias is None


def _convolution(
    layer: nn.Conv2d,
    inputs: Sequence[Tensor],
    backprops: Tensor,
    views: int = 1,
    wanted: Sequence[int] | None = None,
) -> Samples:
    """Return a convolution's gradients: by rows where that is quicker, and else as Opacus does.

    Opacus writes out every window of a whole batch. Here one row is unfolded at a time, and along
    its width only, so it stays in the cache. Every row goes through the same calls on the same
    buffers, so leaving out those that are not `wanted` cannot change the rounding of the others.
    """
    x = inputs[0]
    if not _goes_row_by_row(layer, x):
        # Opacus reads channels-last tensors wrongly, and `contiguous` may leave their strides.
        x, backprops = (values.reshape(-1).view(values.shape) for values in (x, backprops))
        found: Samples = GradSampleModule.GRAD_SAMPLERS[nn.Conv2d](layer, [x], backprops)
        return found
    out, channels, height, width = layer.weight.shape
    rows, line = len(x) // views, width * channels
    wanted = range(rows) if wanted is None else wanted
    x = torch.unflatten(F.pad(x, layer._reversed_padding_repeated_twice), 0, (rows, views))
    # Its axes: row, y in the input, view, x in the output, x in the kernel, channel.
    strips = x.unfold(4, width, layer.stride[1]).permute(0, 3, 1, 4, 5, 2)
    strip, product = strips.new_empty(strips.shape[1:]), x.new_empty(height, out, line)
    windows = strip.unfold(0, height, layer.stride[0]).movedim(-1, 0)  # y in the kernel is first
    pixels = torch.unflatten(backprops, 0, (rows, views)).permute(0, 3, 1, 4, 2)
    pixels = pixels.reshape(rows, 1, -1, out).mT.expand(-1, height, -1, -1)
    samples = product.new_empty(len(wanted), *product.shape, dtype=torch.float64)
    for row, sample in zip(wanted, samples.unbind(), strict=True):
        strip.copy_(strips[row])
        sample.copy_(torch.bmm(pixels[row], windows.reshape(height, -1, line), out=product))
    return {layer.weight: torch.unflatten(samples, 3, (width, channels)).permute(0, 2, 4, 1, 3)}


SAMPLERS: Mapping[type[nn.Module], Callable[..., Samples]] = GradSampleModule.GRAD_SAMPLERS | {
    nn.Conv2d: _convolution,
    PerRow: lambda layer, inputs, backprops: {layer.values: backprops},
}
