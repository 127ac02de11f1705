"""Cox regression, stratified by site, with Kaplan–Meier curves.

The partial likelihood ties each row to the others at its site, which DP cannot cover. So under DP
the model has a hazard for each of `data.time_bins`, whose level and trend are each site's own.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

import pydantic

from secure_fed.analyses.cox.comparisons import MAX_CURVES, comparisons
from secure_fed.analyses.cox.times import TimeTree, curve_times, has_entries, table_shape
from secure_fed.analyses.inference import regression, study
from secure_fed.analyses.inference.count_tests import cell_test, sites_test
from secure_fed.analyses.inference.diagnostics import DiagnosticPlan
from secure_fed.analyses.inference.limbs import exact_summand
from secure_fed.methods import Draft, Field, Release, Step, Summand, Terms
from secure_fed.plan.analysis import Analysis
from secure_fed.plan.bins import fullness_test
from secure_fed.plan.formula import Factor
from secure_fed.study.keys.data_keys import Label


class CoxOptions(regression.RegressionOptions):
    """The study's `[cox]` section."""

    curves: Annotated[list[Label], pydantic.Field(max_length=10)] = []
    entry: Label | None = None
    repeats: Literal["visits", "first-event", "last-row", "separate"] = "visits"


def curve_groups(terms: Terms) -> list[list[Factor]]:
    """Return the categories of each column of `cox.curves`. Each gets a survival curve."""
    names = dict.fromkeys(study.spelt(name, terms.data.columns) for name in terms.options.curves)
    listed = {name: terms.data.columns[name].categories for name in names if name}
    return [[Factor(name, category) for category in own or ()] for name, own in listed.items()]


def _defaults(draft: Draft) -> dict[str, Any]:
    has_repeats = bool(draft["data.patient"]) and draft["cox.repeats"] == "separate"
    return regression.defaults(draft, "cox", has_repeats=has_repeats)


def _conflicts(draft: Draft) -> Iterator[str]:
    options, columns = CoxOptions.model_validate(draft["cox"]), study.data_of(draft).columns
    for name in options.curves:
        column = columns.get(study.spelt(name, columns) or "")
        if column is None or not 0 < len(column.categories or ()) <= MAX_CURVES:
            yield (
                f"cox.curves names {name!r:.60}; use one of data.columns that has categories, "
                f"and {MAX_CURVES} at most"
            )
    yield from regression.conflicts(draft, "cox", options)


def _curve_columns(terms: Terms) -> dict[str, str]:
    return {column[0].column: "splits the curves" for column in curve_groups(terms)}


def _description(terms: Terms) -> Iterator[str]:
    data, by = terms.data, ", and by ".join(["for all patients", *_curve_columns(terms)])
    yield (
        f"It is a Cox regression of the time ({data.time}) to {data.label} = "
        f"{' or '.join(data.positive_classes)}. Each site has its own baseline hazard, which stays "
        "with it."
    )
    yield from regression.description(terms)
    if terms.formula and (entry := terms.formula.entry):
        yield f"A patient is at risk only after the time in {entry!r}."
    if data.competing:
        yield f"{data.label} = {' or '.join(data.competing)} competes with the event."
    measure = "cumulative incidence" if data.competing else "survival"
    yield f"It also gives curves of {measure} {by}."
    if compared := [each.column for each in comparisons(terms)]:
        yield f"A log-rank test compares the groups of {' and of '.join(compared)}."
    if not terms.private and (least := terms.privacy.min_cell) > 1:
        yield (
            f"The curves count patients only in spans of time that hold {least} or more of them, "
            "from three sites or more."
        )


def _curve_steps(terms: Terms) -> list[Step]:
    groups, (ways, slots), once = curve_groups(terms), table_shape(terms), (1,)
    curves, least = 1 + sum(map(len, groups)), terms.privacy.min_cell
    meaning = "the events and the censored patients in each span of time, for each survival curve"
    if terms.private:
        sensitivity = math.sqrt((1 + len(groups)) * (1 + has_entries(terms)))
        release = Release("curves", "counts by span of time", sensitivity=sensitivity, share=0.06)
        return [study.noisy_step("curves", meaning, (release, (curves, ways * slots)), rounds=once)]
    tree, rows = TimeTree(terms), curves + len(groups)  # each column has a row for its gaps
    tests = [
        fullness_test("full", (rows, ways, len(tree.spans)), least, of_three=len(terms.sites) == 3),
        *cell_test((ways,), least).summands(),
        sites_test("members", (rows,)),
        sites_test("outside", (ways, 2, len(tree.tick_slots))),
        sites_test("fractions", (1,)),
    ]
    tested = "tests of which spans of time hold enough events or censored patients, and sites"
    fields = [
        Field("asked", "the spans of time that passed", (rows, ways, slots), "uint8", high=1),
        Field("ways", "which endings of follow-up count together", (ways,), "uint8", high=ways - 1),
    ]
    counts = [Summand("curves", (rows, ways, slots), kind="count")]
    if terms.formula and terms.formula.weights:
        counts.append(exact_summand("curve_weights", (2, rows, ways, slots), len(terms.sites)))
        meaning += ", and the totals of their weights and squared weights"
    for each in (compared := comparisons(terms)):
        tests += each.guards
        fields.append(each.field)
        counts.append(each.summand)
    if compared:
        meaning += ", and each group's observed less expected events, with slight noise"
    return [
        Step("curve_tests", tested, tests, rounds=once),
        Step("curves", meaning, counts, fields=fields, rounds=once),
    ]


def _steps(terms: Terms) -> list[Step]:
    sites, bins = len(terms.sites), len(terms.data.time_bins)
    checks = exact_summand("baseline", (2, bins), sites)
    also = "each time bin's events and exposure"
    fit = regression.steps(terms, intercept=False, site_baselines=True, checks=checks, also=also)
    if DiagnosticPlan(terms).has_trends:
        meaning = "the scale of time on which effects are tested for a trend"
        clock = Field("clock", meaning, (1 + len(curve_times(terms)),), "float64")
        fit[-1] = replace(fit[-1], fields=[*fit[-1].fields, clock])
    return [*_curve_steps(terms), *fit]


def _warnings(terms: Terms) -> Iterator[str]:
    yield from regression.warnings(terms)
    if not terms.private and terms.privacy.min_cell == 1:
        yield "privacy.min_cell is 1, so the curves show single events, with their time and group."


COX = Analysis(
    "cox",
    _steps,
    site=f"{__name__}.halves:CoxSite",
    coordinator=f"{__name__}.halves:CoxSolver",
    title="Cox regression",
    replayed=True,
    options=CoxOptions,
    defaults=_defaults,
    conflicts=_conflicts,
    warnings=_warnings,
    description=_description,
    other_columns=_curve_columns,
    formula=lambda terms: regression.formula(terms, "log"),
    tasks=("survival",),
    supports_shared_noise=True,
)
