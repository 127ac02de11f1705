"""GALA at a site."""

import torch
import torch.nn.functional as F
from torch import Tensor

from secure_fed.data.rows import Rows
from secure_fed.learning.extractor import Tensors
from secure_fed.learning.weights import memberships, private_weight, similarity, unit_length
from secure_fed.methods import Objective, SiteMethod, StepInput
from secure_fed.methods.gala import GROUP_HEADS
from secure_fed.privacy.bounding import Products


class GalaSite(SiteMethod):
    def centroids(self, given: StepInput, memory: Tensors) -> Tensors:
        def each_row(rows: Rows) -> Products | Tensor:
            self.extractor.load(given.model)
            features = self.extractor.features(rows.x)
            p = self.extractor.classify(features, given.model["head"])
            if self.options.centroids == "labelled":
                p = memberships(p, self.extractor.labels_of(rows))
            if self.terms.private:
                features = F.normalize(features.double(), dim=-1)
            if self.terms.task.has_masks:  # an image adds the mean over its pixels
                return p.to(features).mT @ features / p.shape[1]
            return Products(p, features)

        sums = self.rows.total("centroids", each_row)
        return {"centroids": unit_length(sums)}

    def update(self, given: StepInput, memory: Tensors) -> Tensors:
        notes, tau, fresh = given.notes, self.options.temperature, None
        # Under DP, a site that missed the centroids' sum may have spent that release on it.
        if "mean_score" in notes and (
            not self.terms.private or self.name in given.opened["centroids"]
        ):
            own = self.centroids(given, memory)["centroids"]
            score = float(similarity(own, notes["target_centroids"]).sum())
            fresh = private_weight(tau * score, tau * float(notes["mean_score"]), self.max_ratio)
        u = self.keep_weight(memory, fresh)
        head = self.train_supervised(given)
        if not self.terms.extractor_changes:
            return {"head": u * (head - given.model["head"])}
        memory["own_head"], memory["round"] = head, torch.tensor(given.round)
        return self.extractor.delta(given.model, u)

    def heads(self, given: StepInput, memory: Tensors) -> Tensors:
        """Fine-tune the head on the frozen new extractor, and add to IGD's two predictors.

        By default the site adds to both, with a head for each half of its rows. Under DP each half
        would need its own noise, so the site fits one head. In groups of sites, it adds one head
        to its own group, and zeros to the other.
        """
        start, u = given.model["head"], 1.0
        if int(memory.get("round", 0)) == given.round:
            start, u = memory["own_head"], float(memory["weight"])
        self.extractor.load(given.model)

        def change(half: int | None = None) -> Tensor:
            head = self.extractor.trainable(start)
            self.rows.fit("head", Objective(None, head, half=half))
            return u * head.detach().cpu().sub(given.model["head"])

        if given.group_shares:
            own, shares = change(), zip(GROUP_HEADS, given.group_shares, strict=True)
            return {name: share * own for name, share in shares}
        if self.terms.private:
            return {"head": change()}
        return {name: change(half) for half, name in enumerate(GROUP_HEADS)}
