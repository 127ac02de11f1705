"""Undo whatever a user's module does to itself, so that no row is left behind in it."""

import sys
from collections import deque
from collections.abc import Iterable
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Snapshot:
    """A copy of all state that can be reached from some objects by attributes and containers.

    It trusts no version counter, since a write through `.data` advances none. Global variables,
    closures and classes are out of its reach.
    """

    def __init__(self, roots: Iterable[object]) -> None:
        self._tensors: list[tuple[Tensor, Tensor, Tensor, bool]] = []
        self._arrays: list[tuple[NDArray[Any], NDArray[Any]]] = []
        self._containers: list[tuple[Any, Any]] = []
        waiting, seen = list(roots), set()
        while waiting:
            thing = waiting.pop()
            if id(thing) not in seen:
                seen.add(id(thing))
                waiting += self._note(thing)

    def _note(self, thing: object) -> Iterable[object]:
        """Save an object's own state, and return the objects that it holds."""
        if isinstance(thing, Tensor):
            self._tensors.append((thing, thing.data, thing.data.clone(), thing.requires_grad))
        elif isinstance(thing, np.ndarray):
            if thing.flags.writeable:
                self._arrays.append((thing, thing.copy()))
        elif isinstance(thing, dict):
            self._containers.append((thing, dict(thing)))
            return thing.values()
        elif isinstance(thing, list | set | deque):
            self._containers.append((thing, list(thing)))
            return thing
        elif isinstance(thing, tuple | frozenset):
            return thing
        elif _is_own_object(thing):
            return [vars(thing)]
        return ()

    def restore(self) -> None:
        """Write the saved state back into the same objects."""
        for container, items in self._containers:
            if container or items:
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(items)
        for array, values in self._arrays:
            array[...] = values
        for tensor, storage, saved, trained in self._tensors:
            if tensor.layout is torch.strided and 0 not in storage.stride():
                tensor.data = storage.copy_(saved)
            else:  # a sparse or expanded one cannot be written over
                tensor.data = saved.clone()
            if tensor.requires_grad != trained:
                (tensor if trained else tensor.detach_()).requires_grad_(trained)


def _is_own_object(thing: object) -> bool:
    """Return False for what the whole process shares, such as a class, function or logger."""
    if isinstance(thing, type | FunctionType | ModuleType) or not hasattr(thing, "__dict__"):
        return False
    package = type(thing).__module__.partition(".")[0]
    return isinstance(thing, SimpleNamespace) or package not in sys.stdlib_module_names
