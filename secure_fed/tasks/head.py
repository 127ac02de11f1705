"""The form of a task's head: the last part of a model, which maps features to outputs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from secure_fed.tasks.deferred import F, torch

if TYPE_CHECKING:
    from torch import Tensor, nn

STORED_AS = "head."  # the prefix of the head's tensors in a model's file


class Head(ABC):
    """A head is trained and summed as one tensor of any shape, and is stored as a module."""

    @abstractmethod
    def shape(self, width: int) -> tuple[int, ...]:
        """Return the shape of the head's tensor for rows of `width` features."""

    @abstractmethod
    def width(self, shape: tuple[int, ...]) -> int:
        """Return the number of features that a head of this shape takes."""

    @abstractmethod
    def apply(self, features: Tensor, head: Tensor) -> Tensor:
        """Return the outputs for a batch. A row's outputs must depend on that row alone."""

    @abstractmethod
    def module(self, width: int) -> nn.Module:
        """Return the head of a finished model, with random weights. It computes as `apply` does."""

    @abstractmethod
    def parts(self, head: Tensor) -> dict[str, Tensor]:
        """Split the head's tensor into the parameters of `module`, by name."""

    @abstractmethod
    def join(self, parts: Mapping[str, Tensor]) -> Tensor:
        """Put the parameters of `module` together as the head's tensor."""

    @abstractmethod
    def ignores_features(self, head: Tensor) -> bool:
        """Return whether this head gives every row the same outputs."""

    def stored(self, head: Tensor) -> dict[str, Tensor]:
        """Return copies of the head's parts, under the names that a model's file gives them."""
        return {STORED_AS + name: part.clone() for name, part in self.parts(head).items()}

    def restored(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """Return the head that the tensors of a model's file hold."""
        names = (name for name in tensors if name.startswith(STORED_AS))
        return self.join({name.removeprefix(STORED_AS): tensors[name] for name in names})


@dataclass(frozen=True)
class LinearHead(Head):
    """A matrix with one row for each output, and the bias in its last column."""

    outputs: int

    def shape(self, width: int) -> tuple[int, ...]:
        return self.outputs, width + 1

    def width(self, shape: tuple[int, ...]) -> int:
        return shape[-1] - 1

    def apply(self, features: Tensor, head: Tensor) -> Tensor:
        return F.linear(features, head[:, :-1], head[:, -1])

    def module(self, width: int) -> nn.Module:
        return torch.nn.Linear(width, self.outputs)

    def parts(self, head: Tensor) -> dict[str, Tensor]:
        return {"weight": head[:, :-1], "bias": head[:, -1]}

    def join(self, parts: Mapping[str, Tensor]) -> Tensor:
        return torch.cat([parts["weight"], parts["bias"][:, None]], dim=1)

    def ignores_features(self, head: Tensor) -> bool:
        return not head[:, :-1].any()


class PixelHead(LinearHead):
    """A linear head on each pixel's features. Its outputs have the classes on their last axis."""

    def module(self, width: int) -> nn.Module:
        """Return a module that takes a network's (images, features, height, width)."""
        linear = super().module(width)
        linear.register_forward_pre_hook(_features_last)
        return linear


def _features_last(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return inputs[0].permute(0, 2, 3, 1)


def constant_head(like: Tensor, outputs: float | Tensor) -> Tensor:
    """Return a linear head of the same shape as `like` that gives these outputs for every row."""
    head = torch.zeros_like(like)
    head[:, -1] = outputs
    return head
