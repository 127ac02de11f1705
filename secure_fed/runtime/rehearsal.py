"""Run a user's method on made-up rows, and refuse it if it disagrees with its declaration.

The guarantees do not rest on this: a site sends only what the plan declares, whatever a method
returns. But a fault is better found now than after every site has read its data and paid its ε.
"""

import math
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from secure_fed.data.rows import Rows
from secure_fed.errors import InputError
from secure_fed.learning.extractor import Tensors
from secure_fed.learning.machine import seeded
from secure_fed.plan.declaration import DeclarationError
from secure_fed.plan.evaluation import HELD_OUT_STEPS
from secure_fed.plan.method import Method
from secure_fed.plan.plan import Plan
from secure_fed.plan.registry import BUILT_IN
from secure_fed.plan.steps import Step, Summand
from secure_fed.privacy.account import Account
from secure_fed.privacy.accounting import PrivacyPlan
from secure_fed.protocols.errors import ViolationError
from secure_fed.protocols.pods import form_groups
from secure_fed.runtime.assembly import coordinator_half, site_half
from secure_fed.runtime.broadcasts import StepInput, check_parts, compose_broadcast, read_parts
from secure_fed.runtime.coordinator_half import (
    CoordinatorHalf,
    OpenedSum,
    declared_step,
    is_on_target,
    with_verdicts,
)
from secure_fed.runtime.coordinator_method import CoordinatorMethod
from secure_fed.runtime.shared_state import SharedState
from secure_fed.runtime.site_half import SiteHalf
from secure_fed.runtime.site_method import SiteMethod
from secure_fed.runtime.target_steps import keep_target_step

_ROWS = 8
_BATCHES = 4


def rehearse(plan: Plan) -> None:
    """Run each step once, with one site standing in for all. Raise `InputError` on a fault."""
    _check_classes(plan)
    try:
        _play(plan, min(plan.sites), _made_up(plan), {min(s.rounds or [1]) for s in plan.steps})
    except InputError:
        raise
    except Exception as error:
        problem = f"it fails on {_ROWS} made-up rows ({type(error).__name__}: {error}); fix it"
        raise DeclarationError(plan.method, problem) from error


def check_memory(plan: Plan, name: str) -> None:
    """Under DP, play round 1 on made-up rows before the site's budget is charged.

    Raises:
        InputError: If this machine has too little memory for a batch.
    """
    if plan.private and issubclass(plan.declaration.half("site"), SiteMethod):
        _play(plan, name, _made_up(plan), set())


def check_bounds(plan: Plan, name: str, rows: Rows[Any]) -> str:
    """Say how near a trial came to the bounds. Raise `InputError` if it exceeded one."""
    share, summand = try_round(plan, name, rows)
    if share > 1:
        key = "statistics_bound" if summand.kind == "statistic" else "update_bound"
        raise InputError(
            f"in a trial on a few batches, {summand.name} passed its bound, so this site would "
            f"sit out; lower training.learning_rate, or raise aggregation.{key}"
        )
    return f"a trial on a few batches took at most {share:.1%} of any bound"


def try_round(plan: Plan, name: str, rows: Rows[Any]) -> tuple[float, Summand]:
    """Play round 1 on a few batches of a site's rows, and send nothing.

    Returns the summand that came nearest to its bound, and what share of that bound it took.
    """
    few = torch.randperm(len(rows), generator=seeded(0))[: _BATCHES * plan.training.batch_size]
    return max(_play(plan, name, rows.take(few).as_tensors(), set()), key=lambda pair: pair[0])


def _play(plan: Plan, name: str, rows: Rows, more_rounds: set[int]) -> list[tuple[float, Summand]]:
    # Only the coordinator has the file of a start model.
    plan = replace(plan, model=plan.model.model_copy(update={"start_from": None}))
    plan = replace(plan, view=None)  # made-up rows need not meet `where`
    target, reached = rows.x[: plan.shared_target_rows or _ROWS] if plan.target else None, []
    with torch.random.fork_rng(devices=[]):
        brief = tuple(replace(mechanism, per_round=1) for mechanism in plan.mechanisms(name))
        account = Account(PrivacyPlan(0, 0, brief)) if plan.private else None
        site = site_half(plan, name, (rows, rows), account, plan.seed)
        coordinator, memory = coordinator_half(plan, target), Tensors()
        is_doubted = plan.is_replayed and plan.method not in BUILT_IN
        twin = coordinator_half(plan, None) if is_doubted else None  # as a site has it
        for number in sorted({1, *more_rounds}):
            round_ = _RehearsedRound(plan, site, coordinator, memory, number)
            for place, stage in enumerate(coordinator.script()):
                before = SharedState.of(coordinator.model, coordinator.carry, number, place, {})
                round_.asked, round_.total = False, None
                stage(round_)
                if twin:
                    _check_replay(plan, coordinator, twin, before, round_)
            coordinator.carry = {}
            reached += round_.reached
    return reached


