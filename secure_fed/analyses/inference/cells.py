"""The groups of patients that a regression's terms single out.

An estimate that rests on a few patients gives their outcomes away, and the term's mean in the
model gives their number. So a fit without DP counts each such cell, and refuses a small one.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from secure_fed.analyses.inference.limbs import Floats, Mask
from secure_fed.plan.formula import Factor, Formula, is_indicator, range_of
from secure_fed.study.keys.data_keys import Data


@dataclass(frozen=True)
class Condition:
    """The condition that a column has a category or, without one, any number but `value`."""

    column: str
    value: float  # the category's place, or the number
    category: str | None = None

    def holds(self, values: Floats) -> Mask:
        """Return whether the condition holds for each value. It is False for a missing one."""
        if self.category is not None:
            return np.asarray(values == self.value)
        return np.asarray((values != self.value) & ~np.isnan(values))

    def __str__(self) -> str:
        if self.category is not None:
            return f"the category {self.category!r} of {self.column!r}"
        return f"a value of {self.column!r} other than {self.value:g}"


Cell = tuple[Condition, ...]  # a cell is the patients who meet all of its conditions


def _conditions(name: str, data: Data) -> list[Condition]:
    column = data.columns[name]
    if column.categories:
        return [Condition(name, place, each) for place, each in enumerate(column.categories)]
    return [Condition(name, value) for value in dict.fromkeys([0.0, *range_of(column)])]


def cells_of(formula: Formula, data: Data) -> list[Cell]:
    """Return a cell for each category, for each number's other values, and for their crossings."""
    crossed = dict.fromkeys(tuple(factor.column for factor in term) for term in formula.terms)
    return [
        cell
        for names in crossed
        for cell in itertools.product(*(_conditions(name, data) for name in names))
    ]


def is_yes_or_no(cell: Cell, data: Data) -> bool:
    """Return whether all of the cell's columns are categories, or numbers from 0 to 1."""
    return is_indicator(tuple(Factor(each.column, each.category) for each in cell), data)


def is_saturated(formula: Formula, data: Data) -> bool:
    """Return whether each cell has a coefficient, so that the fit reveals each cell's events."""
    columns = {factor.column for term in formula.terms for factor in term}
    cells = math.prod(len(_conditions(name, data)) for name in columns)
    is_table = all(is_indicator(term, data) for term in formula.terms)
    return is_table and cells == len(formula.terms) + 1
