"""Run the coordinator's half at a site, to work out what an honest coordinator sends next.

A replay starts from the state in which the newest sum of the history was asked for. It gives that
stage the checked total, and runs the stages that follow, until one asks for the requested sum. Any
sum on the way is missing from the history, and so has failed. A stage on the target is not run:
the coordinator's change takes its place.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from secure_fed.arrays import Named
from secure_fed.learning.tensor_files import in_group, unpack
from secure_fed.ledger.entries import TargetStep
from secure_fed.plan.grid import choose_grid, note_totals
from secure_fed.plan.plan import Plan
from secure_fed.plan.schedule import Schedule
from secure_fed.protocols.broadcast import Broadcast
from secure_fed.protocols.checked_totals import read_total
from secure_fed.protocols.errors import Code, ViolationError
from secure_fed.protocols.history import History
from secure_fed.protocols.messages import Position
from secure_fed.protocols.wire import RunContext
from secure_fed.runtime import target_steps
from secure_fed.runtime.assembly import coordinator_half, stages_of
from secure_fed.runtime.broadcasts import STATE, TARGET_STEPS, TOTAL, compose_broadcast
from secure_fed.runtime.coordinator_half import (
    CoordinatorHalf,
    OpenedSum,
    declared_step,
    has_network,
    is_on_target,
)
from secure_fed.runtime.final_file import final_file
from secure_fed.runtime.shared_state import SharedState

FINAL_MODEL = "final model"  # the part of a proposal that the sites are to sign


@dataclass(frozen=True)
class Replayed:
    """The parts that an honest coordinator sends, and the steps on the target that led to them."""

    parts: Broadcast
    target_steps: tuple[TargetStep, ...]


class Replay:
    """Replays one run. It holds nothing of a site's, so the sites of a simulation share one."""

    def __init__(self, plan: Plan, context: RunContext) -> None:
        self._plan, self._schedule = plan, Schedule(plan, context)
        self._lock = threading.Lock()
        self._last: tuple[object, Replayed] | None = None
        if not plan.is_replayed:
            return
        model = plan.model.model_copy(update={"start_from": None})  # a site lacks that file
        self._half = half = coordinator_half(replace(plan, model=model, device="cpu"), None)
        self._first = SharedState.of(half.model, half.carry, 1, 0, {}).encoded()
        if has_network(half):
            half.drop_front()

    def to_sum(
        self, history: History, base: bytes | None, shown: Broadcast, position: Position
    ) -> Replayed:
        """Return the parts of the broadcast for the sum at `position`.

        Args:
            history: The sums that have opened.
            base: The state in which the newest was asked for, or None for the run's first state.
            shown: The coordinator's parts, with that sum's checked total and any target steps.
            position: The sum that the coordinator asks for.

        Raises:
            ViolationError: If an honest coordinator would not ask for that sum next.
        """
        return self._remembered(history, base, shown, position.first, is_end=False)

    def to_end(
        self, history: History, base: bytes | None, shown: Broadcast, position: Position
    ) -> Replayed:
        """Return the final model of a run that ends just before `position`, as `to_sum` does."""
        return self._remembered(history, base, shown, position.first, is_end=True)

    def _remembered(
        self, history: History, base: bytes | None, shown: Broadcast, at: Position, *, is_end: bool
    ) -> Replayed:
        key = history.heads[-1], base, shown.digests.get(TARGET_STEPS), at, is_end
        total = shown.part(TOTAL) if history.links else b""
        steps = shown.part(TARGET_STEPS) if TARGET_STEPS in shown.digests else b""
        with self._lock:
            if self._last is None or self._last[0] != key:
                try:
                    run = _Run(self._plan, self._schedule, self._half, history, total, at)
                    tensors = self._plan.uses_torch
                    state = SharedState.parse(base or self._first, tensors=tensors)
                    changes = unpack(steps, tensors=tensors) if steps else {}
                    self._last = key, run.reach(state, changes, is_end=is_end)
                except (ViolationError, OSError, MemoryError):
                    raise
                except Exception as error:  # a stranger's tensors must not crash the site
                    problem = f"the coordinator's update cannot be replayed: {error!r:.200}"
                    raise ViolationError(Code.BAD_BROADCAST, problem) from error
            return self._last[1]


class _ReachedError(BaseException):
    """Leaves the stage that asks for the requested sum. No method's `except Exception` stops it."""


