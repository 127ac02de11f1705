"""Score the model at the end of a round. Nothing here feeds back into training."""

from dataclasses import replace

from secure_fed.coordinator.dataset import CoordinatorData
from secure_fed.learning.heads import ensemble_head
from secure_fed.learning.scores import score_rows, score_tallies
from secure_fed.plan.compiler import EVALUATION
from secure_fed.plan.plan import Plan
from secure_fed.plan.scores import Scores
from secure_fed.plan.tallies import tallies_of
from secure_fed.privacy.accounting import plan_privacy
from secure_fed.runtime.coordinator_half import CoordinatorMethod, Round

_ROUNDING = 1 / 12  # the variance that rounding a noised count adds


class Scorer:
    """On the coordinator's labelled rows or, if it has none, on the sites' held-out ones."""

    def __init__(self, plan: Plan, method: CoordinatorMethod, data: CoordinatorData) -> None:
        self._plan, self._method, self._rows = plan, method, data.scored
        if data.scored is not None:
            is_target = data.scored.x is data.target
            x = method.target if is_target else method.extractor.prepare(data.scored.x)
            self._rows = replace(data.scored, x=x)

    def scores(self, round_: Round) -> Scores | None:
        """It asks for the evaluation's sum, if the study has one."""
        plan, method, rows, scores = self._plan, self._method, self._rows, None
        threshold = plan.evaluation.threshold
        if plan.evaluation.holdout > 0 and (total := round_.secure_sum(EVALUATION)):
            noise = self._noise(total.survivors)
            scores = score_tallies(plan.data, tallies_of(plan), total.values, noise, threshold)
            name = plan.task.headline[0]
            round_.report(f"held_out_{name}", getattr(scores, name, None))
        if rows is None:
            return scores
        method.extractor.load(method.model)
        p = method.extractor.probabilities(rows.x, ensemble_head(method.model, method.sites))
        return score_rows(plan.data, p, rows.y, rows.patients, threshold)

    def _noise(self, survivors: tuple[str, ...]) -> float:
        """The standard deviation of DP's noise on each total of these sites."""
        if not self._plan.private:
            return 0.0
        releases = (plan_privacy(self._plan, site)[EVALUATION] for site in survivors)
        variances = ((r.own_multiplier * r.sensitivity) ** 2 + _ROUNDING for r in releases)
        return float(sum(variances) ** 0.5)
