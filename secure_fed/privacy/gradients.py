"""Each row's gradient, over all layers and views, for `bounding` to clip as one.

Our own networks take a batch, with all its views at once. Opacus supplies each layer's per-sample
gradients, and a dense layer's are kept as their factors. Its wrappers are not used: they clip two
views as two rows, or refuse them, and let a NaN through.

A user's network takes one row, so plain autograd gives that row's gradient, whatever the network
does with its weights. So does a text encoder with LoRA.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from secure_fed.learning.hbin import PerRow
from secure_fed.learning.objective import Objective
from secure_fed.privacy.bounding import Contributions, Products, Values
from secure_fed.privacy.from_opacus import GradSampleModule
from secure_fed.tasks.base import Task
from secure_fed.tasks.head import Head, LinearHead

_SAMPLERS: dict[type[nn.Module], Any] = GradSampleModule.GRAD_SAMPLERS | {
    PerRow: lambda layer, inputs, backprops: {layer.values: backprops}
}


def gradient_of_one(
    objective: Objective, task: Task, views: list[Tensor], y: Tensor
) -> list[Contributions]:
    """Return the gradients for a batch of one row, in the order of `objective.parameters()`."""
    parameters = objective.parameters()
    _, _, loss = _forward(objective, task, views, y)
    found = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return [Values(gradient.to_dense().reshape(1, -1)) for gradient in found]


def gradients_of_batch(
    objective: Objective, task: Task, views: list[Tensor], y: Tensor, wanted: Tensor
) -> list[Contributions]:
    """Return the `wanted` rows' gradients in a built-in network, for each of its parameters."""
    with _recording(objective.extractor.module if objective.extractor else None) as calls:
        features, own, loss = _forward(objective, task, views, y)
    *backprops, from_head = torch.autograd.grad(loss, [*(call[2] for call in calls), own])
    of_head = _of_head(task.head, objective.head, features.detach(), from_head, wanted)
    with torch.no_grad():
        found = {objective.head: of_head}
        for (layer, inputs, _), backprop in zip(calls, backprops, strict=True):
            found |= _of_layer(layer, inputs, backprop, len(views), wanted)
    return [found[parameter] for parameter in objective.parameters()]


def _forward(
    objective: Objective, task: Task, views: list[Tensor], y: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the first view's features and logits, and the sum of the rows' losses."""
    x = torch.cat(views)
    if objective.extractor:
        x = objective.extractor.in_full_precision(x)
    features = torch.split(x, len(y))
    own = task.head.apply(features[0], objective.head)
    return features[0], own, len(y) * objective.loss(task.loss, own, features[-1], y)


@contextmanager
def _recording(module: nn.Module | None) -> Iterator[list[tuple[nn.Module, Tensor, Tensor]]]:
    calls: list[tuple[nn.Module, Tensor, Tensor]] = []

    def record(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        calls.append((layer, inputs[0].detach(), output))
        return output.clone()  # the next layer may work in place

    layers = module.modules() if module else ()
    hooks = [each.register_forward_hook(record) for each in layers if _has_weights(each)]
    try:
        yield calls
    finally:
        for hook in hooks:
            hook.remove()


def _has_weights(layer: nn.Module) -> bool:
    return next(layer.parameters(recurse=False), None) is not None


def _of_head(
    form: Head, head: Tensor, features: Tensor, backprops: Tensor, wanted: Tensor
) -> Contributions:
    """Return each row's gradient for the head. A linear head's are kept as their factors."""
    if type(form) is LinearHead:
        return Products(backprops, nn.functional.pad(features, (0, 1), value=1)).take(wanted)
    outputs = (form.apply(row[None], head) for row in features[wanted])
    pairs = zip(outputs, backprops[wanted], strict=True)
    found = [torch.autograd.grad(output, head, back[None])[0].flatten() for output, back in pairs]
    return Values(torch.stack(found))


def _of_layer(
    layer: nn.Module, inputs: Tensor, backprops: Tensor, views: int, wanted: Tensor
) -> dict[Tensor, Contributions]:
    def by_row(values: Tensor) -> Tensor:
        return torch.unflatten(values, 0, (views, -1)).transpose(0, 1)

    if type(layer) is nn.Linear:
        left, right = by_row(backprops), by_row(inputs)
        return {
            layer.weight: Products(left, right).take(wanted),
            layer.bias: Values(left.sum(1)[wanted]),
        }
    # Opacus reads channels-last tensors wrongly, and `contiguous` may leave their strides.
    inputs, backprops = (values.reshape(-1).view(values.shape) for values in (inputs, backprops))
    samples = _SAMPLERS[type(layer)](layer, [inputs], backprops)
    return {p: Values(by_row(values).sum(1)[wanted]) for p, values in samples.items()}
