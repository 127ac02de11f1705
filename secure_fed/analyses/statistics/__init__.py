"""Descriptive statistics of the pooled cohort, overall and by outcome: a paper's Table 1."""

import math
from collections.abc import Iterator
from dataclasses import replace

from secure_fed.analyses.inference import study
from secure_fed.analyses.inference.count_tests import FEWEST_SITES, cell_test, sites_test
from secure_fed.analyses.inference.limbs import exact_summand
from secure_fed.analyses.statistics.cells import CellLayout
from secure_fed.analyses.statistics.scale import ROOT
from secure_fed.analyses.statistics.variables import Variables
from secure_fed.methods import Draft, Field, Release, Step, Summand, Terms
from secure_fed.plan.analysis import Analysis
from secure_fed.plan.bins import fullness_test

MAX_COLUMNS = 500
# Without DP: the most sums that test spans of values, and that count the patients in bins.
MOST_SEARCHES, MOST_COUNTS = 12, 9
EXACT_ROUNDS = MOST_SEARCHES + MOST_COUNTS + 3  # most studies need about 7
MOMENTS = 2  # the total, and the total of squares
MOST_BINS = 160  # of one number
MOST_POINTS = 12  # a number with more distinct values is searched only near its quartiles
NOISY_BINS = 24
NOISY_PARTS = 4  # of a number: whether it is there, it, its square, whether it is out of range


def _conflicts(draft: Draft) -> Iterator[str]:
    yield from study.threshold_conflicts(draft)
    if (count := len(draft["data.columns"])) > MAX_COLUMNS:
        yield f"data.columns has {count} columns; give statistics at most {MAX_COLUMNS}"
    if draft["rounds"] < EXACT_ROUNDS and not draft.private:
        yield f"rounds is {draft['rounds']}, but the quartiles may take {EXACT_ROUNDS}; remove it"


def _steps(terms: Terms) -> list[Step]:
    of = Variables(terms.data)
    if not terms.private:
        return _exact_steps(terms, of)[: None if of.numbers else 2]
    summary, histogram = _noisy_steps(of)
    return [replace(summary, rounds=(1,)), *[histogram] * bool(of.numbers)]


def spans_in_a_sum(terms: Terms) -> int:
    """Return how many spans of each number one sum tests. A very large table takes fewer."""
    of = Variables(terms.data)
    return 126 if len(of.headings) * len(of.numbers) * terms.privacy.min_cell <= 2000 else 62


def votes_of_three(terms: Terms) -> bool:
    """Return whether spans are tested in the finer way that three sites allow."""
    return len(terms.sites) == FEWEST_SITES and spans_in_a_sum(terms) > 62


def _exact_steps(terms: Terms, of: Variables) -> list[Step]:
    least, spans, cells = terms.privacy.min_cell, spans_in_a_sum(terms), CellLayout(of).shape
    numbers = len(of.numbers)
    each = (len(of.headings), numbers)

    def flags(name: str, meaning: str, *shape: int) -> Field:
        return Field(name, meaning, shape, "uint8", high=1)

    def leaves(name: str, meaning: str, *shape: int) -> Field:
        return Field(name, meaning, shape, "float64", low=0, high=ROOT.end)

    steps = [
        Step(
            "cells",
            "tests of whether each outcome, category and set of missing or unusable values has "
            "enough patients and sites",
            [*cell_test(cells, least).summands(), sites_test("common", cells, FEWEST_SITES)],
            fields=[flags("asked", "the cells to test", *cells)],
            rounds=(1, 2, 3),
        ),
        Step(
            "counts",
            "the counts of the cells that passed, overall and by outcome",
            [Summand("counts", cells, kind="count")],
            fields=[flags("asked", "the cells that passed", *cells)],
            rounds=(1, 2, 3),
        ),
        Step(
            "spans",
            "tests of which spans of each number's values hold enough patients and sites",
            [fullness_test("full", (*each, spans), least, of_three=votes_of_three(terms))],
            fields=[leaves("spans", "the spans to test", numbers, spans, 2)],
        ),
        Step(
            "bins",
            "the counts in the bins that passed, for each number's quartiles",
            [Summand("below", (*each, MOST_BINS), kind="count")],
            fields=[
                leaves("ends", "where each bin ends", numbers, MOST_BINS),
                flags("asked", "the bins that passed for each outcome", *each, MOST_BINS),
                flags("blurred", "the counts of values that must stay hidden", *each),
            ],
        ),
        Step(
            "unusual",
            "tests of whether a few unusual values would dominate a number's mean or deviation",
            cell_test((*each, 2), least).summands(),
            fields=[
                leaves("usual", "the usual values", *each, 1 + MOST_POINTS, 2),
                flags("asked", "the tests to make", *each, 2),
            ],
        ),
        Step(
            "moments",
            "each number's total and total of squares, overall and by outcome, where they passed",
            [exact_summand("moments", (*each, MOMENTS), len(terms.sites))],
            fields=[
                Field("centres", "a value to subtract from each number", (numbers,), "float64"),
                flags("asked", "the totals that passed", *each, MOMENTS),
            ],
        ),
    ]
    shape = (len(of.groups),)
    rows = Field("rows", "which outcomes count together", shape, "uint8", high=len(of.groups))
    return [replace(step, fields=[rows, *step.fields]) for step in steps]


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
    least = terms.privacy.min_cell
    if terms.private:
        yield f"No figure that rests on fewer than {least} patients is published."
    elif least > 1:
        yield (
            f"No figure that rests on fewer than {least} patients, or on fewer than three sites, "
            "is summed or published. The coordinator learns only that such a cell is too small."
        )


def _warnings(terms: Terms) -> Iterator[str]:
    if not terms.private and terms.privacy.min_cell == 1:
        yield (
            "privacy.min_cell is 1, so the sums and the published files can show single patients' "
            "values, and the totals of a single site."
        )
    elif not terms.private:
        yield (
            "The sums are exact. Two runs on nearly the same patients, or two columns that differ "
            "in only a few, can be subtracted from one another. Only DP prevents that."
        )


STATISTICS = Analysis(
    "statistics",
    _steps,
    site=f"{__name__}.site:StatisticsSite",
    coordinator=f"{__name__}.solver:StatisticsSolver",
    title="Statistics",
    replayed=True,
    defaults=lambda draft: {"rounds": 2 if draft.private else EXACT_ROUNDS},
    conflicts=_conflicts,
    warnings=_warnings,
    description=_description,
    tasks=("classification", "regression", "survival"),
    supports_shared_noise=True,
)
