"""Lay out the sum at each position of a run. Both sides derive it from the plan and history."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from secure_fed.plan.grid import GRID, on_grid, updates_of
from secure_fed.plan.plan import Plan
from secure_fed.plan.steps import Field, Step
from secure_fed.protocols.backend import Backend, SumSpec
from secure_fed.protocols.broadcast import Broadcast
from secure_fed.protocols.errors import Code, ViolationError
from secure_fed.protocols.fixed_point import Layout
from secure_fed.protocols.history import History
from secure_fed.protocols.messages import Position
from secure_fed.protocols.pods import Groups, form_groups
from secure_fed.protocols.wire import RunContext


@dataclass(frozen=True)
class PlannedSum:
    """The sum of one step in one round, given the sums that have opened before it."""

    step: Step
    spec: SumSpec
    backend: Backend
    groups: Groups | None
    opened: Mapping[str, tuple[str, ...]]  # the round's earlier sums in history -> survivors

    @property
    def fields(self) -> list[Field]:
        """The tensors that the broadcast for this sum holds."""
        return [declared for declared in self.step.fields if declared.is_due(self.opened)]


class Schedule:
    """A plan's steps, laid out over the rounds of one run."""

    def __init__(self, plan: Plan, context: RunContext) -> None:
        self._plan, self._context, self.steps = plan, context, plan.steps
        self.end = Position(plan.rounds + 1, 0)

    def position(self, round_: int, step: str) -> Position:
        """Return the position of the named step in this round."""
        return Position(round_, [known.name for known in self.steps].index(step))

    def step(self, position: Position) -> Step:
        """Return the step at a position. Raise `ViolationError` if the plan has none there."""
        if not (1 <= position.round <= self._plan.rounds and position.step < len(self.steps)):
            raise ViolationError(Code.POLICY, "the study has no such round or step")
        if not self.steps[position.step].is_due(position.round):
            raise ViolationError(Code.POLICY, "the study does not have this step in this round")
        return self.steps[position.step]

    def following(self, position: Position) -> Position | None:
        """Return the position of the plan's next sum, if any. A method may skip that sum."""
        later = (
            Position(round_, number)
            for round_ in range(position.round, self._plan.rounds + 1)
            for number, step in enumerate(self.steps)
            if step.is_due(round_)
        )
        return next((each for each in later if each > position), None)

    def opened(self, round_: int, history: History) -> dict[str, tuple[str, ...]]:
        """Return the survivors of each of this round's steps whose sum has opened."""
        return {
            self.step(link.position).name: history.survivors(link)
            for link in history.links[-len(self.steps) :]
            if link.position.round == round_
        }

    def plan(
        self, position: Position, broadcast: Broadcast, history: History | None = None
    ) -> PlannedSum:
        """Lay out the sum at a position. Raise `ViolationError` if history does not allow it."""
        history = history or History(self._context)
        return self._lay_out(position, broadcast.digest, broadcast.parts.get(GRID), history)

    def newest(self, history: History, grid: bytes = b"") -> PlannedSum:
        """Lay out the history's newest sum again. Its `grid` matters only for reading its total."""
        link = history.links[-1]
        return self._lay_out(link.position, link.broadcast, grid or None, history.without_newest())

    def _lay_out(
        self, position: Position, broadcast: bytes, grid: bytes | None, history: History
    ) -> PlannedSum:
        plan, step, sites = self._plan, self.step(position), self._context.sites
        opened, groups = self.opened(position.round, history), None
        if step.after and step.after not in opened:
            raise ViolationError(Code.BAD_HISTORY, f"history lacks this round's {step.after} sum")
        if step.group_sums and step.after:
            groups = form_groups(sites, set(opened[step.after]), plan.seed, position.round)
        segments = step.by_group if groups else step.segments
        updates = updates_of(step, plan.aggregation.bits)
        layout = Layout(on_grid(segments, updates, grid), len(sites))
        # A test opens only if all whom it counts upload, so it counts those in the last sum.
        tested = history.survivors(history.links[-1]) if history.links else sites
        threshold, bound = plan.aggregation.threshold, history.bind(broadcast)
        spec = SumSpec(self._context, position, layout, threshold, bound, tested=tested)
        if groups:
            spec = replace(spec, admits=groups.admits)
        backend = plan.backend(step, in_groups=bool(groups)).load()
        return PlannedSum(step, spec, backend, groups, opened)
