"""The base class of a method's code at the coordinator."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from typing_extensions import TypeIs

from secure_fed.arrays import Named, all_of_kind, cast
from secure_fed.data.python_objects import is_instance
from secure_fed.plan.declaration import DeclarationError
from secure_fed.plan.plan import Plan
from secure_fed.plan.results import Result
from secure_fed.plan.schedule import PlannedSum
from secure_fed.plan.steps import EXTRACTOR, TARGET_ROWS, Step
from secure_fed.plan.terms import Terms
from secure_fed.privacy.accounting import plan_privacy
from secure_fed.protocols.fixed_point import Floats
from secure_fed.runtime.broadcasts import fill_fields

if TYPE_CHECKING:
    from torch import Tensor

    from secure_fed.runtime.coordinator_method import CoordinatorMethod

OWN = "own."  # begins the names in `model` and `carry` that the coordinator keeps to itself
_Marked = TypeVar("_Marked", bound=Callable[..., None])


@dataclass(frozen=True)
class OpenedSum:
    """The result of a secure sum.

    Attributes:
        values: Each summand's total, by name, in float64.
        survivors: The names of the sites that are in the sum.
        group_sizes: The size of each of the two groups, if the sum was split in groups.
    """

    values: Named
    survivors: tuple[str, ...]
    group_sizes: tuple[float, float] | None = None

    @classmethod
    def of(
        cls,
        plan: Plan,
        planned: PlannedSum,
        values: Mapping[str, Floats],
        survivors: tuple[str, ...],
    ) -> "OpenedSum":
        """Wrap the total of a sum that ran through the protocol."""
        sizes = planned.groups.sizes(set(survivors)) if planned.groups else None
        return cls(all_of_kind(values, tensors=plan.uses_torch), survivors, sizes)

    def mean(self, name: str) -> Any:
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


def size_of_change(terms: Terms, model: Named, changed: Named) -> tuple[float, float]:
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

    def __init__(self, terms: Terms, target: "Tensor | None") -> None:
        self.terms, self.options = terms, terms.options
        self.raw_target, self.sites = target, len(terms.sites)
        self.model: Named = {}
        self.carry: Named = {}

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

    def broadcast(self, step: Step) -> dict[str, Named]:
        """Return the step's fields, grouped by part. The runtime calls this."""
        target = {} if self.raw_target is None else {TARGET_ROWS: self.raw_target}
        return fill_fields(step.fields, self.model | self.carry | target)


def has_network(half: CoordinatorHalf) -> TypeIs["CoordinatorMethod"]:
    """Return whether this is a `CoordinatorMethod`, without importing that class and torch."""
    return is_instance(half, "secure_fed.runtime.coordinator_method", "CoordinatorMethod")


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


def with_verdicts(step: Step, totals: Named) -> Named:
    """Replace the plain total of each `test` by its verdict, for sums that skip the protocol."""
    tests = [each for each in step.sums if each.kind == "test"]
    return totals | {
        each.name: cast(
            (totals[each.name] == 0) | (totals[each.name] >= (each.least or 1)), "float64"
        )
        for each in tests
    }
