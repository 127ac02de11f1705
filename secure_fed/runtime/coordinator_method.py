"""The base class of the coordinator's code in a method that trains a network."""

from functools import cached_property

from torch import Tensor, nn

from secure_fed.learning import adaptation
from secure_fed.learning.collapse import measures_of, sign_of_collapse
from secure_fed.learning.extractor import Tensors
from secure_fed.learning.heads import ensemble_head
from secure_fed.learning.machine import seeded
from secure_fed.learning.model import pack_model
from secure_fed.learning.pixel_extractor import extractor_for
from secure_fed.learning.start import first_model
from secure_fed.learning.trainer import SgdTrainer
from secure_fed.plan.feature_mean import FEATURE_MEAN
from secure_fed.plan.plan import Plan
from secure_fed.plan.steps import EXTRACTOR
from secure_fed.plan.terms import Terms
from secure_fed.runtime.coordinator_half import (
    OWN,
    CoordinatorHalf,
    OpenedSum,
    Round,
    size_of_change,
)

_BEST = f"{OWN}best_measures"


class CoordinatorMethod(CoordinatorHalf):
    """The `CoordinatorHalf` of a method with a network. `model` has `extractor.*` and `head`.

    Attributes:
        extractor: A working copy of the network.
        trainer: A trainer without DP, for training on the target.
    """

    model: Tensors
    carry: Tensors

    def __init__(self, terms: Terms, target: Tensor | None, trainer: SgdTrainer) -> None:
        super().__init__(terms, target)
        self.trainer, self.extractor = trainer, extractor_for(terms)
        self.model = first_model(terms, self.extractor)

    @cached_property
    def target(self) -> Tensor:
        """The target's rows, as the extractor takes them. It has no labels."""
        if self.raw_target is None:
            raise ValueError("there is no target here")
        return self.extractor.prepare(self.raw_target)

    def on_target(self, model: Tensors) -> Tensor:
        """Load a model into the extractor, and return its probabilities for the target."""
        self.extractor.load(model)
        p = self.extractor.probabilities(self.target, ensemble_head(model, self.sites))
        return p.flatten(0, -2)  # of images with masks, each sampled pixel is a row

    def feature_mean(self, round_: Round) -> None:
        """Sum the sites' mean features, and keep the result for `adapt_head`."""
        if total := round_.secure_sum(FEATURE_MEAN):
            self.model[FEATURE_MEAN] = total.mean(FEATURE_MEAN).float()

    def first_guess(self, features: Tensor) -> Tensor:
        """Return the head that first labels the target in `adapt_head`. It may be overridden."""
        head, plan = ensemble_head(self.model, self.sites), self.terms
        releases = plan.main_step.releases if isinstance(plan, Plan) and plan.private else ()
        by_dp_sgd = any(release.epochs for release in releases)
        return adaptation.steadied(head, features) if by_dp_sgd else head

    def adapt_head(self, target: Tensor) -> str | None:
        """Adapt the head to the target after the last sum. Return None, or why it was not."""
        if len(target) < (fewest := adaptation.fewest_rows(self.terms.outputs)):
            return f"the target has under {fewest} rows"
        self.extractor.load(self.model)
        sample = adaptation.sample_of(len(target), seeded(self.terms.seed, "adaptation"))
        features = self.extractor.features(target[sample])
        if not features.isfinite().all():
            return "the target's features are not finite"
        before = ensemble_head(self.model, self.sites)
        guide, sites_mean = self.first_guess(features), self.model.get(FEATURE_MEAN)
        head = adaptation.adapted_head(features, before, guide, sites_mean)
        if isinstance(head, str):
            return head
        self.model.pop("target_head", None)
        self.model["head"] = head
        return None

    def keep_target_step(self, round_: Round, before: Tensor, changes: Tensors) -> None:
        """Take the changes into the model, unless its predictions collapse.

        They are compared with `before`, and with the best that the whole run has had. A step that
        is longer than the sites allow is shortened.
        """
        measures = measures_of(before).nan_to_num()
        self.model[_BEST] = measures.maximum(self.model.get(_BEST, measures))
        if sign := self._sign_of_ruin(before, changes):
            round_.report("target_step_undone", sign)
            return
        most = self.terms.aggregation.max_target_step
        share = size_of_change(self.terms, self.model, changes)[1]
        for name in changes.keys() - self.extractor.statistics if share > most else ():
            start = self.model.get(name, self.model["head"])
            changes[name] = start.lerp(changes[name], most / share)
        self.model = self.model | changes

    def _sign_of_ruin(self, before: Tensor, changes: Tensors) -> str | None:
        if not all(value.isfinite().all() for value in changes.values()):
            return "a parameter was no longer finite"
        for name in changes.keys() - self.extractor.statistics:
            moved = changes[name] - self.model.get(name, self.model["head"])
            if (moved.abs() > self.terms.aggregation.update_bound).any():
                return "a parameter moved further than aggregation.update_bound"
        return sign_of_collapse(before, self.on_target(self.model | changes), self.model[_BEST])

    def drop_front(self) -> None:
        """Free the frozen front's memory, in a replay, where no row passes it."""
        self.extractor.front = nn.Identity()

    def packed_model(self, plan: Plan, *, is_adapted: bool = False) -> bytes:
        """Return the model's file. The runtime calls this."""
        return pack_model(plan, self.model, is_adapted=is_adapted)

    def add_to_extractor(self, total: OpenedSum, total_weight: float | None = None) -> None:
        """Add the summed changes to the extractor, divided by `total_weight` or the survivors."""
        contributors = len(total.survivors)
        divisor = total_weight or contributors
        for name, summed in total.values.items():
            if name.startswith(EXTRACTOR):
                unweighted = name in self.extractor.statistics
                unit = self.extractor.unit(name, self.model)
                self.add(name, unit * summed / (contributors if unweighted else divisor))
                if name.endswith("running_var"):  # rounding can take a tiny variance below zero
                    self.model[name].clamp_(min=0)

    def add(self, name: str, delta: Tensor) -> None:
        """Add `delta` to the model's tensor of this name."""
        self.model[name] = (self.model[name] + delta).float()
