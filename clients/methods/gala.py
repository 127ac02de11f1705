"""GALA at a site."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F

from secure_fed.briefing import Briefing
from secure_fed.clients.methods.base import SiteMethod
from secure_fed.data.rows import Rows
from secure_fed.learning.extractor import Tensors
from secure_fed.learning.objective import Objective
from secure_fed.learning.trainer import TrainingJob
from secure_fed.learning.weights import memberships, private_weight, similarity, unit_length
from secure_fed.privacy.bounding import Products
from secure_fed.schedule import GROUP_HEADS


class Gala(SiteMethod):
    def centroids(self, briefing: Briefing, memory: Tensors) -> Tensors:
        def each_row() -> Iterator[Products]:
            self.extractor.load(briefing.model)
            features = self.extractor.features(self.data.train.x)
            p = self.extractor.classify(features, briefing.model["head"])
            if self.settings.gala.centroids == "labelled":
                p = memberships(p, self.data.train.y)
            yield Products(p, F.normalize(features.double(), dim=1) if self.account else features)

        sums = self.release("centroids", briefing.round, memory, each_row)
        return {"centroids": unit_length(sums)}

    def update(self, briefing: Briefing, memory: Tensors) -> Tensors:
        notes, tau, fresh = briefing.notes, self.settings.gala.temperature, None
        # Under DP, a site that missed the centroids' sum may have spent that release on it.
        if "mean_score" in notes and (
            not self.account or self.name in briefing.opened["centroids"]
        ):
            own = self.centroids(briefing, memory)["centroids"]
            score = float(similarity(own, notes["target_centroids"]).sum())
            fresh = private_weight(tau * score, tau * float(notes["mean_score"]), self.max_ratio)
        u = self.keep_weight(memory, fresh)
        memory["own_head"] = self.train_supervised(briefing)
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
        job = TrainingJob("head", briefing.round, self.settings.gala.head_epochs)
        self.trainer.fit(job, Objective(None, head), rows)
        delta = u * (head.detach().cpu() - briefing.model["head"])
        if briefing.groups is None:
            return {"head": delta}
        shares = briefing.groups.share(self.name)
        return {name: share * delta for name, share in zip(GROUP_HEADS, shares, strict=True)}
