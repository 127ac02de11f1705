"""PyTorch, which a task's head and loss import from here so that it loads only on first use."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["F", "torch"]


class _DeferredModule:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> object:
        return getattr(import_module(self._name), attribute)


if TYPE_CHECKING:
    import torch
    import torch.nn.functional as F
else:
    torch, F = _DeferredModule("torch"), _DeferredModule("torch.nn.functional")
