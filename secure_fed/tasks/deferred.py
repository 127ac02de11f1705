"""Modules that need torch, which a task imports from here so that they load only on first use."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["F", "classes", "concordance", "overlap", "torch"]


class _DeferredModule:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> object:
        return getattr(import_module(self._name), attribute)


if TYPE_CHECKING:
    import torch
    import torch.nn.functional as F

    from secure_fed.scores import classes, concordance, overlap
else:
    torch, F = _DeferredModule("torch"), _DeferredModule("torch.nn.functional")
    classes = _DeferredModule("secure_fed.scores.classes")
    concordance = _DeferredModule("secure_fed.scores.concordance")
    overlap = _DeferredModule("secure_fed.scores.overlap")
