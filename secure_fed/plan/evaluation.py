"""The steps that end a round of training, in which the sites sum over their held-out rows.

Under DP there is one step, which sums the task's score table with noise after the last round.
Without DP each round sums only totals over all held-out rows, and the table follows once, in cells
that each hold `privacy.min_cell` patients from three sites.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

from secure_fed.plan.steps import EVALUATION, Field, Release, Step, Summand
from secure_fed.plan.terms import Terms
from secure_fed.protocols.fixed_point import steps_per_site
from secure_fed.protocols.messages import MIN_SITES
from secure_fed.tasks.cells import Cells
from secure_fed.tasks.score_table import ScoreTable

# The steps before and after `EVALUATION`, in order.
SIZE, CELLS, TABLE, INFLUENCE = (
    f"{EVALUATION}_{n}" for n in ("size", "cells", "table", "influence")
)
HELD_OUT_STEPS = (SIZE, EVALUATION, CELLS, TABLE, INFLUENCE)
# The fields of those steps.
KNOWN_TOTALS, VERDICTS, KNOWN_TABLE = "held-out totals", "held-out verdicts", "held-out cells"
TOTALS, FILLED = "totals", "filled"  # two of their summands

_RESOLUTION = 1 / 16  # of a total over all rows; a finer one could be solved for single rows
_MOST_UNITS = 20  # a test's size grows with its least count, so a large one counts in larger units


@dataclass(frozen=True)
class RegionTest:
    """The test of a region of the score table that must not be empty.

    A test of sites alone would show the narrow regions that have three sites but few patients. So
    one test is of both: each site adds its patients in whole `unit`s, up to a `cap` at which two
    sites cannot reach `least`. The `padding` sites, of which any sum has one, add 1 more. An empty
    region then fails as a small one does, and no verdict shows that a few patients are there.
    """

    unit: int
    least: int
    padding: tuple[str, ...]

    @classmethod
    def of(cls, terms: Terms) -> "RegionTest":
        """Return the rule for the study's `privacy.min_cell`."""
        unit = math.ceil(terms.privacy.min_cell / _MOST_UNITS)
        least = max(MIN_SITES, math.ceil(terms.privacy.min_cell / unit))
        padding = sorted(terms.sites)[terms.aggregation.threshold - 1 :]
        # Under any cap, either three sites miss 4 or two reach it.
        return cls(unit, 5 if least == 4 else least, tuple(padding))

    @property
    def cap(self) -> int:
        """The most units that one site adds."""
        return (self.least - 1) // 2


def score_table_of(terms: Terms) -> ScoreTable:
    """Return the task's score table."""
    return terms.task.score_table(terms)


def summand_of(table: ScoreTable) -> Summand:
    """Return the table as the sites send it."""
    if table.bound:
        return Summand(table.name, table.shape, table.bound)
    return Summand(table.name, table.shape, kind="count")


def cells_of(terms: Terms) -> Cells | None:
    """Return the rule that merges the table's entries, or None if it is sent as it is."""
    table = score_table_of(terms)
    if terms.private or terms.privacy.min_cell == 1 or table.is_over_all_rows:
        return None
    return _shared(terms.task.cells(table))


@lru_cache(maxsize=8)
def _shared(cells: Cells) -> Cells:
    """Return one instance for equal rules, so that their regions are listed once."""
    return cells


def influence_slots(terms: Terms) -> int:
    """Return the most scores whose influences are summed."""
    return 16 + 8 * len(terms.task.output_names)


def evaluation_steps(terms: Terms) -> list[Step]:
    """Return the steps over held-out rows, or nothing if no rows are held out."""
    if terms.evaluation.holdout == 0:
        return []
    table, last = score_table_of(terms), (terms.rounds,)
    if terms.private:
        share = terms.privacy.evaluation_share
        release = Release(EVALUATION, table.meaning, sensitivity=table.sensitivity, share=share)
        return [
            Step(EVALUATION, table.meaning, [summand_of(table)], releases=[release], rounds=last)
        ]
    steps = _round_steps(terms, table)
    after, fields = EVALUATION if steps else None, []
    if cells := cells_of(terms):
        steps.append(
            Step(CELLS, _tests_in_words(terms), _tests(terms, cells), rounds=last, after=after)
        )
        fields.append(_verdicts(cells))
    if not table.is_over_all_rows:
        meaning = table.meaning + ", in cells that passed the tests" * bool(cells)
        before = CELLS if cells else after
        steps.append(
            Step(TABLE, meaning, [summand_of(table)], fields=fields, rounds=last, after=before)
        )
    return [*steps, _influence_step(terms, table, after or TABLE)]


def _round_steps(terms: Terms, table: ScoreTable) -> list[Step]:
    """Return the step of totals over all held-out rows, after the test that it waits for."""
    if table.is_over_all_rows:
        totals = Step(EVALUATION, table.meaning, [summand_of(table)])
    elif names := terms.task.mean_scores:
        bound = math.floor(steps_per_site(len(terms.sites)) * _RESOLUTION)
        summand = Summand(TOTALS, (1 + len(names),), bound, resolution=_RESOLUTION)
        totals = Step(EVALUATION, "the number of held-out rows, and their total scores", [summand])
    else:
        return []
    if (least := terms.privacy.min_cell) == 1:
        return [totals]
    may_fail = terms.aggregation.threshold < len(terms.sites)  # it then gets a second chance
    rounds = tuple(sorted({1, terms.rounds if may_fail else 1}))
    meaning = f"a test that three sites or more hold out {least} or more patients in all"
    return [Step(SIZE, meaning, _plain_tests(terms, 1), rounds=rounds), totals]


def _tests_in_words(terms: Terms) -> str:
    least = terms.privacy.min_cell
    return f"tests of which groups of held-out rows have {least} patients, from three sites"


def _tests(terms: Terms, cells: Cells) -> list[Summand]:
    rule, loose = RegionTest.of(terms), sum(each.may_be_empty for each in cells.regions.values())
    least = rule.least + len(rule.padding)
    filled = Summand(FILLED, (len(cells.regions) - loose,), kind="test", least=least)
    return [each for each in (filled, *_plain_tests(terms, loose)) if each.size]


def _verdicts(cells: Cells) -> Field:
    meaning = "which groups of held-out rows have enough patients"
    return Field(VERDICTS, meaning, (len(cells.regions),), "uint8", high=1)


def _plain_tests(terms: Terms, groups: int) -> list[Summand]:
    """Return the two tests of groups that may be empty."""
    return [
        Summand("patients", (groups,), kind="test", least=terms.privacy.min_cell),
        Summand("sites", (groups,), kind="test", least=MIN_SITES),
    ]


def _influence_step(terms: Terms, table: ScoreTable, after: str) -> Step:
    meaning, source = "the sums over held-out rows", EVALUATION if table.is_over_all_rows else TABLE
    fields = [Field(KNOWN_TABLE, meaning, table.shape, "float64", after=source)]
    if (names := terms.task.mean_scores) and not table.is_over_all_rows:
        fields.append(Field(KNOWN_TOTALS, meaning, (1 + len(names),), "float64"))
    if cells := cells_of(terms):
        fields.append(replace(_verdicts(cells), after=CELLS))
    return Step(
        INFLUENCE,
        "rounded totals over all held-out rows, which refine each score and give its interval",
        [Summand(name, (influence_slots(terms),), kind="count") for name in ("shifts", "spreads")],
        fields=fields,
        rounds=(terms.rounds,),
        after=after,
    )
