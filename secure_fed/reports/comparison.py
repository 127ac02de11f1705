"""Show what joining gained a site, by comparing the final model with one that it trained alone."""

from typing import Any

from numpy.typing import NDArray

from secure_fed.data.rows import ArrayRows
from secure_fed.learning.scores import margins_of_difference, score_rows
from secure_fed.plan.plan import Plan
from secure_fed.plan.results import Section, Table
from secure_fed.plan.scores import TITLES, figure
from secure_fed.reports.document import Block
from secure_fed.text import sentence

_COMPARED = ("accuracy", "balanced_accuracy", "auc", "auprc", "brier", "rmse", "mae", "r2")
_ERRORS = ("brier", "rmse", "mae")  # For these, a lower score is better.


def comparison(
    plan: Plan, joint: NDArray[Any], alone: NDArray[Any], rows: ArrayRows, how: str
) -> list[Block]:
    """Compare two models' predictions for `rows`. `how` says how the second was trained."""
    ours, own = (score_rows(plan.data, p, rows.y) for p in (joint, alone))
    names = [
        name
        for name in dict.fromkeys((*plan.task.headline, *_COMPARED))
        if None not in (getattr(ours, name), getattr(own, name))
    ]
    margins, table = margins_of_difference(plan.data, joint, alone, rows, names), []
    for name in names:
        first, second, margin = getattr(ours, name), getattr(own, name), margins.get(name)
        change = f"{'−' if first < second else '+'}{figure(name, abs(first - second))}"
        if margin is None:
            verdict = "untested: too few rows"
        elif abs(first - second) <= margin:
            verdict = "not clearly different"
        else:
            verdict = "better" if (first > second) != (name in _ERRORS) else "worse"
        change += f" ± {figure(name, margin)}" if margin else ""
        table.append(
            (sentence(TITLES[name]), figure(name, first), figure(name, second), change, verdict)
        )
    columns = "Score", "Joint model", "Trained alone", "Difference", "The joint model is"
    notes = (
        f"{how} A difference has its 95% interval, for other rows like these. These rows cannot "
        "show how either model does elsewhere, which is where a joint model tends to gain most."
    )
    too_few = "These rows are too few, or too alike, to compare on."
    return [Section("What joining gained"), Table(columns, table) if table else too_few, notes]
