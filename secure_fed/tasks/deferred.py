"""PyTorch, which a task's head and loss import from here so that it loads only on first use."""

from typing import TYPE_CHECKING

from secure_fed.extras import DeferredModule

__all__ = ["F", "torch"]

if TYPE_CHECKING:
    import torch
    import torch.nn.functional as F
else:
    torch, F = (DeferredModule(name, "a network") for name in ("torch", "torch.nn.functional"))
