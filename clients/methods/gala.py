"""GALA at a site."""

import torch
import torch.nn.functional as F
from torch import Tensor

from clients.methods.base import SiteMethod
from secure_fed.data.rows import Rows
from secure_fed.learning.extractor import Tensors
from secure_fed.learning.heads import logits
from secure_fed.learning.trainer import Batch, Phase
from secure_fed.learning.weights import private_weight, similarity, soft_centroids
from secure_fed.schedule import GROUP_HEADS, Briefing


class Gala(SiteMethod):
    _centroids: tuple[bytes, Tensor] | None = None

    def centroids(self, briefing: Briefing, memory: Tensors) -> Tensors:
        if self._centroids is None or self._centroids[0] != briefing.model_digest:
            self.extractor.load(briefing.model)
            features = self.extractor.features(self.data.train.x)
            p = logits(features, briefing.model["head"]).softmax(1)
            self._centroids = briefing.model_digest, soft_centroids(features, p)
        return {"centroids": self._centroids[1]}

    def update(self, briefing: Briefing, memory: Tensors) -> Tensors:
        notes, tau, u = briefing.notes, self.settings.gala.temperature, 1.0
        if "mean_score" in notes:
            own = self.centroids(briefing, memory)["centroids"]
            score = float(similarity(own, notes["target_centroids"]).sum())
            u = private_weight(tau * score, tau * float(notes["mean_score"]), self.max_ratio)
        memory["own_head"] = self.train_supervised(briefing)
        memory["weight"] = torch.tensor(u, dtype=torch.float64)
        memory["round"] = torch.tensor(briefing.round)
        return self.extractor.delta(briefing.model, u)

    def heads(self, briefing: Briefing, memory: Tensors) -> Tensors:
        """Fine-tune the head on the frozen new extractor, and add it to this site's group."""
        start, u = briefing.model["head"], 1.0
        if int(memory.get("round", 0)) == briefing.round:
            start, u = memory["own_head"], float(memory["weight"])
        self.extractor.load(briefing.model)
        head = self.extractor.trainable(start)
        rows = Rows(self.extractor.features(self.data.train.x), self.data.train.y)

        def loss(batch: Batch) -> Tensor:
            return F.cross_entropy(logits(batch.x, head), batch.y)

        phase = Phase("head", briefing.round, self.settings.gala.head_epochs)
        self.trainer.fit(phase, [head], loss, rows)
        delta = u * (head.detach().cpu() - briefing.model["head"])
        if briefing.groups is None:
            return {"head": delta}
        shares = briefing.groups.share(self.name)
        return {name: share * delta for name, share in zip(GROUP_HEADS, shares, strict=True)}
