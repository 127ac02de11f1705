"""A site's parts of the sums of a view. It counts patients, never rows."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from secure_fed.analyses.inference import blur
from secure_fed.analyses.inference.cells import Condition
from secure_fed.analyses.inference.dominance import dominant_rows, weighty_patients
from secure_fed.analyses.inference.halves import Arrays
from secure_fed.analyses.inference.limbs import Floats, Mask, split
from secure_fed.analyses.inference.patients import patient_of_each_row
from secure_fed.analyses.views.checks import BALANCE, LADDER, SHARES, ViewChecks
from secure_fed.analyses.views.parts import ExpressionPart
from secure_fed.analyses.views.tables import CELLS, TableRow, WeightedTable
from secure_fed.data.rows import ArrayRows
from secure_fed.expressions.bounds import usual_range
from secure_fed.expressions.nodes import Node
from secure_fed.learning.analysis_rows import (
    analysed_mask,
    cohort_mask,
    columns_of,
    values_of,
    where_mask,
)
from secure_fed.methods import Terms
from secure_fed.plan.formula import range_of
from secure_fed.plan.view import AnalysisView, nameable_columns

# The exact total of weights that follow from a model could be solved for the patients who have each
# weight. Noise of this share in each weight moves a result by that many standard errors.
_IN_A_WEIGHT = 0.001
_IN_A_COUNT = 2.0  # patients, in a total over all sites

_OFF_MODE = Condition("", None)

# It takes an analysis's rows, and returns those that it works on and which of them are complete.
Selection = Callable[[ArrayRows], tuple[ArrayRows, Mask]]


class ViewAnswers:
    """Answers a view's steps.

    Args:
        terms: The analysis's plan.
        read: The site's rows, read whole.
        analysed: What the view makes of them, with any weights.
        select: How the analysis picks its rows among those.
    """

    def __init__(
        self, terms: Terms, read: ArrayRows, analysed: ArrayRows, select: Selection
    ) -> None:
        self._terms, self._view, self._read = terms, terms.view or AnalysisView(), read
        self._checks, self._analysed = ViewChecks(terms), analysed
        numbered = np.column_stack([analysed.x, np.arange(len(analysed))])
        self._rows, self._complete = select(replace(analysed, x=numbered))
        self._places = self._rows.x[:, -1].astype(int)  # among the analysed rows
        self._patients, self._whole = patient_of_each_row(self._rows), columns_of(terms, read)
        chosen = np.flatnonzero(analysed_mask(terms, read))[self._places]
        self._columns = {name: values[chosen] for name, values in self._whole.items()}
        # Survival curves are of all patients, and the tables must not differ from them by a few.
        self._tabled = self._complete | bool(terms.data.time)
        declared = sum(site.rows for site in terms.sites.values())
        self._share = min(1.0, max(1, len(read)) / declared)

    def _among(self, chosen: Mask) -> int:
        return len(np.unique(self._patients[chosen]))

    @cached_property
    def blurred_weights(self) -> Floats:
        """The weight of each of the analysed rows, with noise that is drawn once."""
        place = sorted(self._terms.data.columns).index(self._view.weights or "")
        weights, noise = self._analysed.x[:, place], _IN_A_WEIGHT * (self._checks.least > 1)
        return np.asarray(weights * (1 + noise * blur.normal(len(weights))))

    def tests(self) -> Arrays:
        """Return the summands of the step `derived`."""
        checks, meets = self._checks, where_mask(self._terms, self._read)
        found: Arrays = {}
        for test, counts in (
            (checks.cohort, np.full(checks.cohort.shape, len(np.unique(self._patients)))),
            (
                checks.undefined,
                [(meets & self._is_undefined(n)).any() for n in checks.defined.values()],
            ),
            (checks.parts, list(map(self._sides, checks.expression_parts))),
            (checks.dominant, list(map(self._dominating_in, checks.added_parts))),
            (checks.pairs, [self._differing(*pair) for pair in checks.expression_pairs]),
        ):
            found |= test.answer(counts)
        if not self._view.weights:
            return found
        found |= checks.unweighted.answer([(meets & ~cohort_mask(self._terms, self._read)).any()])
        if checks.heavy.summands():
            shares = [
                np.minimum(own / LADDER[:, None], 1).sum(1) for own in self._by_arm(self._tabled)
            ]
            found |= checks.ladder.answer(np.round(SHARES * np.array(shares)))
        for table in checks.tables:
            cells = np.reshape(
                [self._cells(table, *each) for each in self._table(table)], (-1, CELLS + 1)
            )
            found |= table.cells.answer(cells[:, :CELLS]) | table.dominant.answer(cells[:, CELLS])
        return found

    def _is_undefined(self, node: Node) -> Mask:
        gaps = np.isnan([self._whole[name] for name in node.columns]).any(0)
        return np.asarray(np.isnan(values_of(node, self._whole)) & ~gaps)

    def _values(self, part: ExpressionPart) -> Floats:
        return np.where(self._complete, values_of(part.node, self._columns), np.nan)

    def _dominating(self, values: Floats, width: float) -> int:
        is_known, chosen = ~np.isnan(values), np.zeros(len(values), bool)
        chosen[is_known] = dominant_rows(
            values[is_known], self._checks.least, self._share, width / 4
        )
        return self._among(chosen)

    def _dominating_in(self, part: ExpressionPart) -> int:
        low, high = usual_range(part.node, nameable_columns(self._terms.source)) or (0, 0)
        return self._dominating(self._values(part), high - low)

    def _sides(self, part: ExpressionPart) -> list[int]:
        values = self._values(part)
        if part.is_condition:
            return [self._among(values == 1), self._among(values == 0)]
        # A site with one row has no usual value, so the values other than 0 are counted too.
        return [self._among(_OFF_MODE.holds(values)), self._among(np.abs(values) > 0)]

    def _differing(self, first: ExpressionPart, second: ExpressionPart) -> int:
        """Count the patients in whom two parts differ, or agree if that is the rarer."""
        a, b = self._values(first), self._values(second)
        ways = [b, *[1 - b] * (first.is_condition and second.is_condition)]
        return min(self._among(np.abs(a - each) > 0) for each in ways)

    # Weights

    @cached_property
    def _weights(self) -> Floats:
        return np.asarray(self.blurred_weights[self._places])

    @cached_property
    def _arms(self) -> Floats:
        own = self._view.balance
        return values_of(own.arms.node, self._columns) if own else np.zeros(len(self._rows))

    def _by_arm(self, chosen: Mask) -> Iterator[Floats]:
        """Yield, for each arm, each patient's total weight."""
        for arm in range(len(self._checks.tables[0].groups)):
            members = chosen & (self._arms == arm)
            yield np.bincount(self._patients[members], self._weights[members]).astype(np.float64)

    def heavy(self, given: Arrays) -> Arrays:
        """Return the test of whether any patient weighs more than the limit of their arm."""
        heaviest = [own.max(initial=0) for own in self._by_arm(self._tabled)]
        # A patient who has no arm counts in the curves all the same.
        others = self._weights[self._tabled & np.isnan(self._arms)].max(initial=0)
        return self._checks.heavy.answer(np.maximum(heaviest, others) > given["limits"])

    def _table(self, table: WeightedTable) -> Iterator[tuple[TableRow, Mask, Floats]]:
        """Yield the members and the values of each group and row, in the order of its sum."""
        if table.name == BALANCE:
            listed = self._view.balance.covariates if self._view.balance else {}
            columns = {name: values_of(own.node, self._columns) for name, own in listed.items()}
            groups = self._arms
        else:
            data, y = self._terms.data, self._rows.y.astype(np.float64)
            y = y if y.ndim == 2 else y[:, None]
            columns = dict(zip(sorted(data.columns), self._rows.x.T, strict=False))
            columns |= zip(data.label_columns, y.T, strict=True)
            groups = y[:, -1] * (len(table.groups) > 1)
        for group in range(len(table.groups)):
            members = self._tabled & (groups == group)
            yield table.rows[0], members, np.zeros(len(members))
            for row in table.rows[1:]:
                values = columns[row.column]
                if row.category is not None:
                    place = (table.columns[row.column].categories or []).index(row.category)
                    values = np.where(np.isnan(values), np.nan, values == place)
                yield row, members, values

    def _cells(
        self, table: WeightedTable, row: TableRow, members: Mask, values: Floats
    ) -> list[int]:
        """Return the counts that `tables.py` lists, and then the patients who dominate."""
        own, typical = np.where(members, values, np.nan), self._weights[members]
        is_known = ~np.isnan(own)
        counted = own == 1 if row.category is not None else is_known
        relative = self._weights / (typical.mean() if len(typical) else 1)
        counts = [
            weighty_patients(self._patients, relative, counted),
            self._among(members & ~is_known),
        ]
        if row.category is not None or row is table.rows[0]:
            return [*counts, *[0] * (CELLS - 1)]
        distinct, sizes = np.unique(own[is_known], return_counts=True)
        is_third = is_known & ~np.isin(own, distinct[np.argsort(-sizes, kind="stable")[:2]])
        low, high = range_of(table.columns[row.column])
        others = _OFF_MODE.holds(own), is_third, is_known & (own != low), is_known & (own != high)
        return [*counts, *map(self._among, others), self._dominating(own, high - low)]

    def moments(self, given: Arrays) -> Arrays:
        """Return the totals of each table's rows that passed.

        Where a few patients have a gap, all of a row's totals are scaled by one secret factor,
        which hides their count and leaves the site's means as they are.
        """
        found, sites = {}, len(self._terms.sites)
        for table in self._checks.tables:
            passed, hides_gaps = np.tile(given[f"{table.name}_rows"], len(table.groups))
            sums, noise = np.zeros((len(passed), 3, 3)), dict[tuple[int, str], float]()
            for place, (row, members, values) in enumerate(self._table(table)):
                if passed[place] and (used := members & ~np.isnan(values)).any():
                    both = self._weights[used], values[used] - row.centre
                    weights, x = (np.vander(each, 3, increasing=True) for each in both)
                    draw = noise.setdefault(
                        (place // len(table.rows), row.column), blur.normal(1)[0]
                    )
                    more = hides_gaps[place] * draw * _IN_A_COUNT / math.sqrt(sites)
                    sums[place] = weights.T @ x * (1 + more / used.sum())
            found[table.name] = split(sums.reshape(*table.shape, 3, 3), sites)
        return found
