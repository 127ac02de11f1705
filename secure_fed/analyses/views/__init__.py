"""What `formula`, `where` and `weights` add to any analysis: tests, and tables under weights.

Without DP, up to three sums come before the analysis's own, and each waits for the one before:

1. `derived` tests the cohort, each part of each expression, and the cells of the weighted tables.
2. `heavy_weights` tests whether a few patients would carry most of the weight.
3. `weighted_moments` opens the totals of those tables, and the mean weight.
"""

from collections.abc import Iterator
from dataclasses import replace

from secure_fed.analyses import cox, glm, statistics
from secure_fed.analyses.inference.limbs import exact_summand
from secure_fed.analyses.views.checks import ViewChecks
from secure_fed.methods import Field, Step, Terms
from secure_fed.plan.analysis import Analysis
from secure_fed.plan.view import AnalysisView

STEPS = ("derived", "heavy_weights", "weighted_moments")
MEAN_WEIGHT = "mean_weight"

_ESTIMANDS = {
    "ATE": "one over the probability of the treatment that the patient had",
    "ATT": "1 for the treated, and the odds of treatment for the others",
    "ATO": "the probability of the treatment that the patient did not have (overlap weights)",
}


def _steps(terms: Terms) -> list[Step]:
    if terms.private or terms.view is None:
        return []
    checks, once = ViewChecks(terms), (1,)
    tested = (
        "tests that show only whether the cohort, or a part of an expression, rests on too few "
        "patients or sites, and whether an expression is undefined for any"
    )
    steps = [Step("derived", tested, sums, rounds=once)] if (sums := checks.summands()) else []
    if not terms.view.weights:
        return steps
    if sums := checks.heavy.summands():
        limits = Field("limits", "the most that a patient may weigh", checks.heavy.shape, "float64")
        tested = "a test of whether a few patients would carry most of the weight"
        steps.append(Step("heavy_weights", tested, sums, fields=[limits], rounds=once))
    sums, fields = [], []
    for table in checks.tables:
        sums.append(exact_summand(table.name, (*table.shape, 3, 3), len(terms.sites)))
        meaning = "which of its rows passed their tests, and which have only a few gaps"
        fields.append(Field(f"{table.name}_rows", meaning, (2, table.shape[1]), "uint8", high=1))
    summed = "each group's total weight, and its totals of each variable with and without weights"
    return [*steps, Step("weighted_moments", summed, sums, fields=fields, rounds=once)]


def weights_in_words(view: AnalysisView) -> str:
    """Return a sentence on what each row's weight is."""
    if (of := view.propensity) is None:
        return f"Each row is weighted by {view.weights}. One with no weight above 0 is left out."
    return (
        f"Each row's weight is {_ESTIMANDS[of.estimand]}, from the analysis {of.analysis!r}"
        + ", times the share of all patients who had that treatment" * of.stabilised
        + (f", but at most {of.limit:g}" if of.limit else "")
        + ". A row that was not in that analysis is left out."
    )


def view_in_words(terms: Terms) -> Iterator[str]:
    """Yield sentences on an analysis's cohort, formula and weights."""
    if view := terms.view:
        yield from view.described()
        yield from [weights_in_words(view)] if view.weights else []


def _with_view(analysis: Analysis, halves: str, *, has_weighted_sums: bool = True) -> Analysis:
    """Return a built-in analysis that first takes the steps above.

    Args:
        analysis: The analysis, as it is without a view.
        halves: The beginning of the names of its two classes in `halves.py`.
        has_weighted_sums: False if, under weights, it has no sums but those above.
    """

    def steps(terms: Terms) -> list[Step]:
        own = list(analysis.steps(terms))
        if terms.view and terms.view.weights:
            mean = Field(MEAN_WEIGHT, "the mean of all patients' weights", (), "float64", low=0)
            own = [replace(step, fields=[*step.fields, mean]) for step in own] * has_weighted_sums
        return [*_steps(terms), *own]

    return replace(
        analysis,
        steps=steps,
        site=f"{__name__}.halves:{halves}Site",
        coordinator=f"{__name__}.halves:{halves}Solver",
        description=lambda terms: [*view_in_words(terms), *analysis.description(terms)],
    )


GLM = _with_view(glm.GLM, "GlmView")
COX = _with_view(cox.COX, "CoxView")
STATISTICS = _with_view(statistics.STATISTICS, "StatisticsView", has_weighted_sums=False)
