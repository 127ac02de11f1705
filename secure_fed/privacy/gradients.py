"""Each row's gradient, over all layers and views, for `bounding` to clip as one.

Our own networks take a batch, with all its views at once. Opacus's table of samplers supplies each
layer's per-sample gradients, and a dense layer's are kept as their factors. Opacus's wrappers are
not used: they clip two views as two rows, or refuse them, and let a NaN through.

A user's network takes one row, so plain autograd gives that row's gradient, whatever the network
does with its weights. So does a text encoder with LoRA.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from secure_fed.learning.objective import Objective
from secure_fed.privacy.bounding import Contributions, Products, Values
from secure_fed.privacy.samplers import SAMPLERS, row_gradients
from secure_fed.tasks.base import Task
from secure_fed.tasks.head import Head, LinearHead


class _LayerCall(NamedTuple):
    layer: nn.Module
    inputs: Tensor
    output: GradientEdge  # not the tensor, which the next layer may change in place


def gradient_of_one(
    objective: Objective, task: Task, views: list[Tensor], y: Tensor
) -> list[Contributions]:
    """Return the gradients for a batch of one row, in the order of `objective.parameters()`."""
    parameters = objective.parameters()
    _, _, loss = _forward(objective, task, views, y)
    found = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return [Values(gradient.to_dense().reshape(1, -1).double()) for gradient in found]


def gradients_of_batch(
    objective: Objective, task: Task, views: list[Tensor], y: Tensor, wanted: Tensor
) -> list[Contributions]:
    """Return the `wanted` rows' gradients in a built-in network, for each of its parameters.

    The backward pass stops at the layers' outputs, so it computes no gradient of a whole batch.
    """
    with _recording(objective.extractor.module if objective.extractor else None) as calls:
        features, own, loss = _forward(objective, task, views, y)
    edges = [*(call.output for call in calls), get_gradient_edge(own)]
    *backprops, from_head = torch.autograd.grad(loss, edges)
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
    count = len(views)
    x = torch.stack(views, 1).flatten(0, 1) if count > 1 else views[0]  # row by row
    if objective.extractor:
        x = objective.extractor.in_full_precision(x)
    features = torch.unflatten(x, 0, (-1, count)).unbind(1) if count > 1 else (x,)
    own = task.head.apply(features[0], objective.head)
    return features[0], own, len(y) * objective.loss(task.loss, own, features[-1], y)


@contextmanager
def _recording(module: nn.Module | None) -> Iterator[list[_LayerCall]]:
    calls: list[_LayerCall] = []

    def record(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls.append(_LayerCall(layer, inputs[0].detach(), get_gradient_edge(output)))

    layers = module.modules() if module else ()
    hooks = [each.register_forward_hook(record) for each in layers if type(each) in SAMPLERS]
    try:
        yield calls
    finally:
        for hook in hooks:
            hook.remove()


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
    if type(layer) is not nn.Linear:
        samples = row_gradients(layer, inputs, backprops, views, wanted)
        return {parameter: Values(values) for parameter, values in samples.items()}
    if views == 1:
        left = backprops[wanted]
        return {layer.weight: Products(left, inputs[wanted]), layer.bias: Values(left)}
    left, right = (torch.unflatten(each, 0, (-1, views)) for each in (backprops, inputs))
    return {
        layer.weight: Products(left, right).take(wanted),
        layer.bias: Values(left.sum(1)[wanted]),
    }
