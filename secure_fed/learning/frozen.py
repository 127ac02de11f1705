"""Tell the tensors of a network that train from those that stay as they are.

Only the first kind is summed and broadcast. Every party builds the second kind for itself, and a
SHA-256 in the plan makes sure that all have the same.
"""

import copy
import hashlib
from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor, nn

from secure_fed.learning.machine import seeded

RUNNING = "running"  # a buffer with this word in its name is taken for a statistic without a trial

_TRIAL_BATCHES, _TRIAL_ROWS = 2, 2
_ROUNDING = 1e-5


def frozen_names(module: nn.Module, shape: tuple[int, ...]) -> frozenset[str]:
    """Return the names of the stored real tensors that training leaves alone.

    They are the parameters that need no gradient, and the buffers, unless the network itself writes
    to them. To see whether it does, a copy is tried in training mode on made-up rows of this shape.
    """
    stored = module.state_dict(keep_vars=True)
    idle = {k: v for k, v in stored.items() if v.is_floating_point() and not v.requires_grad}
    for name, _ in module.named_buffers(remove_duplicate=False):
        owner, _, own = name.rpartition(".")
        if RUNNING in own and not is_held(module.get_submodule(owner)):
            idle.pop(name, None)
    if not idle:
        return frozenset()
    tried, generator = copy.deepcopy(module).train(), seeded(0)
    with torch.random.fork_rng(devices=[]), suppress(Exception):  # it may refuse made-up rows
        for _ in range(_TRIAL_BATCHES):
            tried(torch.rand(_TRIAL_ROWS, *shape, generator=generator))
    after = tried.state_dict()
    return frozenset(k for k, v in idle.items() if v.to_dense().equal(after[k].to_dense()))


def hold_frozen_layers(module: nn.Module) -> None:
    """Keep each frozen layer that has buffers in evaluation mode, so that they are frozen too.

    In training mode, a frozen batch norm would use each batch's statistics, and store them.
    """
    for layer in module.modules():
        trains = [parameter.requires_grad for parameter in layer.parameters()]
        if trains and not any(trains) and next(layer.buffers(recurse=False), None) is not None:
            layer.register_forward_pre_hook(_leave_training_mode)


def is_held(layer: nn.Module) -> bool:
    """Return whether `hold_frozen_layers` keeps this layer in evaluation mode."""
    return _leave_training_mode in layer._forward_pre_hooks.values()


def _leave_training_mode(layer: nn.Module, inputs: object) -> None:
    if layer.training:
        layer.training = False


def is_same_frozen(given: Tensor, own: Tensor) -> bool:
    """Return whether another party's frozen tensor is this party's own.

    Some are computed from the pinned weights, so their last bits may differ between machines.
    """
    if (given.shape, given.dtype) != (own.shape, own.dtype):
        return False
    if not own.is_floating_point():
        return given.equal(own)
    return given.equal(own) or given.allclose(own, _ROUNDING, _ROUNDING, equal_nan=True)


def sha256_of_tensors(tensors: Mapping[str, Tensor]) -> str:
    """Return the SHA-256 of the tensors' names, types, shapes and values."""
    found = hashlib.sha256()
    for name in sorted(tensors):
        value = tensors[name].detach().to_dense().cpu()
        found.update(f"{name} {value.dtype} {list(value.shape)}\0".encode())
        found.update(value.reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return found.hexdigest()
