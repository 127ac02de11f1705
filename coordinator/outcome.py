"""Gather what a run leaves: the model that the sites sign, and its results or its problems."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import structs

from secure_fed.coordinator.dataset import CoordinatorData
from secure_fed.coordinator.progress import Progress, StepRecord
from secure_fed.errors import InputError
from secure_fed.learning.predictor import FormulaModel
from secure_fed.learning.scores import score_rows
from secure_fed.plan.evaluation import HELD_OUT_STEPS
from secure_fed.plan.plan import Plan
from secure_fed.plan.published import Published
from secure_fed.plan.results import Chapter, Result
from secure_fed.plan.scores import Scores
from secure_fed.runtime.coordinator_half import CoordinatorHalf, has_network
from secure_fed.runtime.final_file import empty_file, results_file


@dataclass(frozen=True)
class Outcome:
    """What a run leaves. Without a model, `model` is a file of no tensors, which the sites sign."""

    model: bytes
    has_model: bool
    results: Sequence[Result] = ()
    problems: Sequence[str] = ()

    def as_metrics(self) -> dict[str, Any]:
        """Return the keys that the outcome sets in `metrics.json`."""
        results = msgspec.to_builtins(self.results)
        return {"has_model": self.has_model, "results": results, "problems": list(self.problems)}


def outcome_of(
    plan: Plan, method: CoordinatorHalf, progress: Progress, *, is_adapted: bool = False
) -> Outcome:
    """Gather what the run leaves. `is_adapted` marks a model that was adapted after signing."""
    sums, early = [step for step in progress.steps if step.is_sum], progress.early_end
    if has_network(method):
        if early and all(step.failure for step in sums if step.name == plan.main_step.name):
            return Outcome(empty_file(plan), False, problems=_lost(sums))
        model = method.packed_model(plan, is_adapted=is_adapted)
        unscored = not (early or progress.scores) and sums and sums[-1].name in HELD_OUT_STEPS
        return Outcome(model, True, method.results(), _lost(sums[-1:]) if unscored else ())
    problems = _lost(sums)
    try:
        if early and early.position.round <= plan.rounds:
            raise InputError("the analysis did not get all its sums, so it has no result")
        results = method.results()
    except InputError as error:
        # Advice about the data would mislead if the cause is a sum that is missing.
        problems = _lost(sums, every=True) or list(error.problems)
        return Outcome(empty_file(plan, problems), False, (), problems)
    problems += [line for each in results if isinstance(each, Chapter) for line in each.problems]
    model = results_file(plan, method, Published(results, problems))
    return Outcome(model, bool(plan.declaration.own_model(plan)), results, problems)


def formula_scores(plan: Plan, method: CoordinatorHalf, data: CoordinatorData) -> Scores | None:
    """Score a fitted formula on the coordinator's labelled rows, if it has any."""
    if plan.formula is None or (rows := data.scored) is None:
        return None
    fitted = {each.name: method.model[each.name] for each in plan.formula.fields(plan.data)}
    formula = structs.replace(plan.formula, derived={})  # these rows have those columns already
    p = FormulaModel(plan.data, formula, fitted)._predict(rows.x)
    return score_rows(plan.data, p, rows.y, rows.patients, plan.evaluation.threshold)


def _lost(sums: Sequence[StepRecord], *, every: bool = False) -> list[str]:
    """Name each step that never opened or, with `every`, each that failed at all."""
    opened = {step.name for step in sums if not (step.failure or every)}
    failed = {step.name: step for step in sums if step.failure and step.name not in opened}
    return [
        f"the {step.name} sum of round {step.round} did not open, so what it gives is missing: "
        f"{step.failure}; look for the cause in those sites' logs, and start a new run"
        for step in failed.values()
    ]
