"""Rounds that the method's real coordinator runs by the rules, with a record of every sum."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from secure_fed.arrays import all_of_kind
from secure_fed.learning.extractor import Tensors
from secure_fed.protocols.broadcast import Broadcast
from secure_fed.protocols.errors import AttemptFailedError
from secure_fed.runtime.assembly import coordinator_half
from secure_fed.runtime.broadcasts import compose_broadcast
from secure_fed.runtime.coordinator_half import OpenedSum
from secure_fed.runtime.held_out import held_out_stages
from secure_fed.threat_models.federation import Federation, View


@dataclass(frozen=True)
class ObservedSum:
    """One sum. `truth` has what each site computed, and is for the judge, never the attacker."""

    broadcast: Broadcast
    view: View
    truth: dict[str, Tensors]


class HonestRounds:
    """Runs one round at each call of `run_round`. It is the `Round` that the stages are given."""

    def __init__(self, made: Federation, target: Tensor | None = None) -> None:
        self._made, self.coordinator = made, coordinator_half(made.plan, target)
        self._absent: Collection[str] = ()
        self._opened: dict[str, ObservedSum] = {}
        self.number = 0

    def run_round(
        self, absent: Collection[str] = (), *, scored: bool = False
    ) -> dict[str, ObservedSum]:
        """Return the sums that opened, by step. The `absent` sites answer nothing.

        With `scored`, the round ends with its sums over held-out rows.
        """
        self.number, self._absent, self._opened = self.number + 1, absent, {}
        half = self.coordinator
        half.carry = {}
        for stage in (*half.script(), *(held_out_stages(half) if scored else ())):
            stage(self)
        return self._opened

    def report(self, name: str, value: Any) -> None:
        """Discard a stage's note, since the attacks need none."""

    def secure_sum(self, step: str) -> OpenedSum | None:
        """Run one step's sum. Return None if the round lacks the step or the sum stays closed."""
        made, position = self._made, self._made.schedule.position(self.number, step)
        declared = made.plan.steps[position.step]
        if not declared.is_due(self.number) or declared.after not in (None, *self._opened):
            return None
        broadcast = compose_broadcast(**self.coordinator.broadcast(declared), grid=b"")
        groups = made.schedule.plan(position, broadcast, made.history).groups
        silent = dict.fromkeys(self._absent, lambda request: None)
        try:
            view = made.conduct(position, broadcast, made.handlers | silent)
        except AttemptFailedError:
            return None
        present = tuple(site for site in made.sites if site not in silent)
        self._opened[step] = ObservedSum(broadcast, view, {s: made.truth[s] for s in present})
        return OpenedSum(
            all_of_kind(view.total, tensors=made.plan.uses_torch),
            present,
            groups.sizes(set(present)) if groups else None,
        )
