"""What the site's halves of all methods share. Each step of a round is a method of that name."""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from secure_fed.briefing import Briefing
from secure_fed.clients.dataset import SiteData
from secure_fed.data.rows import Rows
from secure_fed.learning.extractor import Extractor, Tensors
from secure_fed.learning.heads import ensemble_head, one_hot
from secure_fed.learning.objective import Objective
from secure_fed.learning.scores import outcome_columns, score_bins
from secure_fed.learning.trainer import Trainer, TrainingJob
from secure_fed.privacy.bounding import Contributions, Products, bounded_total
from secure_fed.privacy.extractor import PrivateExtractor
from secure_fed.schema.settings import Settings

if TYPE_CHECKING:
    from secure_fed.privacy.account import Account

_ROWS_AT_A_TIME = 4096


class SiteMethod:
    """The rows are read in two ways only: by `trainer.fit`, and inside `release`."""

    def __init__(
        self,
        settings: Settings,
        name: str,
        data: SiteData,
        trainer: Trainer,
        account: "Account | None",
    ) -> None:
        self.settings, self.name = settings, name
        self.trainer, self.account = trainer, account
        self.extractor = (PrivateExtractor if account else Extractor)(settings)
        train, held_out = (
            Rows(self.extractor.prepare(rows.x), rows.y) for rows in (data.train, data.held_out)
        )
        self.data = SiteData(train, held_out)
        # A user's module may keep counters or attributes of its own, which no broadcast resets.
        self._unused = copy.deepcopy(self.extractor.module) if settings.model.extractor else None
        self.sites = len(settings.sites)
        self.max_ratio = settings.aggregation.max_weight_ratio

    def contribute(self, step: str, briefing: Briefing, memory: Tensors) -> Tensors:
        """This site's tensors for a step. A method leaves nothing behind but in `memory`."""
        if self._unused is not None:
            self.extractor.replace(copy.deepcopy(self._unused))
        values: Tensors = getattr(self, step)(briefing, memory)
        return values

    def release(
        self,
        name: str,
        round_: int,
        memory: Tensors,
        each_row: Callable[[], Iterable[Contributions]],
    ) -> Tensor:
        """The sum of what each row contributes. It is computed once a round, and remembered.

        Under DP, each row is held to the release's sensitivity, and noise is added. `each_row`
        need only keep rows apart: the extractor does, and so does any step that rounds nothing.
        """
        if int(memory.get(f"{name} round", 0)) != round_:
            if self.account:
                bound = self.account.plan[name].sensitivity
                total = self.account.noised(name, round_, lambda: bounded_total(each_row(), bound))
            else:
                total = reduce(torch.add, (piece.total() for piece in each_row()))
            memory[name] = total
            memory[f"{name} round"] = torch.tensor(round_)
        return memory[name]

    def counted(self, probabilities: Tensor) -> Tensor:
        """Which rows a count takes in: under DP, none on which the model failed."""
        return probabilities.isfinite().all(1) | (self.account is None)

    def keep_weight(self, memory: Tensors, fresh: float | None) -> float:
        """The fresh weight if there is one. Else 1 or, under DP, where they are rare, the last."""
        if fresh is not None or not self.account or "weight" not in memory:
            memory["weight"] = torch.tensor(1.0 if fresh is None else fresh, dtype=torch.float64)
        return float(memory["weight"])

    def train_supervised(self, briefing: Briefing) -> Tensor:
        """Train the broadcast extractor and head on the labels. Returns the new head."""
        extractor, training = self.extractor, self.settings.training
        extractor.load(briefing.model)
        head = extractor.trainable(briefing.model["head"])
        objective = Objective(extractor, head, "mixed" if training.augment else "plain")
        self.trainer.fit(
            TrainingJob("train", briefing.round, training.epochs), objective, self.data.train
        )
        return head.detach().cpu()

    def evaluation(self, briefing: Briefing, memory: Tensors) -> Tensors:
        classes, bins = len(self.settings.data.classes), score_bins(self.settings)

        def each_row() -> Iterator[Products]:
            self.extractor.load(briefing.model)
            rows, head = self.data.held_out, ensemble_head(briefing.model, self.sites)
            p = self.extractor.probabilities(rows.x, head)
            for piece in torch.split(self.counted(p).nonzero()[:, 0], _ROWS_AT_A_TIME):
                yield Products(one_hot(rows.y[piece], classes), outcome_columns(p[piece], bins))

        counts = self.release("evaluation", briefing.round, memory, each_row)
        histogram = {"score_histogram": counts[:, classes:]} if classes == 2 else {}
        return {"confusion": counts[:, :classes]} | histogram
