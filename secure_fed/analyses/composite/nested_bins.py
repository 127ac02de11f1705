"""Keep the bins of two nested cohorts from subtracting to a few patients.

Table 1 and the curves count patients in bins from one fixed tree. If one cohort lies within
another, their counts subtract to those of the patients between them. So a span is full for the
later analysis only if it is full among those patients too. A site casts the lower of its two votes.
"""

from dataclasses import replace

import numpy as np
from msgspec import structs
from numpy.typing import ArrayLike

from secure_fed.analyses.composite.catalogue import column_of
from secure_fed.analyses.composite.parts import RowPart
from secure_fed.analyses.cox import counts, curve_groups
from secure_fed.analyses.inference.halves import Arrays
from secure_fed.analyses.inference.limbs import Floats, Mask
from secure_fed.analyses.inference.patients import by_patient
from secure_fed.analyses.statistics.exact_site import ExactCounts
from secure_fed.analyses.statistics.variables import Variables
from secure_fed.data.rows import ArrayRows
from secure_fed.expressions.nodes import Node
from secure_fed.learning.analysis_rows import analysis_rows
from secure_fed.plan.plan import Plan


def _values(plan: Plan, name: str) -> Node:
    """Return how one of an analysis's columns, or its label or time, is computed."""
    outcome = plan.view and plan.view.outcome
    if outcome and name == outcome.label:
        return outcome.value.node
    if outcome and outcome.duration and name == outcome.time:
        return outcome.duration.node
    return column_of(plan, name).node


def _outcome(plan: Plan) -> list[Node]:
    return [_values(plan, name) for name in plan.data.label_columns]


def _selecting(own: Plan, earlier: Plan) -> set[str]:
    """Return the columns by which the two cohorts are told apart."""
    wheres = (plan.view and plan.view.where for plan in (own, earlier))
    one, other = (set(where.conjuncts) if where else set() for where in wheres)
    return {column for condition in one ^ other for column in condition.columns}


def counted_by_both(own: Plan, earlier: Plan) -> Mask:
    """Return for which lines of the later analysis's votes the earlier one has bins too.

    A column that tells the cohorts apart is left out. The patients between them lack whole ranges
    of it, so no span there could pass.
    """
    selecting = _selecting(own, earlier)

    def is_shared(name: str, others: list[Node]) -> bool:
        return (node := _values(own, name)) in others and selecting.isdisjoint(node.columns)

    same_outcome = all(is_shared(name, _outcome(earlier)) for name in own.data.label_columns)
    if own.formula is None:
        of, others = Variables(own.data), Variables(earlier.data).numbers
        numbers = [is_shared(name, [_values(earlier, n) for n in others]) for name in of.numbers]
        headings = [True, *[same_outcome] * len(of.headings[1:])]
        return np.asarray(np.outer(headings, numbers).astype(bool)[..., None])
    columns, lines = [_values(earlier, each[0].column) for each in curve_groups(earlier)], [True]
    for groups in curve_groups(own):
        lines += [is_shared(groups[0].column, columns)] * len(groups) + [False]  # and its gaps
    return np.asarray(np.array(lines)[:, None, None] & same_outcome)


def votes_between(own: Plan, site: str, between: ArrayRows, given: Arrays) -> Floats:
    """Return the votes that an analysis would cast if the rows `between` were its cohort."""
    view = own.view and structs.replace(own.view, where=None, weights=None, propensity=None)
    rows = analysis_rows(replace(own, view=view), between)
    if own.formula is None:
        return ExactCounts(own, site, rows).spans(given)["full"]
    patients = by_patient(rows, own.data, last_row=own.options.repeats == "last-row")
    return counts.curve_tests(own, patients, is_first=site == min(own.sites))["full"]


def rows_between(read: ArrayRows, own: ArrayLike, earlier: ArrayLike) -> ArrayRows:
    """Return the rows that one of two analyses counts and the other does not, from their parts."""
    is_own, is_earlier = (np.isin(parts, list(RowPart.COUNTED)) for parts in (own, earlier))
    return replace(read.take(is_own != is_earlier), tally=None)
