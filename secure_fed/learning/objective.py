"""What a site trains on, said in a form that any trainer can carry out row by row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import torch
from torch import Generator, Tensor

from secure_fed.learning.losses import collaborative_loss

if TYPE_CHECKING:
    from secure_fed.learning.extractor import Extractor


@dataclass(frozen=True)
class Objective:
    """Cross-entropy of `head` on the first view, and of each weighted frozen head on the last.

    With no `extractor`, the rows are features already. `mixed` makes each row strong or plain
    by its own coin; `both` gives a plain view and a strong one.
    """

    extractor: "Extractor | None"
    head: Tensor
    views: Literal["plain", "mixed", "both"] = "plain"
    frozen: Sequence[tuple[float, Tensor]] = ()

    def parameters(self) -> list[Tensor]:
        return [*(self.extractor.parameters() if self.extractor else ()), self.head]

    def views_of(self, x: Tensor, generator: Generator) -> list[Tensor]:
        if self.views == "plain" or self.extractor is None:
            return [x]
        if self.views == "both":
            return [x, self.extractor.strong_view(x, generator)]
        heads = (torch.rand(len(x), generator=generator) < 0.5).nonzero()[:, 0].to(x.device)
        if len(heads):
            x = x.index_copy(0, heads, self.extractor.strong_view(x[heads], generator))
        return [x]

    def loss(self, own_logits: Tensor, last_features: Tensor, y: Tensor) -> Tensor:
        return collaborative_loss(own_logits, last_features, y, self.frozen)
