"""A site's training loss, in a form that any trainer can compute row by row."""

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
    """What `rows.fit` minimises: the task's loss of a head on the extractor's features.

    Attributes:
        extractor: The network to train, or None to train only the head.
        head: The head to train, from `extractor.trainable`. Its loss is taken on the first view.
        views: `plain` does not augment, `mixed` augments each row with probability ½, and `both`
            gives a plain view and an augmented one.
        frozen: Pairs of a weight and a fixed linear head, whose losses on the last view are added.
        penalty: A function from `parameters()` to a further loss. It sees no row, so DP neither
            clips it nor charges for it.
        half: 0 or 1, to train on that half of the rows in as many steps as all would take. Use it
            only without DP, which allows one training for each release and round.
    """

    extractor: Extractor | None
    head: Tensor
    views: Literal["plain", "mixed", "both"] = "plain"
    frozen: Sequence[tuple[float, Tensor]] = ()
    penalty: Callable[[list[Tensor]], Tensor] | None = None
    half: int | None = None

    def parameters(self) -> list[Tensor]:
        """Return the extractor's trained parameters, followed by the head."""
        return [*(self.extractor.parameters() if self.extractor else ()), self.head]

    def views_of(self, x: Tensor, generator: Generator) -> list[Tensor]:
        """Return the plain or augmented views of a batch, as `views` asks."""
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
        """Return the mean loss over a batch's rows, without the penalty."""
        loss = of_task(own_logits, y)
        for weight, head in self.frozen:
            loss = loss + weight * of_task(logits(last_features, head), y)
        return loss
