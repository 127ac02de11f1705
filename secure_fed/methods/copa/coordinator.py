"""COPA at the coordinator. `model["head"]` is the mean of all sites' heads."""

import torch
from torch import Tensor

from secure_fed.data.rows import Rows
from secure_fed.learning.heads import ensemble_head, pseudo_labels
from secure_fed.learning.objective import Objective
from secure_fed.learning.pixel_extractor import PixelExtractor
from secure_fed.learning.trainer import SgdTrainer, TrainingJob
from secure_fed.methods import CoordinatorMethod, Round, Terms, on_target
from secure_fed.plan.feature_mean import feature_mean_steps
from secure_fed.runtime.coordinator_half import Stage
from secure_fed.tasks.base import UNLABELLED

_MIN_PSEUDO_LABELS = 8


class CopaDgCoordinator(CoordinatorMethod):
    def __init__(self, terms: Terms, target: Tensor | None, trainer: SgdTrainer) -> None:
        super().__init__(terms, target, trainer)
        self.model["initial_head"] = self.model["head"].clone()

    def script(self) -> list[Stage]:
        return [self.update]

    def update(self, round_: Round) -> None:
        if total := round_.secure_sum("update"):
            self.add_to_extractor(total)
            # Over the whole roster: the head of a site that dropped out has not moved.
            self.add("head", total.values["head"] / self.sites)
            self.carry["updated"] = torch.tensor(True)


class CopaCoordinator(CopaDgCoordinator):
    def script(self) -> list[Stage]:
        mean = [self.feature_mean] if feature_mean_steps(self.terms) else []
        scores = [self.scores, self.labels] if self.terms.shared_target_rows else []
        # A head alone would only learn its own mistakes from its pseudo-labels.
        adapt = [] if self.terms.has_fixed_features else [self.adapt]
        return [*mean, *scores, self.agreement, self.update, *adapt]

    def scores(self, round_: Round) -> None:
        if total := round_.secure_sum("scores"):
            self.carry["mean_scores"] = total.mean("scores")

    @on_target
    def labels(self, round_: Round) -> None:
        if "mean_scores" in self.carry:
            p = self.carry["mean_scores"][: len(self.target)]
            self.carry["pseudo_labels"] = pseudo_labels(p, self.options.confidence)

    def agreement(self, round_: Round) -> None:
        if total := round_.secure_sum("agreement"):
            self.carry["agreement_total"] = total.values["agreement"]
            round_.report("mean_agreement", float(total.mean("agreement")))

    @on_target
    def adapt(self, round_: Round) -> None:
        """Fine-tune the extractor and the target's head on the target's pseudo-labels."""
        if "updated" not in self.carry:
            return
        extractor, copa = self.extractor, self.options
        before = self.on_target(self.model)
        labels = self.carry.get("pseudo_labels")
        if isinstance(extractor, PixelExtractor):
            head = ensemble_head(self.model, self.sites)
            labels = extractor.confident_masks(self.target, head, copa.confidence)
        elif labels is None:
            labels = pseudo_labels(before, copa.confidence)
        confident = labels[labels != UNLABELLED]
        round_.report("pseudo_labels", len(confident))
        if len(confident) < _MIN_PSEUDO_LABELS or confident.min() == confident.max():
            return  # training on one class would teach the model to say nothing else
        own = extractor.trainable(self.model.get("target_head", self.model["head"]))
        frozen = [(copa.peer_weight, extractor.frozen(self.model["head"]))]
        objective = Objective(extractor, own, "both", frozen)
        job = TrainingJob("target", round_.number, copa.target_epochs)
        self.trainer.fit(job, objective, Rows(self.target, labels).labelled())
        changes = extractor.state() | {"target_head": own.detach().cpu()}
        self.keep_target_step(round_, before, changes)
