"""The stages that end a round of training, in which the sites sum over their held-out rows.

Which sums are asked for, and with which fields, follows from the plan and the opened totals alone.
"""

import math

import numpy as np

from secure_fed.arrays import as_array, as_tensor
from secure_fed.learning.held_out import Released, too_few_in_all
from secure_fed.learning.scores import score_totals
from secure_fed.plan import evaluation
from secure_fed.plan.evaluation import (
    CELLS,
    FILLED,
    HELD_OUT_STEPS,
    INFLUENCE,
    KNOWN_TABLE,
    KNOWN_TOTALS,
    SIZE,
    TABLE,
    TOTALS,
    VERDICTS,
)
from secure_fed.plan.plan import Plan
from secure_fed.plan.scores import Scores
from secure_fed.plan.steps import EVALUATION
from secure_fed.runtime.coordinator_half import CoordinatorHalf, Round, Stage

_IS_LARGE = "held-out rows are enough"  # in the model, so that it lasts; it is never broadcast
_NOISE, _INFLUENCES = "held-out noise", "held-out influences"
_ROUNDING = 1 / 12  # the variance that rounding a noised count adds


def held_out_stages(half: CoordinatorHalf) -> list[Stage]:
    """Return the stages that follow a method's own. They keep their totals in `half.carry`."""
    return _HeldOutStages(half).script() if half.terms.evaluation.holdout else []


def is_idle(stage: Stage, plan: Plan, round_: int) -> bool:
    """Return whether this is one of the `held_out_stages`, and the round does not have its step."""
    name = getattr(stage, "__name__", None)
    steps = (step for step in plan.steps if step.name == name and name in HELD_OUT_STEPS)
    return any(not step.is_due(round_) for step in steps)


class _HeldOutStages:
    """Each stage has the name of its step."""

    def __init__(self, half: CoordinatorHalf) -> None:
        self._half, self._terms = half, half.terms
        self._table = evaluation.score_table_of(half.terms)
        self._steps = {step.name: step for step in evaluation.evaluation_steps(half.terms)}

    def script(self) -> list[Stage]:
        return [getattr(self, name) for name in self._steps]

    def evaluation_size(self, round_: Round) -> None:
        if _IS_LARGE not in self._half.model and (total := round_.secure_sum(SIZE)):
            self._half.model[_IS_LARGE] = total.values["patients"] * total.values["sites"]

    def evaluation(self, round_: Round) -> None:
        half, table = self._half, self._table
        if SIZE in self._steps and not half.model.get(_IS_LARGE, False):
            return
        if not (total := round_.secure_sum(EVALUATION)):
            return
        if not (self._terms.private or table.is_over_all_rows):
            half.carry[KNOWN_TOTALS] = total.values[TOTALS]
        else:
            half.carry[KNOWN_TABLE] = total.values[table.name]
        if self._terms.private:
            rounding = math.sqrt(_ROUNDING * len(total.survivors))
            noise = math.hypot(half.noise_in(total, EVALUATION), rounding)
            half.carry[_NOISE] = as_tensor(np.array(noise))

    def evaluation_cells(self, round_: Round) -> None:
        if total := round_.secure_sum(CELLS):
            cells = evaluation.cells_of(self._terms)
            assert cells is not None
            is_loose = np.array([each.may_be_empty for each in cells.regions.values()])
            verdicts = np.ones(len(is_loose), np.uint8)
            for name, values in total.values.items():
                verdicts[~is_loose if name == FILLED else is_loose] &= as_array(values).astype(
                    np.uint8
                )
            self._half.carry[VERDICTS] = as_tensor(verdicts)

    def evaluation_table(self, round_: Round) -> None:
        has_cells = Released(self._terms, self._half.carry).merging is not None
        if has_cells and (total := round_.secure_sum(TABLE)):
            self._half.carry[KNOWN_TABLE] = total.values[self._table.name]

    def evaluation_influence(self, round_: Round) -> None:
        is_due = self._steps[INFLUENCE].is_due(round_.number)
        is_needed = is_due and Released(self._terms, self._half.carry).unsettled
        if is_needed and (total := round_.secure_sum(INFLUENCE)):
            both = [as_array(total.values[name]) for name in ("shifts", "spreads")]
            self._half.carry[_INFLUENCES] = as_tensor(np.stack(both))


def held_out_scores(half: CoordinatorHalf) -> Scores | None:
    """Return the scores that this round's `held_out_stages` gave, or None if no sum opened."""
    terms, carry = half.terms, half.carry
    if not half.model.get(_IS_LARGE, True):
        return too_few_in_all(terms)
    if not {KNOWN_TOTALS, KNOWN_TABLE, VERDICTS} & carry.keys():
        return None
    table = evaluation.score_table_of(terms)
    if terms.private:
        noise, threshold = float(carry[_NOISE]), terms.evaluation.threshold
        return score_totals(terms.data, table, carry[KNOWN_TABLE], noise, threshold)
    released, influences = Released(terms, carry), carry.get(_INFLUENCES)
    lacks_table = KNOWN_TABLE not in carry and (VERDICTS not in carry or released.merging)
    reason = None
    if lacks_table or (influences is None and released.unsettled):
        reason = "Some scores need the sums that follow the last round, which did not all open."
    scores = released.scores(influences, reason)
    return scores if scores.rows or scores.withheld else too_few_in_all(terms)
