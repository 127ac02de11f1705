"""What a site trains on, said in a form that any trainer can carry out row by row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Generator, Tensor

from secure_fed.learning.extractor import Extractor
from secure_fed.learning.heads import logits
from secure_fed.tasks.head import Head

RowLoss = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Objective:
    """The task's loss of `head` on the first view, and of each weighted `frozen` head on the last.

    The `frozen` heads must be linear.
    With no `extractor`, only the head is trained. `mixed` makes each row strong or plain by its
    own coin; `both` gives a plain view and a strong one. `penalty` maps `parameters()` to a
    further loss. It sees no row, so under DP it is neither clipped nor charged.

    `half` trains on one of two disjoint halves of the rows, in as many steps as all rows would
    take. Use it only without DP, since DP allows one training for each release and round.
    """

    extractor: Extractor | None
    head: Tensor
    views: Literal["plain", "mixed", "both"] = "plain"
    frozen: Sequence[tuple[float, Tensor]] = ()
    penalty: Callable[[list[Tensor]], Tensor] | None = None
    half: int | None = None  # 0 or 1

    def parameters(self) -> list[Tensor]:
        """The extractor's, and then the head."""
        return [*(self.extractor.parameters() if self.extractor else ()), self.head]

    def views_of(self, x: Tensor, generator: Generator) -> list[Tensor]:
        """A batch as the extractor is to see it."""
        if self.views == "plain" or self.extractor is None:
            return [x]
        if self.views == "both":
            return [x, self.extractor.strong_view(x, generator)]
        heads = (torch.rand(len(x), generator=generator) < 0.5).nonzero()[:, 0].to(x.device)
        if len(heads):
            x = x.index_copy(0, heads, self.extractor.strong_view(x[heads], generator))
        return [x]

    def on_batch(
        self, form: Head, of_task: RowLoss, x: Tensor, y: Tensor, generator: Generator
    ) -> Tensor:
        """Return `loss` from a batch's inputs, for a head of the given form."""
        features = self.views_of(x, generator)
        if self.extractor:
            features = [self.extractor(view) for view in features]
        return self.loss(of_task, form.apply(features[0], self.head), features[-1], y)

    def loss(
        self, of_task: RowLoss, own_logits: Tensor, last_features: Tensor, y: Tensor
    ) -> Tensor:
        """The mean over a batch's rows, without the penalty."""
        loss = of_task(own_logits, y)
        for weight, head in self.frozen:
            loss = loss + weight * of_task(logits(last_features, head), y)
        return loss
