"""Several analyses at the coordinator. Each has its own solver, and they share the sums."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from secure_fed.analyses.composite.clearance import Clearance
from secure_fed.analyses.composite.flow import COUNTS, TESTS, Flow
from secure_fed.analyses.composite.limits import limited_pairs, limits_test
from secure_fed.analyses.composite.naming import speaking_for
from secure_fed.analyses.composite.overview import overview
from secure_fed.analyses.composite.questions import OVERLAPS, Questionnaire
from secure_fed.analyses.composite.steps import (
    ACTIVE,
    FULL,
    NESTED,
    JointStep,
    joint_steps,
    wave_of,
)
from secure_fed.analyses.inference.halves import Arrays, floats
from secure_fed.analyses.solver import Solver
from secure_fed.errors import InputError
from secure_fed.learning.tensor_files import in_group
from secure_fed.methods import CoordinatorHalf, Result, Round, Section
from secure_fed.plan.members import Member
from secure_fed.plan.plan import Plan
from secure_fed.plan.results import Chapter
from secure_fed.runtime.coordinator_half import OpenedSum, Stage
from secure_fed.study.keys.spelling import listing

# No analysis's name begins with a dot.
_STATES, _FIRST_ROUNDS = ".states", ".first rounds"
_OVERLAPS, _FLOW = f".{OVERLAPS}/", f".{COUNTS}/"
_BROKE = (
    "its sums gave numbers that cannot be computed with; look for extreme values in its columns, "
    "or give it fewer terms"
)
_AT_THE_LIMIT = (
    "its weights differ from an earlier analysis's only in the patients who reach a "
    "weighting.limit, and those are too few or at too few sites, so the analyses' sums would "
    "subtract to theirs; lower that limit, or give both the same"
)

log = logging.getLogger("secure_fed")


class _State(IntEnum):
    WAITING = 0
    RUNNING = 1
    OVER = 2  # its own solver has its results, or the reason why there are none
    REFUSED = 3
    WITHOUT_WEIGHTS = 4
    BROKEN = 5
    FEW_AT_THE_LIMIT = 6


class CompositeSolver(CoordinatorHalf):
    """Tests how the analyses overlap, and then runs each wave of them side by side.

    `model` has each analysis's own state under its prefix, so that a run resumes from it.
    """

    def __init__(self, plan: Plan, target: Any) -> None:
        super().__init__(plan, target)
        self._members, self._joint = plan.members, joint_steps(plan.members)
        self._places = {member.name: place for place, member in enumerate(plan.members)}
        self._form = None if plan.private else Questionnaire(plan.members)
        self._flow = Flow(plan)
        self._latest: tuple[int, Clearance] | None = None  # kept until another test opens
        self._solvers: dict[str, Solver] = {}
        for member in plan.members:
            solver = member.plan.declaration.half("coordinator")(member.plan, None)
            self._solvers[member.name] = solver
            self._keep(member, solver)
        for name in (_STATES, _FIRST_ROUNDS):
            self.model[name] = np.zeros(len(plan.members), np.int64)

    def solver_of(self, member: Member) -> Solver:
        """Return an analysis's own solver, in its present state."""
        solver = self._solvers[member.name]
        solver.model, solver.carry = in_group(self.model, member.prefix), {}
        return solver

    def _keep(self, member: Member, solver: Solver) -> None:
        self.model |= {member.prefix + name: value for name, value in solver.model.items()}

    def _state(self, member: Member) -> _State:
        return _State(int(self.model[_STATES][self._places[member.name]]))

    def _set(self, member: Member, key: str, value: int) -> None:
        self.model[key][self._places[member.name]] = value

    def _own_round(self, member: Member, round_: int) -> int:
        return round_ + 1 - int(self.model[_FIRST_ROUNDS][self._places[member.name]])

    @contextmanager
    def _alone(self, member: Member) -> Iterator[None]:
        """Let a numerical failure end this analysis, and no other."""
        try:
            with speaking_for(member):
                yield
        except (ArithmeticError, ValueError):
            log.debug("the analysis %r broke off", member.name, exc_info=True)
            self._set(member, _STATES, _State.BROKEN)

    def script(self) -> list[Stage]:
        def named(joint: JointStep) -> Stage:
            def stage(round_: Round) -> None:
                self._run(joint, round_)

            stage.__name__ = joint.name
            return stage

        counts = [self.flow_tests, self.flow] * bool(self._flow.criteria)
        return [*counts, *[self.overlaps] * bool(self._form), *map(named, self._joint)]

    def flow_tests(self, round_: Round) -> None:
        """Test the rows that each of the study's inclusion criteria leaves out."""
        if total := round_.secure_sum(TESTS):
            self.carry = floats({"shown": self._flow.shown(total.values)})

    def flow(self, round_: Round) -> None:
        """Count those that passed."""
        if self.carry and (total := round_.secure_sum(COUNTS)):
            self.model |= {_FLOW + k: v for k, v in (self.carry | total.values).items()}
        self.carry = {}

    def _clearance(self) -> Clearance | None:
        tests = in_group(self.model, _OVERLAPS)
        count = len({key.partition("/")[0] for key in tests})
        if self._form and (self._latest is None or self._latest[0] != count):
            sums = [in_group(tests, f"{number}/") for number in range(count)]
            self._latest = count, Clearance(self._members, self._form, sums)
        return self._latest[1] if self._latest else None

    def overlaps(self, round_: Round) -> None:
        """Ask the next questions on how the analyses overlap, if any are left."""
        found, form = self._clearance(), self._form
        if not (found and form and found.wanted and self._latest):
            return
        self.carry, number = floats(form.fields(found.wanted)), self._latest[0]
        if total := round_.secure_sum(OVERLAPS):
            opened = (self.carry | total.values).items()
            self.model |= {f"{_OVERLAPS}{number}/{k}": v.astype(np.int16) for k, v in opened}
            self.model[f"{_OVERLAPS}{number}/cells"] = self.carry["cells"].astype(np.int64)
        self.carry = {}

    def _run(self, joint: JointStep, round_: Round) -> None:
        if joint.is_first:
            self._begin(joint.wave, round_.number)
        self.carry, asked = {}, list[tuple[Member, str, Arrays]]()
        for member, step in joint.parts:
            is_due = step.is_due(self._own_round(member, round_.number))
            if self._state(member) is _State.RUNNING and is_due:
                with self._alone(member):
                    if (fields := self._request(member, step.name)) is not None:
                        asked.append((member, step.name, fields))
        if asked:
            for member, _, fields in asked:
                self.carry |= {member.prefix + name: value for name, value in fields.items()}
            names = [member.name for member, *_ in asked]
            self.carry[ACTIVE] = np.array([each.name in names for each in self._members])
            if found := self._clearance():
                self.carry[NESTED] = found.nested()
            total = round_.secure_sum(joint.name)
            for each in asked:
                self._take(*each, total, round_.number)
            if total and joint.wave and joint.is_first:
                self._compare_limits(total)
        self.carry = {}
        if joint is self._joint[-1]:
            self._end_round(round_.number)

    def _request(self, member: Member, step: str) -> Arrays | None:
        fields = self.solver_of(member).fields_for(step)
        if fields and not all(np.isfinite(value).all() for value in fields.values()):
            raise FloatingPointError("the sites would refuse this broadcast")
        return fields

    def _take(
        self, member: Member, step: str, fields: Arrays, total: OpenedSum | None, round_: int
    ) -> None:
        with self._alone(member):
            solver = self.solver_of(member)
            if total:
                own = OpenedSum(in_group(total.values, member.prefix), total.survivors)
                solver.keep_sum(step, fields, own, partial(self._noise, member, total))
            solver.settle(step, self._own_round(member, round_))
            fitted = member.plan.declaration.own_model(member.plan)
            if not all(np.isfinite(solver.model[each.name]).all() for each in fitted):
                raise FloatingPointError("the sites would refuse this model")
            self._keep(member, solver)

    def _compare_limits(self, total: OpenedSum) -> None:
        failed = limits_test(self._members).verdicts(total.values).failed
        for pair in compress(limited_pairs(self._members), failed):
            first, later = (self._members[place] for place in pair)
            if self._state(first) is _State.RUNNING:
                self._set(later, _STATES, _State.FEW_AT_THE_LIMIT)

    def _noise(self, member: Member, total: OpenedSum, release: str) -> float:
        return self.noise_in(total, member.prefix + release)

    def _begin(self, wave: int, round_: int) -> None:
        """Begin a wave, once the tests are done and the fits that give its weights are over."""
        own = [m for m in self._members if wave_of(m) == wave]
        if self._state(own[0]) is not _State.WAITING:
            return
        found = self._clearance()
        sources = [self._members[self._places[m.source]] for m in own if m.source]
        if (found and found.wanted) or any(self._state(m) <= _State.RUNNING for m in sources):
            return
        failed = {each.name for each in sources if self._chapter(each, quietly=True).problems}
        for member in own:
            state = _State.WITHOUT_WEIGHTS if member.source in failed else _State.RUNNING
            is_refused = found and self._places[member.name] in found.refusals
            self._set(member, _STATES, _State.REFUSED if is_refused else state)
            self._set(member, _FIRST_ROUNDS, round_)
            if member.source and self._state(member) is _State.RUNNING:
                solver = self.solver_of(member)
                solver.weigh_by(self.solver_of(self._members[self._places[member.source]]))
                self._keep(member, solver)

    def _end_round(self, round_: int) -> None:
        for member in (each for each in self._members if self._state(each) is _State.RUNNING):
            with self._alone(member):
                is_last = self._own_round(member, round_) == member.plan.rounds
                if is_last or self.solver_of(member).finished:
                    self._set(member, _STATES, _State.OVER)

    @property
    def finished(self) -> bool:
        return all(self._state(member) > _State.RUNNING for member in self._members)

    def _chapter(self, member: Member, *, quietly: bool = False) -> Chapter:
        results: Sequence[Result] = ()
        state, found = self._state(member), self._clearance()
        if state is _State.REFUSED and found:
            problems: Sequence[str] = [found.refusals[self._places[member.name]]]
        elif state is _State.WITHOUT_WEIGHTS:
            problems = [f"its weights come from {member.source!r}, which failed; mend that first"]
        elif state is _State.FEW_AT_THE_LIMIT:
            problems = [_AT_THE_LIMIT]
        elif state is _State.OVER:
            try:
                with speaking_for(member, quietly=quietly):
                    results, problems = self.solver_of(member).results(), ()
                results = [*results, *self._on_bins(member)]
            except InputError as error:
                problems = error.problems
            except (ArithmeticError, ValueError):
                log.debug("the analysis %r broke off", member.name, exc_info=True)
                problems = [_BROKE]
        else:
            problems = [_BROKE]
        return Chapter(member.name, member.title, results, [*map(member.about, problems)])

    def _on_bins(self, member: Member) -> list[Section]:
        found = self._clearance()
        if not (found and any(s.name == FULL for step in member.plan.steps for s in step.sums)):
            return []
        others = list(compress(self._places, found.nested()[self._places[member.name]]))
        text = (
            f"This cohort and that of {listing(others)} lie one within the other. So each bin "
            "behind this analysis's medians and curves must also hold enough of the patients "
            "between them. If those are few, the bins are wide, and the medians and curves rough."
        )
        return [Section("Wider bins", [text])] if others else []

    def results(self) -> Sequence[Result]:
        chapters = [self._chapter(member) for member in self._members]
        counts = in_group(self.model, _FLOW)
        return overview(self._members, chapters, [*self._flow.results(counts)] if counts else [])
