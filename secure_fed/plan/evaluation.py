"""The step that ends a round of training, in which the sites sum their task's score table."""

import math
from dataclasses import replace

from secure_fed.plan.steps import EVALUATION, Release, Step, Summand
from secure_fed.plan.terms import Terms
from secure_fed.tasks.score_table import ScoreTable

_MOST_GROUPS, _LEAST_GROUPS, _UNITS_IN_A_GROUP = 20, 3, 10
_MOST_GROUPED_CELLS = 2**17


def score_table_of(terms: Terms) -> ScoreTable:
    """Return the task's table, in random groups if its plain counts would give no intervals."""
    table = terms.task.score_table(terms)
    are_plain_counts = terms.task.counts_each_row_once and not terms.data.patient
    held_out = sum(site.rows for site in terms.sites.values()) * terms.evaluation.holdout
    room = _MOST_GROUPED_CELLS // math.prod(table.shape)
    groups = min(_MOST_GROUPS, int(held_out / _UNITS_IN_A_GROUP), room)
    if terms.private or are_plain_counts or groups < _LEAST_GROUPS:
        return table
    return replace(table, meaning=f"{table.meaning}, in {groups} random groups", groups=groups)


def summand_of(table: ScoreTable) -> Summand:
    """Return the table as the sites send it. Any groups are a further first axis."""
    shape = (table.groups, *table.shape) if table.groups > 1 else table.shape
    if table.bound:
        return Summand(table.name, shape, table.bound)
    return Summand(table.name, shape, kind="count")


def evaluation_steps(terms: Terms) -> list[Step]:
    """Return the evaluation step, or nothing if no rows are held out."""
    if terms.evaluation.holdout == 0:
        return []
    table = score_table_of(terms)
    share, rounds = terms.privacy.evaluation_share, (terms.rounds,) if terms.private else None
    release = Release(EVALUATION, table.meaning, sensitivity=table.sensitivity, share=share)
    return [Step(EVALUATION, table.meaning, [summand_of(table)], releases=[release], rounds=rounds)]
