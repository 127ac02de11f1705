"""Show the intervals' widths that `secure-fed plan` predicts under DP."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from secure_fed.plan.plan import Plan
from secure_fed.plan.registry import BUILT_IN
from secure_fed.plan.results import Section, Table
from secure_fed.reports.document import Block

if TYPE_CHECKING:
    from secure_fed.analyses.forecast import ExpectedWidth

_ASSUMED = (
    "These come from fitting made-up rows, as many as the sites declare, and no data was read. A "
    "width is in the units of coefficients.csv, which for a ratio are logarithms. The made-up rows "
    "have no gaps and unrelated columns, equally common categories, numbers whose range spans six "
    "standard deviations, and the event in half of the patients unless data.prevalence is set. "
    "Rare categories and rare events widen an interval, so `secure-fed sweep` on data like yours "
    'is surer. "none" means that the noise will probably leave no interval.'
)


def has_intervals(plan: Plan) -> bool:
    """Return whether the plan is of built-in analyses, whose intervals can be predicted."""
    return plan.declaration.sends_results and plan.method in BUILT_IN


def expected_widths(plans: Sequence[Plan]) -> list["ExpectedWidth"]:
    """Return the predicted widths for each of the plans that has DP and intervals."""
    if not (private := [plan for plan in plans if plan.private and has_intervals(plan)]):
        return []
    from secure_fed.analyses.forecast import forecast  # it loads torch

    return [width for plan in private for width in forecast(plan)]


def widths_section(widths: Sequence["ExpectedWidth"]) -> list[Block]:
    """Return a table with a column for each ε, and each width as a multiple of the exact one."""
    if not widths:
        return []
    budgets, rows = sorted({each.epsilon for each in widths}), dict[tuple[str, str], list[str]]()
    for each in sorted(widths, key=lambda each: each.epsilon):
        exact = each.width_without_dp
        row = rows.setdefault((each.analysis, each.term), [f"{exact:.3g}" if exact else "–"])
        times = f" ({each.width / exact:.1f}×)" if each.width and exact else ""
        row.append(f"{each.width:.3g}{times}" if each.width else "none")
    columns = ["Analysis", "Term", "Without DP", *(f"ε = {epsilon:g}" for epsilon in budgets)]
    table = Table(columns, [[*names, *row] for names, row in rows.items()])
    return [Section("Expected widths of the 95% intervals"), table, _ASSUMED]