class _Run:
    """The `Round` that the replayed stages are given."""

    def __init__(
        self,
        plan: Plan,
        schedule: Schedule,
        half: CoordinatorHalf,
        history: History,
        total: bytes,
        until: Position,
    ) -> None:
        self._plan, self._schedule, self._half, self._until = plan, schedule, half, until
        self._history, self._total = history.without_newest(), total
        self._whole = history  # which it has once the newest total has been used
        self._sizes: dict[str, float] = {}
        self._has_asked = False
        self.number = 1

    def reach(self, state: SharedState, steps: Named, *, is_end: bool) -> Replayed:
        half, taken, number = self._half, list[TargetStep](), state.stage
        state.load_into(half)
        self.number, self._sizes = state.round, dict(state.update_sizes)
        stages, parts = stages_of(half), None
        while parts is None and self.number <= self._plan.rounds:
            stage, self._has_asked = stages[number], False
            if is_on_target(stage):
                taken += self._take_target_step(steps, number)
            else:
                parts = self._run(stage, number, is_end=is_end)
            number += 1
            if parts is None and number == len(stages):
                half.carry, number = {}, 0
                self.number = self._plan.rounds + 1 if half.finished else self.number + 1
        if parts is None and is_end and self._until == self._schedule.end:
            parts = Broadcast({FINAL_MODEL: final_file(self._plan, half, is_early=False)})
        if parts is None or (self._history is not self._whole and self._whole.links):
            raise ViolationError(Code.BAD_BROADCAST, "the method does not ask for this sum next")
        if steps:
            raise ViolationError(Code.BAD_BROADCAST, "a step on the target is not the method's")
        return Replayed(parts, tuple(taken))

    def _run(self, stage: Callable[[Any], None], number: int, *, is_end: bool) -> Broadcast | None:
        """Run a stage. If it asks for the requested sum, return the parts that go with that."""
        plan, half, before = self._plan, self._half, None
        if self.number == self._until.round:
            before = SharedState.of(half.model, half.carry, self.number, number, self._sizes)
        try:
            stage(self)
        except _ReachedError:
            assert before is not None
            if is_end:
                before.load_into(half)
                return Broadcast({FINAL_MODEL: final_file(plan, half, is_early=True)})
            step = self._schedule.step(self._until)
            grid = choose_grid(plan, step, self._sizes)
            own = compose_broadcast(**half.broadcast(step), grid=grid)
            return own.with_parts_of(Broadcast({STATE: before.encoded()}))
        return None

    def _take_target_step(self, steps: Named, stage: int) -> list[TargetStep]:
        half, changed = self._half, in_group(steps, prefix := f"{self.number}/{stage}/")
        for name in changed:
            del steps[prefix + name]
        try:
            norm, share = target_steps.measure(self._plan, half.model, changed)
        except ValueError as error:
            problem = f"the step on the target is refused, since {error}"
            raise ViolationError(Code.BAD_BROADCAST, problem) from None
        half.model |= (model := in_group(changed, "model/"))
        half.carry |= in_group(changed, "carry/")
        return [TargetStep(self.number, norm, share)] if model else []

    def report(self, name: str, value: Any) -> None:
        pass  # only the coordinator keeps metrics

    def secure_sum(self, step: str) -> OpenedSum | None:
        plan, opened = self._plan, self._schedule.opened(self.number, self._history)
        declared = declared_step(plan, step, opened, again=self._has_asked)
        if not declared.is_due(self.number) or declared.after not in (None, *opened):
            return None
        self._has_asked, position = True, self._schedule.position(self.number, step)
        if position == self._until:
            raise _ReachedError
        if self._whole.links and position == self._whole.links[-1].position:
            return self._newest(choose_grid(plan, declared, self._sizes))
        if position > self._until or plan.needs_every_sum:
            raise ViolationError(Code.BAD_BROADCAST, "the method does not ask for this sum next")
        return None

    def _newest(self, grid: bytes) -> OpenedSum:
        self._history = history = self._whole
        planned, survivors = (
            self._schedule.newest(history, grid),
            history.survivors(history.links[-1]),
        )
        values, bits = read_total(planned.spec.layout, self._total), self._plan.aggregation.bits
        note_totals(planned.step, bits, values, len(survivors), self._sizes)
        return OpenedSum.of(self._plan, planned, values, survivors)
