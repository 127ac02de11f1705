"""The stages that end a round of training, in which the sites sum over their held-out rows.

Which sums are asked for, and with which fields, follows from the plan and the opened totals alone.
"""

import math

import torch

from secure_fed.learning.scores import score_totals
from secure_fed.plan.evaluation import score_table_of
from secure_fed.plan.scores import Scores
from secure_fed.plan.steps import EVALUATION
from secure_fed.runtime.coordinator_half import CoordinatorHalf, CoordinatorMethod, Round, Stage

_TABLE, _NOISE = "held_out/table", "held_out/noise"
_ROUNDING = 1 / 12  # the variance that rounding a noised count adds


def held_out_stages(half: CoordinatorHalf) -> list[Stage]:
    """Return the stages that follow a method's own. They keep their totals in `half.carry`."""
    if not isinstance(half, CoordinatorMethod) or half.terms.evaluation.holdout == 0:
        return []

    def evaluation(round_: Round) -> None:
        if total := round_.secure_sum(EVALUATION):
            rounding = math.sqrt(_ROUNDING * len(total.survivors)) * half.terms.private
            half.carry[_TABLE] = total.values[score_table_of(half.terms).name]
            half.carry[_NOISE] = torch.tensor(
                math.hypot(half.noise_in(total, EVALUATION), rounding), dtype=torch.float64
            )

    return [evaluation]


def held_out_scores(half: CoordinatorHalf) -> Scores | None:
    """Return the scores that this round's `held_out_stages` have given, if any."""
    if _TABLE not in half.carry:
        return None
    terms, totals, noise = half.terms, half.carry[_TABLE], float(half.carry[_NOISE])
    threshold = terms.evaluation.threshold
    return score_totals(terms.data, score_table_of(terms), totals, noise, threshold)
