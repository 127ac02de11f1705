"""The sum of a batch's gradients, with each row's clipped as one, over all layers and views.

Opacus supplies each layer's per-sample gradients and, for dense layers, their norms alone
(ghost clipping). Its wrappers are not used: they clip two views as two rows, or refuse
them, and let a NaN through. Here the views go through the network once, as one batch, and
are added up for each row before its norm is taken.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from secure_fed.errors import InputError
from secure_fed.learning.hbin import PerRow
from secure_fed.learning.heads import logits
from secure_fed.learning.objective import Objective
from secure_fed.privacy.from_opacus import GradSampleModule, compute_linear_norm_sample

_SAMPLERS: dict[type[nn.Module], Any] = GradSampleModule.GRAD_SAMPLERS | {
    PerRow: lambda layer, inputs, backprops: {layer.values: backprops}
}


def check_private(module: nn.Module) -> None:
    """Refuse a network in which rows affect each other, or which keeps statistics of them."""
    problems = []
    for name, layer in module.named_modules():
        where = f"the model's layer {name or 'itself'} ({type(layer).__name__})"
        # Frozen layers too: in training mode they still use, and store, the batch's statistics.
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) or any(
            "running" in buffer for buffer, _ in layer.named_buffers(recurse=False)
        ):
            problems.append(f"{where} uses batch statistics, which DP cannot cover; use GroupNorm")
        elif _trained(layer) and type(layer) not in _SAMPLERS:
            problems.append(f"{where} has no per-sample gradient in Opacus; freeze or replace it")
    if problems:
        raise InputError(*problems)


def _trained(layer: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in layer.parameters(recurse=False))


@dataclass
class _Dense:
    """A dense layer's gradients, kept as their factors: (rows, uses, width) each."""

    weight: Tensor
    bias: Tensor | None
    inputs: Tensor
    backprops: Tensor

    def squared_norms(self) -> Tensor:
        layer = SimpleNamespace(weight=self.weight, bias=self.bias)
        # In float64, since two views can nearly cancel.
        norms = compute_linear_norm_sample(layer, [self.inputs.double()], self.backprops.double())
        return torch.stack(list(norms.values())).square().sum(0)

    def add_scaled(self, factors: Tensor, kept: Tensor) -> None:
        inputs = self.inputs[kept].flatten(0, 1)
        backprops = (self.backprops[kept] * factors[:, None, None]).flatten(0, 1)
        if self.weight.grad is not None:
            self.weight.grad.addmm_(backprops.T, inputs)
        if self.bias is not None and self.bias.grad is not None:
            self.bias.grad.add_(backprops.sum(0))


@dataclass
class _Explicit:
    parameter: Tensor
    gradients: Tensor  # (rows, values)

    def squared_norms(self) -> Tensor:
        return torch.square(torch.linalg.vector_norm(self.gradients, dim=1).double())

    def add_scaled(self, factors: Tensor, kept: Tensor) -> None:
        assert self.parameter.grad is not None
        gradients = self.gradients if len(kept) == len(self.gradients) else self.gradients[kept]
        self.parameter.grad.add_((factors @ gradients).view_as(self.parameter))


@contextmanager
def _recording(module: nn.Module | None) -> Iterator[list[tuple[nn.Module, Tensor, Tensor]]]:
    calls: list[tuple[nn.Module, Tensor, Tensor]] = []

    def record(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        calls.append((layer, inputs[0].detach(), output))
        return output.clone()  # the next layer may work in place

    layers = [layer for layer in module.modules() if _trained(layer)] if module else []
    hooks = [layer.register_forward_hook(record) for layer in layers]
    try:
        yield calls
    finally:
        for hook in hooks:
            hook.remove()


def add_clipped_gradients(
    objective: Objective, views: list[Tensor], y: Tensor, norm: float
) -> None:
    """Add to each parameter's `grad`, which must exist. A row that is not finite adds zero."""
    rows = len(y)
    if rows == 0:
        return
    module, x = None, torch.cat(views)
    if objective.extractor:
        module, x = objective.extractor.module, objective.extractor.past_front(x)
    with _recording(module) as calls:
        x = x.contiguous()  # Opacus reads channels-last tensors wrongly
        features = torch.split(module(x) if module else x, rows)
    own = logits(features[0], objective.head)
    total = rows * objective.loss(own, features[-1], y)
    *backprops, from_head = torch.autograd.grad(total, [*(call[2] for call in calls), own])
    trained = [id(p) for layer, _, _ in calls for p in layer.parameters(recurse=False)]
    if len(set(trained)) != len(trained):
        raise InputError("the model uses one parameter twice, which DP cannot clip; untie it")

    with torch.no_grad():
        ones = features[0].new_ones(rows, 1)
        head_inputs = torch.cat([features[0], ones], dim=1)
        parts: list[_Dense | _Explicit] = [
            _Dense(objective.head, None, head_inputs[:, None], from_head[:, None])
        ]
        for (layer, inputs, _), backprop in zip(calls, backprops, strict=True):
            parts += _parts(layer, inputs.contiguous(), backprop.contiguous(), len(views), rows)
        norms = torch.stack([part.squared_norms() for part in parts]).sum(0).sqrt()
        kept = (norms < torch.finfo(torch.float32).max ** 0.5).nonzero()[:, 0]  # so not NaN either
        # The margin covers float32's rounding in the norms and in the sum.
        factors = (norm / (norms[kept] * (1 + 1e-5))).clamp(max=1).float()
        for part in parts:
            part.add_scaled(factors, kept)


def _parts(
    layer: nn.Module, inputs: Tensor, backprops: Tensor, views: int, rows: int
) -> list[_Dense | _Explicit]:
    def by_row(values: Tensor) -> Tensor:
        return values.view(views, rows, -1, values.shape[-1]).transpose(0, 1).flatten(1, 2)

    if type(layer) is nn.Linear:
        return [_Dense(layer.weight, layer.bias, by_row(inputs), by_row(backprops))]
    samples = _SAMPLERS[type(layer)](layer, [inputs], backprops)
    return [_Explicit(p, sample.reshape(views, rows, -1).sum(0)) for p, sample in samples.items()]
