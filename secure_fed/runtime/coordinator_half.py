"""The base classes of a method's code at the coordinator."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from secure_fed.learning import adaptation
from secure_fed.learning.collapse import measures_of, sign_of_collapse
from secure_fed.learning.extractor import Tensors
from secure_fed.learning.heads import ensemble_head
from secure_fed.learning.machine import seeded
from secure_fed.learning.pixel_extractor import extractor_for
from secure_fed.learning.start import first_model
from secure_fed.learning.trainer import SgdTrainer
from secure_fed.plan.declaration import DeclarationError
from secure_fed.plan.feature_mean import FEATURE_MEAN
from secure_fed.plan.plan import Plan
from secure_fed.plan.results import Result
from secure_fed.plan.schedule import PlannedSum
from secure_fed.plan.steps import EXTRACTOR, TARGET_ROWS, Step
from secure_fed.plan.terms import Terms
from secure_fed.privacy.accounting import plan_privacy
from secure_fed.protocols.fixed_point import Floats
from secure_fed.runtime.broadcasts import fill_fields

OWN = "own."  # begins the names in `model` and `carry` that the coordinator keeps to itself
_BEST = f"{OWN}best_measures"
_Marked = TypeVar("_Marked", bound=Callable[..., None])


@dataclass(frozen=True)
class OpenedSum:
    """The result of a secure sum.

    Attributes:
        values: Each summand's total, by name, in float64.
        survivors: The names of the sites that are in the sum.
        group_sizes: The size of each of the two groups, if the sum was split in groups.
    """

    values: Tensors
    survivors: tuple[str, ...]
    group_sizes: tuple[float, float] | None = None

    @classmethod
    def of(
        cls, planned: PlannedSum, values: Mapping[str, Floats], survivors: tuple[str, ...]
    ) -> "OpenedSum":
        """Wrap the total of a sum that ran through the protocol."""
        tensors = {name: torch.from_numpy(np.asarray(value)) for name, value in values.items()}
        sizes = planned.groups.sizes(set(survivors)) if planned.groups else None
        return cls(tensors, survivors, sizes)

    def mean(self, name: str) -> Tensor:
        """Return the named summand's total, divided by the number of survivors."""
        return self.values[name] / len(self.survivors)


Sum = OpenedSum  # its name in `secure_fed.methods`, where there is no other kind of sum


class Round(Protocol):
    """The round in progress, through which a stage asks the sites for a sum."""

    @property
    def number(self) -> int:
        """The round's number, from 1."""

    def secure_sum(self, step: str) -> OpenedSum | None:
        """Broadcast a step's fields from the method's `model`, `carry` and target, and sum.

        Args:
            step: The name of a declared `Step`.

        Returns:
            The sum, or None if it fails or if the step is not due in this round.

        Raises:
            InputError: If the step is not declared, or is asked for out of the declared order.
        """

    def report(self, name: str, value: Any) -> None:
        """Record `value` under `name` in this round's metrics. It must be valid as JSON."""


Stage = Callable[[Round], None]


def on_target(stage: _Marked) -> _Marked:
    """Mark a stage of a `replayed` method as one that reads the target, and that sites cannot run.

    It may ask for no sum. It may change the shared model within `aggregation.max_target_step`, and
    put fields that are declared `from_target` in `carry`. Those changes go to the sites. Anything
    else that it keeps must have a name that begins with "own.", and stays at the coordinator.

    Args:
        stage: A function of the method's class, to be listed in its `script`.

    Returns:
        The same function.
    """
    vars(stage)["reads_target"] = True
    return stage


def is_on_target(stage: Stage) -> bool:
    """Return whether a stage is marked with `on_target`."""
    return hasattr(stage, "reads_target")


def size_of_change(terms: Terms, model: Tensors, changed: Tensors) -> tuple[float, float]:
    """Return the L2 norm of a change to the parameters, and its share of the model's own norm.

    Running statistics do not count. A head that is new counts by its distance from the shared one.
    """
    statistics = {EXTRACTOR + name for name, _ in terms.network.statistics}
    names = [EXTRACTOR + name for name, _ in terms.network.parameters]
    own = math.hypot(*(float(model[k].double().norm()) for k in (*names, "head") if k in model))
    moves = (
        v.double() - model.get(k, model.get("head", 0))
        for k, v in changed.items()
        if k not in statistics
    )
    norm = math.hypot(*(float(move.norm()) for move in moves))
    return norm, norm / own if own else math.inf if norm else 0.0


class CoordinatorHalf:
    """The base class of a method's code at the coordinator. A subclass defines `script`.

    A stage asks for at most one secure sum, and the stages ask in the declared order. They keep
    their state in `model` and `carry`, from which a step's fields are broadcast by name.

    Attributes:
        terms: The study's public values.
        options: The method's own section of the study.
        sites: The number of sites.
        model: Tensors that last for the whole run. They are saved after each stage, and those
            that `model_fields` declares become the run's model.
        carry: Tensors that are saved in the same way, but are dropped at the end of each round.
    """

    def __init__(self, terms: Terms, target: Tensor | None) -> None:
        self.terms, self.options = terms, terms.options
        self.raw_target, self.sites = target, len(terms.sites)
        self.model: Tensors = {}
        self.carry: Tensors = {}

    def script(self) -> list[Stage]:
        """Return the stages of every round. Each is a function that takes the `Round`."""
        raise NotImplementedError("the coordinator's half needs a method script")

    @property
    def finished(self) -> bool:
        """Whether the remaining rounds can be skipped. The runtime asks after each round."""
        return False

    def results(self) -> Sequence[Result]:
        """Return what the run publishes beside its model. Compute it from `model` alone.

        Raises:
            InputError: To say why there is no result. The run then ends with no model.
        """
        return ()

    def noise_in(self, total: OpenedSum, release: str) -> float:
        """Return the standard deviation of DP's noise in each value of a release's sum."""
        plan = self.terms
        if not (isinstance(plan, Plan) and plan.private):
            return 0.0
        added = (plan_privacy(plan, site)[release] for site in total.survivors)
        return math.hypot(*(each.own_deviation for each in added))

    def broadcast(self, step: Step) -> dict[str, Tensors]:
        """Return the step's fields, grouped by part. The runtime calls this."""
        target = {} if self.raw_target is None else {TARGET_ROWS: self.raw_target}
        return fill_fields(step.fields, self.model | self.carry | target)


class CoordinatorMethod(CoordinatorHalf):
    """The `CoordinatorHalf` of a method with a network. `model` has `extractor.*` and `head`.

    Attributes:
        extractor: A working copy of the network.
        trainer: A trainer without DP, for training on the target.
    """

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


def declared_step(plan: Plan, name: str, opened: Collection[str], *, again: bool) -> Step:
    """Return the step that a stage asks for. `again` says that the stage has asked before."""
    names = [step.name for step in plan.steps]
    if name not in names:
        problem = f"its coordinator asks for the sum {name!r}; declare a Step of that name"
    elif again or set(opened) & set(names[names.index(name) :]):
        problem = (
            f"its coordinator asks for {name} out of turn; ask once a stage, in declared order"
        )
    else:
        return plan.steps[names.index(name)]
    raise DeclarationError(plan.method, problem)


def with_verdicts(step: Step, totals: Tensors) -> Tensors:
    """Replace the plain total of each `test` by its verdict, for sums that skip the protocol."""
    tests = [each for each in step.sums if each.kind == "test"]
    return totals | {
        each.name: ((totals[each.name] == 0) | (totals[each.name] >= (each.least or 1))).double()
        for each in tests
    }
