"""Descriptive statistics of the pooled cohort, overall and by outcome: a paper's Table 1."""

import math
from collections.abc import Iterator
from dataclasses import replace

from secure_fed.analyses.inference import study
from secure_fed.analyses.inference.limbs import exact_summand
from secure_fed.analyses.statistics.variables import Variables
from secure_fed.methods import Draft, Field, Release, Step, Summand, Terms
from secure_fed.plan.analysis import Analysis

MAX_COLUMNS = 500
# Without DP, a quantile's interval is cut into BINS parts, in each of HISTOGRAMS sums.
HISTOGRAMS, BINS = 3, 128
RANKS = 8  # the values on either side of each quartile, and one near each end
NOISY_BINS = 24
NOISY_PARTS = 4  # of a number: whether it is there, it, its square, whether it is out of range


def _conflicts(draft: Draft) -> Iterator[str]:
    yield from study.threshold_conflicts(draft)
    if (count := len(draft["data.columns"])) > MAX_COLUMNS:
        yield f"data.columns has {count} columns; give statistics at most {MAX_COLUMNS}"
    if draft["rounds"] < HISTOGRAMS and not draft.private:
        yield f"rounds is {draft['rounds']}, but the quartiles take {HISTOGRAMS}; remove it"


def _steps(terms: Terms) -> list[Step]:
    of = Variables(terms.data)
    steps = _noisy_steps(of) if terms.private else _exact_steps(of, len(terms.sites))
    summary = replace(steps[0], rounds=(1,))
    return [summary, steps[1]] if of.numbers else [summary]


def _exact_steps(of: Variables, sites: int) -> list[Step]:
    groups, numbers = len(of.groups), len(of.numbers)
    summary = [
        Summand("counts", (groups, 1 + of.levels), kind="count"),
        Summand("no_outcome", (1,), kind="count"),
        Summand("cells", (len(of.data.columns), len(study.CELL_KINDS)), kind="count"),
        *([exact_summand("moments", (groups, numbers, 3), sites)] if numbers else []),
    ]
    shape = (len(of.headings), numbers, RANKS)
    return [
        Step(
            "summary",
            "counts of patients, of each category and of unusable cells, and each number's count, "
            "total and total of squares, by outcome",
            summary,
        ),
        Step(
            "histogram",
            "histograms of each number, by outcome, that close in on its quartiles and its ends",
            [Summand("histogram", (*shape, BINS - 1), kind="count")],
            fields=[Field("intervals", "where each histogram lies", (*shape, 2), "float64")],
        ),
    ]


def _noisy_steps(of: Variables) -> list[Step]:
    groups, numbers = len(of.groups), len(of.numbers)
    longest = math.sqrt(1 + len(of.categories) + NOISY_PARTS * numbers)
    summary = Release("summary", "counts and moments", sensitivity=longest)
    histogram = Release("histogram", "histograms", sensitivity=math.sqrt(numbers), share=0.35)
    return [
        study.noisy_step(
            "summary",
            "counts of rows and of each category, and each number's count, total, total of "
            "squares and count out of range, by outcome",
            (summary, (groups, 1 + of.levels + NOISY_PARTS * numbers)),
        ),
        study.noisy_step(
            "histogram",
            "a histogram of each number, by outcome",
            (histogram, (groups, numbers * NOISY_BINS)),
            fields=[Field("intervals", "where each histogram lies", (numbers, 2), "float64")],
        ),
    ]


def _description(terms: Terms) -> Iterator[str]:
    groups = f", overall and by {terms.data.label!r}" * (len(Variables(terms.data).groups) > 1)
    yield f"It gives each column's counts, or its mean, deviation and quartiles{groups}."
    yield f"No figure that rests on fewer than {terms.privacy.min_cell} patients is published."


def _warnings(terms: Terms) -> Iterator[str]:
    if not terms.private:
        yield (
            "Small cells are suppressed only in what is published. The coordinator sees them all, "
            "and the histograms show it single values, though not whose they are."
        )


STATISTICS = Analysis(
    "statistics",
    _steps,
    site=f"{__name__}.site:StatisticsSite",
    coordinator=f"{__name__}.solver:StatisticsSolver",
    title="Statistics",
    defaults=lambda draft: {"rounds": 2 if draft.private else HISTOGRAMS},
    conflicts=_conflicts,
    warnings=_warnings,
    description=_description,
    tasks=("classification", "regression", "survival"),
    supports_shared_noise=True,
)
