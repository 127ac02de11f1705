"""Detect from its scores that a run did not learn, and name the likely cause."""

from secure_fed.plan.plan import Plan
from secure_fed.plan.scores import Scores
from secure_fed.study.keys.backbones import trains_slowly

# Both are shares of the way from chance to a perfect score.
_MARGIN = 0.1  # A score below this is near chance.
_GOOD = 0.5  # A score whose interval reaches this may be that of a good model.


def not_learnt(plan: Plan, scores: Scores | None, *, noised: bool = False) -> str | None:
    """Return a warning that the model did not learn, or None if it did or may have.

    `noised` says that the scores come from a sum with DP's noise in it.
    """
    sign = scores and not plan.formula and _sign(scores, len(plan.data.classes), noised)
    return f"The model did not learn: {sign}. {_likely_cause(plan)}" if sign else None


def _sign(scores: Scores, classes: int, noised: bool) -> str | None:
    def may_be_good(name: str, chance: float) -> bool:
        if name not in scores.intervals:
            return noised  # Under DP, a missing interval means that the noise was too large.
        return scores.intervals[name][1] >= chance + _GOOD * (1 - chance)

    # With two classes a sound model may call every row negative, so only its ranking counts.
    for name, value in (("AUC", scores.auc), ("concordance", scores.concordance)):
        if value is not None:
            is_near = value < 0.5 + _MARGIN / 2 and not may_be_good(name.lower(), 0.5)
            return f"its {name} is {value:.2f}, and chance is 0.5" if is_near else None
    if scores.dice is not None and scores.dice < _MARGIN and not may_be_good("dice", 0):
        return f"its Dice is {scores.dice:.2f}"
    if scores.r2 is not None and scores.r2 <= 0:
        return None if may_be_good("r2", 0) else "it does no better than the mean"
    if scores.withheld and scores.balanced_accuracy is None and scores.accuracy is not None:
        return _sign_in_accuracy(scores, classes)
    present = sum(map(bool, scores.class_counts))
    if present < 2 or (found := scores.balanced_accuracy) is None:
        return None
    # A noised balanced accuracy has no interval, so the plain accuracy's stands in for it.
    if noised and (len(scores.confusion or ()) == 2 or may_be_good("accuracy", 1 / present)):
        return None
    if sum(map(any, zip(*scores.confusion or (), strict=True))) == 1:
        return "it predicts one class for every row"
    is_near = found < 1 / present + _MARGIN * (1 - 1 / present)
    if is_near and (noised or not may_be_good("balanced_accuracy", 1 / present)):
        return f"its balanced accuracy is {found:.0%}, and chance is {1 / present:.0%}"
    return None


def _sign_in_accuracy(scores: Scores, classes: int) -> str | None:
    """Judge by accuracy alone, where the held-out rows were too few for each class's own."""
    if classes < 3 or scores.accuracy is None:
        return None
    chance = max(scores.class_counts, default=scores.rows / classes) / scores.rows
    most = scores.intervals.get("accuracy", [0, 1])[1]
    if scores.accuracy < chance + _MARGIN * (1 - chance) and most < chance + _GOOD * (1 - chance):
        return f"its accuracy is {scores.accuracy:.0%}, and one class for all gives {chance:.0%}"
    return None


def _likely_cause(plan: Plan) -> str:
    if trains_slowly(plan.model.sha256, plan.model.freeze):
        return 'These weights hardly train at such rates; set model.pretraining = "torchvision".'
    if plan.private:
        return (
            "DP's noise may have swamped it; raise privacy.epsilon, or use the "
            "recipe that `init --epsilon` drafts."
        )
    return (
        "It may need more rounds, or another training.learning_rate; also check that the sites' "
        "labels mean the same, and that the inputs can predict them."
    )
