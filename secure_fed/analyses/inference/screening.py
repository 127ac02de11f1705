"""The tests that a regression without DP must pass before its exact sums open.

Each test is in the last sum before the one that it guards, and after those of any wider group:

1. `cells` has tests only: of the cohort, of each term's patients, and of extreme values.
2. `cohort` opens the terms' totals and their rough covariances. It tests the outcomes within each
   cell, and each pair of cells.
3. `influence` tests what is left of each term once the others are allowed for.
4. The `newton` sums follow. In a logistic model, each tests whether the next may be asked for.

With `privacy.min_cell = 1` there is only `cohort`, which then also finds the empty cells.
"""

import math
from collections.abc import Iterator
from enum import IntEnum
from functools import cached_property

from secure_fed.analyses.inference import cells
from secure_fed.analyses.inference.count_tests import CountTest
from secure_fed.analyses.inference.study import CELL_KINDS
from secure_fed.methods import Summand, Terms

PATIENTS_PER_PARAMETER = 5  # with fewer, the Hessians hold about as many numbers as the rows
QUARTERS = 4  # the test `influence` counts patients in these parts

Span = tuple[int, int]  # a span's first time bin, and the one after its last


class Group(IntEnum):
    """The groups of patients in the test `groups`. The first five are counted if they pass."""

    NO_OUTCOME = 0  # rows that were left out when the files were read
    JOINED = 1  # patients whose visits were joined into one row
    LEFT_OUT = 2  # for lack of a value
    REPEATED = 3  # with several rows in the fit
    WITHOUT_EVENT = 4
    IMPOSSIBLE = 5  # with an outcome that the likelihood does not allow
    COMPLETE = 6  # with every value
    INFORMATIVE = 7  # of those, the ones who tell something beyond their site's baseline


COUNTED = Group.WITHOUT_EVENT + 1


def halves(span: Span) -> tuple[Span, Span]:
    """Return the two spans into which the tree of time bins splits one."""
    first, end = span
    return (first, (first + end) // 2), ((first + end) // 2, end)


def _subspans(span: Span) -> Iterator[Span]:
    for half in halves(span) if span[1] - span[0] > 1 else ():
        yield from (half, *_subspans(half))


class Screening:
    """The groups that a study's regression tests, and each test's declaration.

    Attributes:
        groups: The patients of each `Group`.
        enough: All patients, against the number that a model with this many terms needs.
        outcomes: The patients who meet each of `outcome_conditions`.
        single: Each of `singles`, among all patients used and then among those who are informative.
        crossed: The same for each of `crossings`.
        twins: For each of `twin_pairs`, the patients in whom the two differ.
        extremes: The patients who dominate the terms of each product, the outcome or the offset.
        gaps: The patients who lack each column.
        sole_gaps: The patients who lack only that column.
        misfits: Each column's cells of each of `CELL_KINDS`.
        left_out: For survival, the patients left out, with the event and without.
        events: For survival, the patients with an event in each of `spans`.
        within: Each of `singles` and `crossings`, with each of `outcome_conditions`.
        shared: For each of `shared_pairs`, the patients who are in both cells.
        influence: For each term, about how many patients its estimate rests on.
        combinations: For each term, the patients whom it sets apart when others are added to it.
        unexplained: In a logistic model, the patients whose outcome is not all but predicted.
    """

    def __init__(self, terms: Terms) -> None:
        formula, data, least = terms.formula, terms.data, terms.privacy.min_cell
        assert formula is not None
        self.least, self.is_on, sites = least, least > 1, len(terms.sites)
        self.singles = cells.single_cells(formula, data)
        self.crossings = cells.crossed_cells(formula, data)
        self.comparable = cells.comparable_cells(formula, data)
        self.hessian_cells = cells.hessian_cells(formula, data)
        self.outcome_conditions = cells.outcome_conditions(formula, data)
        self.products = cells.products_of(formula)
        self.spans = list(_subspans((0, len(data.time_bins))))
        self._sites, self._columns = sites, len(formula.columns)

        def test(name: str, *shape: int, least: int = least, **kind: bool) -> CountTest:
            return CountTest(name, shape, least if self.is_on else 1, sites, **kind)

        count, columns, outcomes = len(formula.terms), self._columns, len(self.outcome_conditions)
        needed = max(least, PATIENTS_PER_PARAMETER * (count + 1))
        self.groups = test("groups", len(Group), tells_empty=True)
        self.enough = test("enough", 1, least=needed, by_site=False, strict=True)
        self.outcomes = test("outcomes", outcomes, tells_empty=True)
        self.single = test("single", len(self.singles), 2, tells_empty=True)
        self.crossed = test("crossed", len(self.crossings), 2, strict=True)
        self.extremes = test("extremes", len(self.products) + 2, by_site=False)
        self.gaps = test("gaps", columns, tells_empty=True)
        self.sole_gaps = test("sole_gaps", columns, strict=True)
        self.misfits = test("misfits", columns, len(CELL_KINDS), tells_empty=True)
        self.left_out = test("left_out", 2 * bool(data.time), strict=True)
        self.events = test("events", len(self.spans), strict=True)
        every = len(self.singles) + len(self.crossings)
        self.within = test("within", every, outcomes, by_site=False, tells_empty=True)
        # A cell that just passes has patients of unequal influence, so this asks for four fifths.
        resting = math.ceil(QUARTERS * least * 4 / 5)
        self.influence = test("influence", count, least=resting, by_site=False)
        self.combinations = test("combinations", count)
        is_logistic = formula.link == "logit"
        self.unexplained = test("unexplained", int(is_logistic), by_site=False, strict=True)

    @cached_property
    def twin_pairs(self) -> tuple[list[int], list[int]]:
        """The places in `comparable` of each two that belong to different columns."""
        return cells.overlapping(self.comparable if self.is_on else [])

    @cached_property
    def shared_pairs(self) -> tuple[list[int], list[int]]:
        """The places in `hessian_cells` of each two whose patients in common are tested."""
        return cells.overlapping(self.hessian_cells if self.is_on else [])

    @property
    def twins(self) -> CountTest:
        return CountTest("twins", (len(self.twin_pairs[0]),), self.least, self._sites)

    @property
    def shared(self) -> CountTest:
        shape = (len(self.shared_pairs[0]),)
        return CountTest("shared", shape, self.least, self._sites, by_site=False)

    def first_summands(self) -> list[Summand]:
        """Return the summands that must open before any exact one."""
        tests = [self.groups, self.enough, self.outcomes, self.single, self.crossed, self.twins]
        tests += [self.extremes, self.gaps, self.sole_gaps, self.misfits, self.left_out]
        # For the cohort and each cell: the sites at which a column's gaps took most of its rows.
        losses = Summand("losses", (1 + len(self.singles), self._columns), kind="count")
        return [*(each for test in (*tests, self.events) for each in test.summands()), losses]