def _check_replay(
    plan: Plan,
    coordinator: CoordinatorHalf,
    twin: CoordinatorHalf,
    before: SharedState,
    round_: "_RehearsedRound",
) -> None:
    """Refuse a stage that has just run, unless sites could replay it or take its change."""
    stage, at = twin.script()[before.stage], (before.round, before.stage)
    name = getattr(stage, "__name__", before.stage)
    try:
        if is_on_target(stage):
            if round_.asked:
                raise ValueError("it asks for a sum")
            keep_target_step(plan, coordinator, before)
            return
        before.load_into(twin)
        stage(_RepeatedRound(round_.number, round_.total))
        ours, theirs = (SharedState.of(h.model, h.carry, *at, {}) for h in (coordinator, twin))
        if ours.encoded() != theirs.encoded():
            raise ValueError("it gives another result when it is run again with no target")
    except Exception as error:
        raise DeclarationError(
            plan.method,
            f"sites cannot replay its stage {name} ({error}); "
            "make it depend on the totals alone, mark it on_target, or remove replayed",
        ) from error


@dataclass
class _RepeatedRound:
    number: int
    total: OpenedSum | None

    def report(self, name: str, value: Any) -> None:
        pass

    def secure_sum(self, step: str) -> OpenedSum | None:
        return self.total


def _check_classes(plan: Plan) -> None:
    site, coordinator = plan.declaration.half("site"), plan.declaration.half("coordinator")
    trains = isinstance(plan.declaration, Method)
    bases = (SiteMethod, CoordinatorMethod) if trains else (SiteHalf, CoordinatorHalf)
    for half, base in zip((site, coordinator), bases, strict=True):
        if not (isinstance(half, type) and issubclass(half, base)):
            raise DeclarationError(plan.method, f"{half!r} is no {base.__name__}; subclass that")
    for name in {step.name for step in plan.steps} - set(HELD_OUT_STEPS):
        if hasattr(bases[0], name) or not callable(getattr(site, name, None)):
            problem = f"{site.__name__} has no method of its own for the step {name}; add one"
            raise DeclarationError(plan.method, problem)


def _made_up(plan: Plan) -> Rows:
    x = torch.rand(_ROWS, *plan.data.input_shape, generator=seeded(0))
    x = (255 * x).to(torch.uint8) if plan.data.kind == "images" else x
    if not plan.data.scaled:  # a category's place is a whole number
        x = torch.zeros_like(x, dtype=torch.float64)
    return Rows(x, plan.task.made_up_labels(_ROWS))


@dataclass
class _RehearsedRound:
    plan: Plan
    site: SiteHalf
    coordinator: CoordinatorHalf
    memory: Tensors
    number: int
    asked: bool = False
    total: OpenedSum | None = None  # a copy of what the stage was given
    opened: dict[str, tuple[str, ...]] = field(default_factory=dict)
    reached: list[tuple[float, Summand]] = field(default_factory=list)  # shares of the bounds

    def report(self, name: str, value: Any) -> None:
        pass

    def secure_sum(self, step: str) -> OpenedSum | None:
        plan, sites = self.plan, tuple(sorted(self.plan.sites))
        declared = declared_step(plan, step, self.opened, again=self.asked)
        self.asked = True
        if not declared.is_due(self.number) or declared.after not in (None, *self.opened):
            return None
        groups = None
        if declared.group_sums:
            groups = form_groups(sites, set(sites), plan.seed, self.number)
        parts = self._broadcast(declared)
        shares = groups.share(self.site.name) if groups else None
        given = StepInput.of(parts, self.number, b"", self.opened, shares)
        values = self.site.contribute(step, given, self.memory)
        self._check_sent(values, declared, in_groups=bool(groups))
        for each in declared.group_sums if groups else declared.sums:
            lengths = values[each.name].detach().double().abs().nan_to_num(math.inf, math.inf)
            self.reached.append((float(lengths.max()) / each.bound if each.size else 0, each))
        for name in declared.kept:
            self.memory[name] = self.memory.get(name, 0) + values[name]
        self.opened[step] = sites
        total = {name: len(sites) * value.detach().cpu().double() for name, value in values.items()}
        sizes = groups.sizes(set(sites)) if groups else None
        self.total = OpenedSum(with_verdicts(declared, total), sites, sizes)
        return deepcopy(self.total)

    def _broadcast(self, step: Step) -> Mapping[str, Tensors]:
        parts = read_parts(compose_broadcast(**self.coordinator.broadcast(step), grid=b""))
        try:
            check_parts(parts, [each for each in step.fields if each.is_due(self.opened)])
        except ViolationError as error:
            problem = f"in the step {step.name}, {error}; make model or carry hold it as declared"
            raise DeclarationError(self.plan.method, problem) from None
        return parts

    def _check_sent(self, values: object, step: Step, *, in_groups: bool) -> None:
        wanted = {s.name: tuple(s.shape) for s in (step.group_sums if in_groups else step.sums)}
        items = values.items() if isinstance(values, Mapping) else ()
        sent = {name: tuple(v.shape) for name, v in items if isinstance(v, Tensor)}
        for name in sorted(wanted.keys() | sent.keys() | {name for name, _ in items}):
            if name not in wanted or sent.get(name) != wanted[name]:
                raise DeclarationError(
                    self.plan.method,
                    f"in the step {step.name}, the site gives {_shown(sent.get(name))} as "
                    f"{name!r}, where {_shown(wanted.get(name))} is declared; make them agree",
                )


def _shown(shape: tuple[int, ...] | None) -> str:
    return "no tensor" if shape is None else f"a tensor of shape {shape}"
