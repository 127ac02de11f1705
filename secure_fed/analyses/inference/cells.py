"""The groups of patients that a regression's terms single out.

A term's sums are over the patients in such a group alone. If they are few, the sums at a few
different coefficients can be solved for all their values. So a fit without DP tests each group.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from secure_fed.analyses.inference.limbs import Floats, Mask
from secure_fed.plan.formula import Formula, range_of
from secure_fed.study.keys.data_keys import Data

_SAMPLE = 2000  # values


@dataclass(frozen=True)
class Condition:
    """The condition that a column has a category or, without one, any number but `value`.

    If `value` is None, it stands for the number that most of the site's rows have, if there is one.
    """

    column: str
    value: float | None  # the category's place, or the number
    category: str | None = None

    def holds(self, values: Floats) -> Mask:
        """Return whether the condition holds for each value. It is False for a missing one."""
        if self.category is not None:
            return np.asarray(values == self.value)
        is_known, value = ~np.isnan(values), self.value
        if value is None:
            value = middle(values[is_known])
            if 2 * np.count_nonzero(values == value) <= np.count_nonzero(is_known):
                return is_known
        return np.asarray((values != value) & is_known)

    def __str__(self) -> str:
        if self.category is not None:
            return f"the category {self.category!r} of {self.column!r}"
        value = "its usual one" if self.value is None else f"{self.value:g}"
        return f"a value of {self.column!r} other than {value}"


Cell = tuple[Condition, ...]  # a cell is the patients who meet all of its conditions


def ranked(values: Floats, place: int) -> float:
    """Return the value that has this place in ascending order."""
    if step := len(values) // _SAMPLE:  # where many are equal, a guess is quick to confirm
        guess = np.sort(values[::step])[place // step]
        if np.count_nonzero(values < guess) <= place < np.count_nonzero(values <= guess):
            return float(guess)
    return float(np.partition(values, place)[place])


def middle(values: Floats) -> float:
    """Return the middle one of the values, or 0. If most are equal, it is that value."""
    return ranked(values, len(values) // 2) if len(values) else 0.0


def _conditions(name: str, data: Data) -> list[Condition]:
    """Return a column's categories or, for a number, that it is not 0 or an end of its range."""
    column = data.columns[name]
    if column.categories:
        return [Condition(name, place, each) for place, each in enumerate(column.categories)]
    return [Condition(name, value) for value in dict.fromkeys([0.0, *range_of(column)])]


def is_flag(name: str, data: Data) -> bool:
    """Return whether a column is a number that is declared from 0 to 1."""
    return data.columns[name].range == [0, 1]


def products_of(formula: Formula) -> list[tuple[str, ...]]:
    """Return the columns of each main effect and of each interaction."""
    return list(dict.fromkeys(tuple(factor.column for factor in term) for term in formula.terms))


def single_cells(formula: Formula, data: Data) -> list[Cell]:
    """Return a cell for each category, and for each number's values but 0, an end or its mode."""
    cells: list[Cell] = []
    for name, *others in products_of(formula):
        if not others:
            off_mode = [] if data.columns[name].categories else [Condition(name, None)]
            cells += [(each,) for each in (*_conditions(name, data), *off_mode)]
    return cells


def crossed_cells(formula: Formula, data: Data) -> list[Cell]:
    """Return the cells into which each interaction cuts the patients."""
    crossed = (names for names in products_of(formula) if len(names) > 1)
    each = ([_conditions(name, data) for name in names] for names in crossed)
    return [cell for conditions in each for cell in itertools.product(*conditions)]


def hessian_cells(formula: Formula, data: Data) -> list[Cell]:
    """Return the cells for which the Hessian has a row, or a sum or difference of its rows."""

    def conditions(name: str) -> list[Condition]:
        is_number = not data.columns[name].categories and not is_flag(name, data)
        return [Condition(name, None)] if is_number else _conditions(name, data)

    each = (map(conditions, names) for names in products_of(formula))
    return [cell for own in each for cell in itertools.product(*own)]


def overlapping(cells: list[Cell]) -> tuple[list[int], list[int]]:
    """Return the places of each two cells of which neither has all the columns of the other."""
    columns = [{each.column for each in cell} for cell in cells]
    pairs = itertools.combinations(range(len(cells)), 2)
    found = [(a, b) for a, b in pairs if columns[a] - columns[b] and columns[b] - columns[a]]
    return [a for a, _ in found], [b for _, b in found]


def comparable_cells(formula: Formula, data: Data) -> list[Cell]:
    """Return one cell for each number or yes-or-no column, and one for each other category."""
    cells: list[Cell] = []
    for name, *others in products_of(formula):
        if not others:
            own = _conditions(name, data)
            is_one = len(own) == 2 or own[0].category is None
            cells += [(each,) for each in own[: 1 if is_one else None]]
    return cells


def outcome_conditions(formula: Formula, data: Data) -> list[Condition]:
    """Return the conditions on the outcome that set patients apart. The first is the event."""
    event, label = Condition(data.label or "", 0.0), data.label or ""
    if data.time:
        return [event]
    if formula.link == "logit" or data.label_range == [0, 1]:
        return [event, Condition(label, 1.0)]
    return [event, Condition(label, None)]
