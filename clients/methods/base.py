"""What the site's halves of all methods share. Each step of a round is a method of that name."""

import torch.nn.functional as F
from torch import Tensor

from clients.dataset import SiteData
from secure_fed.learning.extractor import Extractor, Tensors
from secure_fed.learning.heads import ensemble_head, logits
from secure_fed.learning.scores import count_outcomes
from secure_fed.learning.trainer import Batch, Phase, Trainer
from secure_fed.schedule import Briefing
from secure_fed.study.settings import Settings


class SiteMethod:
    def __init__(self, settings: Settings, name: str, data: SiteData, trainer: Trainer) -> None:
        self.settings, self.name, self.data, self.trainer = settings, name, data, trainer
        self.extractor = Extractor(settings)
        self.sites = len(settings.sites)
        self.max_ratio = settings.aggregation.max_weight_ratio

    def contribute(self, step: str, briefing: Briefing, memory: Tensors) -> Tensors:
        """This site's tensors for a step. Only `memory` is sure to last until the next one."""
        values: Tensors = getattr(self, step)(briefing, memory)
        return values

    def train_supervised(self, briefing: Briefing) -> Tensor:
        """Train the broadcast extractor and head on the labels. Returns the new head."""
        extractor, training = self.extractor, self.settings.training
        extractor.load(briefing.model)
        head = extractor.trainable(briefing.model["head"])

        def loss(batch: Batch) -> Tensor:
            x = batch.half_strong() if training.augment else batch.x
            return F.cross_entropy(logits(extractor(x), head), batch.y)

        phase = Phase("train", briefing.round, training.epochs)
        self.trainer.fit(phase, [*extractor.parameters(), head], loss, self.data.train)
        return head.detach().cpu()

    def evaluation(self, briefing: Briefing, memory: Tensors) -> Tensors:
        self.extractor.load(briefing.model)
        rows, head = self.data.held_out, ensemble_head(briefing.model, self.sites)
        return count_outcomes(self.extractor.probabilities(rows.x, head), rows.y)
