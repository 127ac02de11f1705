"""Score a network at the end of a round. Nothing here feeds back into training."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import Tensor

from secure_fed.arrays import as_tensor
from secure_fed.coordinator.dataset import CoordinatorData
from secure_fed.coordinator.target_watch import TargetWatch
from secure_fed.learning.heads import ensemble_head
from secure_fed.learning.scores import score_rows
from secure_fed.plan.plan import Plan
from secure_fed.plan.scores import Scores
from secure_fed.runtime.coordinator_half import Round
from secure_fed.runtime.coordinator_method import CoordinatorMethod
from secure_fed.runtime.held_out import held_out_scores


class Scorer:
    """Scores on the coordinator's labelled rows or, if it has none, on the sites' held-out rows."""

    def __init__(self, plan: Plan, method: CoordinatorMethod, data: CoordinatorData) -> None:
        self._plan, self._method = plan, method
        self._target = None if data.target is None else as_tensor(data.target)
        self._rows = None if data.scored is None else data.scored.as_tensors()
        if data.scored is not None and self._rows is not None:
            x = self.target if data.scored.x is data.target else None
            x = method.extractor.prepare(self._rows.x) if x is None else x
            self._rows = replace(self._rows, x=x)

    @cached_property
    def target(self) -> Tensor | None:
        """The target's rows, prepared once for the extractor. A method never gets a private one."""
        if self._method.raw_target is not None:
            return self._method.target
        return None if self._target is None else self._method.extractor.prepare(self._target)

    def scores(self, round_: Round) -> Scores | None:
        """Score the model, after the round's sums over held-out rows."""
        if scores := held_out_scores(self._method):
            name = self._plan.task.headline[0]
            round_.report(f"held_out_{name}", getattr(scores, name, None))
            counts = scores.class_counts
            if any(counts):
                round_.report("sites_mix", [count / sum(counts) for count in counts])
        return scores if self._rows is None else self.on_own_rows()

    @cached_property
    def _watch(self) -> TargetWatch | None:
        if not self._plan.task.has_classes or self.target is None:
            return None
        return TargetWatch(self._method, self.target)

    def without_labels(self) -> dict[str, Any]:
        """Return a round's notes on how a classifier does on the target, if there is one."""
        return self._watch.notes() if self._watch else {}

    def on_own_rows(self) -> Scores | None:
        """Score the model on the coordinator's labelled rows, or return None if it has none."""
        plan, method, rows = self._plan, self._method, self._rows
        if rows is None:
            return None
        method.extractor.load(method.model)
        p = method.extractor.predictions(rows.x, ensemble_head(method.model, method.sites))
        return score_rows(plan.data, p, rows.y, rows.patients, plan.evaluation.threshold)
