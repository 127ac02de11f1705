"""GALA at the coordinator."""

import torch
from torch import Generator, Tensor

from secure_fed.data.rows import Rows
from secure_fed.learning.heads import logits
from secure_fed.learning.losses import group_discrepancy, imbalance, wanted_mix
from secure_fed.learning.trainer import TrainingJob
from secure_fed.learning.weights import class_sums, similarity, unit_length
from secure_fed.methods import CoordinatorMethod, Round, on_target
from secure_fed.methods.gala import GROUP_HEADS, GalaOptions
from secure_fed.plan.feature_mean import feature_mean_steps
from secure_fed.runtime.coordinator_half import Stage
from secure_fed.tasks.base import UNLABELLED


class GalaCoordinator(CoordinatorMethod):
    def script(self) -> list[Stage]:
        rest = [self.heads, self.adapt] if self.terms.extractor_changes else []
        mean = [self.feature_mean] if feature_mean_steps(self.terms) else []
        return [*mean, self.centroids, self.likeness, self.update, *rest]

    def centroids(self, round_: Round) -> None:
        if total := round_.secure_sum("centroids"):
            self.carry["mean_centroids"] = total.mean("centroids")

    @on_target
    def likeness(self, round_: Round) -> None:
        """Compute the target's class centroids, with which each site compares its own."""
        if "mean_centroids" in self.carry:
            self.extractor.load(self.model)
            features = self.extractor.features(self.target)
            p = logits(features, self.model["head"]).softmax(-1)
            own = unit_length(class_sums(features, p, clip=self.terms.private))
            self.carry["target_centroids"] = own
            round_.report(
                "domain_gap", (1 - similarity(self.carry["mean_centroids"], own)).tolist()
            )

    def mean_score(self) -> Tensor:
        """Return the sites' mean MDMGB+ score, from which each site derives its weight."""
        return similarity(self.carry["mean_centroids"], self.carry["target_centroids"]).sum()

    def update(self, round_: Round) -> None:
        if "target_centroids" in self.carry:
            self.carry["mean_score"] = self.mean_score()
        total = round_.secure_sum("update")
        self.carry.pop("mean_score", None)
        if total:
            self.add_to_extractor(total)
            if "head" in total.values:
                self.add("head", total.mean("head"))

    def heads(self, round_: Round) -> None:
        """Update the shared head, and keep IGD's two predictors for `adapt`."""
        total = round_.secure_sum("heads")
        if total is None:
            return
        before = self.model["head"]
        if "head" in total.values:  # under DP: the new head, against the last round's
            self.add("head", total.mean("head"))
            self.carry |= dict(zip(GROUP_HEADS, (self.model["head"].clone(), before), strict=True))
            return
        sizes = total.group_sizes or (len(total.survivors),) * 2
        for name, size in zip(GROUP_HEADS, sizes, strict=True):
            self.carry[name] = before + total.values[name] / size
        first, second = (total.values[name] for name in GROUP_HEADS)
        self.add("head", (first + second) / sum(sizes))

    @on_target
    def adapt(self, round_: Round) -> None:
        """Train the extractor alone, so that IGD's two predictors agree on the target."""
        extractor = self.extractor
        gala: GalaOptions = self.options
        if GROUP_HEADS[0] not in self.carry or round_.number <= gala.warmup * self.terms.rounds:
            return
        if not (gala.igd_weight or gala.balance_weight or extractor.statistics):
            return  # the target could change nothing
        before = self.on_target(self.model)
        first, second = (extractor.frozen(self.carry[name]) for name in GROUP_HEADS)
        mix = extractor.frozen(wanted_mix(before, gala.balance))

        def loss(x: Tensor, _: Tensor, generator: Generator) -> Tensor:
            if gala.igd == "paper":
                plain = other = extractor(x)
            else:
                with torch.no_grad():
                    plain = extractor(x)
                other = extractor(extractor.strong_view(x, generator))
            p = (gala.sharpen * logits(plain, first)).softmax(-1)
            q = logits(other, second).softmax(-1)
            apart, uneven = group_discrepancy(p, q), imbalance(q, mix)
            return gala.igd_weight * apart + gala.balance_weight * uneven

        rows = Rows(self.target, torch.full((len(self.target),), UNLABELLED))
        job = TrainingJob("target", round_.number, gala.target_epochs)
        self.trainer.descend(job, extractor.parameters(), loss, rows)
        self.keep_target_step(round_, before, extractor.state())
