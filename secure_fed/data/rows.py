"""A party's data in memory."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

UNLABELLED = -1


@dataclass(frozen=True)
class Rows:
    """`x` is uint8 images (N, C, H, W) or float32 features (N, F); `y` numbers the classes."""

    x: Tensor
    y: Tensor

    @classmethod
    def join(cls, pieces: Iterable["Rows"]) -> "Rows":
        held = list(pieces)
        return cls(torch.cat([rows.x for rows in held]), torch.cat([rows.y for rows in held]))

    def __len__(self) -> int:
        return len(self.x)

    def take(self, which: Tensor) -> "Rows":
        return Rows(self.x[which], self.y[which])

    def labelled(self) -> "Rows":
        return self.take(self.y != UNLABELLED)


def as_input(x: Tensor) -> Tensor:
    """What a network takes: images in [-1, 1], features as they are."""
    return x.float().div_(127.5).sub_(1) if x.dtype == torch.uint8 else x
