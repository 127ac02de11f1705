"""The cells of Table 1 without DP: which to test next, and which counts may then be summed.

A cell is tested by outcome only once it has passed over all patients. Otherwise the verdicts
would show the outcome of a patient who is alone in a category.
"""

import itertools
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from secure_fed.analyses.inference.count_tests import Grade, Grades, fails, grades_of
from secure_fed.analyses.inference.limbs import Floats, Mask
from secure_fed.analyses.inference.study import CELL_KINDS
from secure_fed.analyses.statistics.variables import Variables

EVERYONE, NO_OUTCOME = 0, 1  # the first two cells
NUMBER_CELLS = ("0", "1", "present", "missing", "not 0 or 1", "not whole")


class CellLayout:
    """The place of each cell on the second axis of a sum. The first is `Variables.headings`.

    Attributes:
        misfits: For each of the study's columns, the cells that `CELL_KINDS` names.
        categories: For each column of categories, their cells and then that of missing values.
        numbers: For each number, the cells that `NUMBER_CELLS` names.
    """

    def __init__(self, of: Variables) -> None:
        places = itertools.count(2)

        def take(count: int) -> list[int]:
            return list(itertools.islice(places, count))

        self.misfits = {name: take(len(CELL_KINDS)) for name in sorted(of.data.columns)}
        self.categories = {name: take(len(own) + 1) for name, own in of.categories.items()}
        self.numbers = {
            name: dict(zip(NUMBER_CELLS, take(len(NUMBER_CELLS)), strict=True))
            for name in of.numbers
        }
        self.shape = (len(of.headings), next(places))


class TestedCells:
    """What follows from the sums of the step `cells` so far. The first must have opened.

    Attributes:
        verdicts: The verdict on each cell, in the shape of the `layout`.
        rows: For each group, the row of a sum in which its patients count. Groups that are too
            small share the row of a large one, and that row is the `pool`.
        pool: That row, if there is one. It is tested like the others, but is not published.
        blocks: The rows after the first that hold patients, if there are several.
    """

    def __init__(self, of: Variables, tests: Sequence[Mapping[str, Floats]]) -> None:
        self.layout, self._is_common = CellLayout(of), np.zeros(CellLayout(of).shape, bool)
        self.verdicts = np.zeros(self.layout.shape, np.int64)
        for total in tests:
            self.verdicts = np.where(total["asked"], grades_of(total), self.verdicts)
            self._is_common |= total["common"] > 0
        groups = self.verdicts[:, EVERYONE]
        self.rows, self.pool = np.arange(len(groups))[-len(of.groups) :], None
        self.hidden_groups = fails(groups)
        if self.hidden_groups[1:].any():
            large = [row for row in self.rows if groups[row] == Grade.LARGE]
            self.pool = int(
                min(large[::-1], key=self._is_common[:, EVERYONE].__getitem__, default=1)
            )
            self.hidden_groups[self.pool] = True
            self.rows = np.where(self.hidden_groups[1:], self.pool, self.rows)
        blocks = [int(row) for row in np.unique(self.rows) if groups[row] == Grade.LARGE]
        self.blocks = blocks if len(blocks) > 1 else []

    @staticmethod
    def first_request(of: Variables) -> dict[str, Floats]:
        """Return the fields of the first test: the groups' sizes, and the cells of all patients."""
        layout = CellLayout(of)
        asked = np.zeros(layout.shape)
        asked[0] = asked[:, EVERYONE] = 1
        for own in layout.numbers.values():  # a verdict on these would show one patient's value
            asked[0, [own["0"], own["1"]]] = 0
        return {"asked": asked, "rows": np.arange(len(asked), dtype=np.float64)[-len(of.groups) :]}

    def verdict(self, number: str, cell: str) -> Grades:
        """Return the verdict on one of a number's `NUMBER_CELLS`, for each heading."""
        return self.verdicts[:, self.layout.numbers[number][cell]]

    def is_flag(self, number: str) -> bool:
        """Return whether a number is always 0 or 1, and so is counted like a category."""
        has_values = self.verdict(number, "present")[0] == Grade.LARGE
        return bool(has_values and self.verdict(number, "not 0 or 1")[0] == Grade.EMPTY)

    @cached_property
    def tables(self) -> dict[str, list[int]]:
        """For each column, the cells that divide the patients. The last is of missing values."""
        return self.layout.categories | {
            name: [
                *([own["0"], own["1"]] if self.is_flag(name) else [own["present"]]),
                own["missing"],
            ]
            for name, own in self.layout.numbers.items()
        }

    def to_test(self) -> Mask:
        """Return the cells that the next test is to have, which are none once all are done."""
        wanted = np.zeros(self.layout.shape, bool)
        for cells in self.tables.values():
            wanted[0, cells] = True
            wanted[np.ix_(self.blocks, cells)] = self.verdicts[0, cells] == Grade.LARGE
        return np.asarray(wanted & (self.verdicts == Grade.UNTESTED))

    @cached_property
    def to_count(self) -> Mask:
        """The cells whose counts may be summed, once all have been tested."""
        chosen, rows = np.zeros(self.layout.shape, bool), [0, *self.blocks]
        for cell in (NO_OUTCOME, *itertools.chain(*self.layout.misfits.values())):
            chosen[0, cell] = self.verdicts[0, cell] == Grade.LARGE
        chosen[rows, EVERYONE] = True
        for name, cells in self.tables.items():
            *listed, missing = range(len(cells))
            if name in self.layout.categories:  # rather hide a category that is not common
                listed.reverse()
                listed.sort(key=self._is_common[0, cells].__getitem__)
            table = np.ix_(rows, cells)
            chosen[table] = ~hidden_cells(self.verdicts[table], [missing, *listed])
        return chosen


def hidden_cells(verdicts: Grades, covers: Sequence[int]) -> Mask:
    """Return which cells of a column to leave unsummed, so that no total gives a small one away.

    A category that fails is hidden together with a large one, its cover. If it fails only in some
    group, it is hidden in every group, and its cover must be large in every group.

    Args:
        verdicts: A row for all patients, and then one for each group, if there are several.
        covers: The categories, in the order in which they are preferred as a cover.
    """
    overall, in_groups = fails(verdicts[0]), np.asarray(fails(verdicts).any(0))
    is_large = verdicts == Grade.LARGE
    cover = next((each for each in covers if is_large[:, each].all()), None)
    if cover is not None:
        overall[cover], in_groups[cover] = overall.any(), in_groups.any()
    elif in_groups.any():
        in_groups[:], cover = True, next((each for each in covers if is_large[0, each]), None)
        if cover is None or _has_pinned_cell(verdicts):
            overall[:] = True
        else:
            overall[cover] = overall.any()
    hidden = np.vstack([overall, *[in_groups] * len(verdicts[1:])])
    return np.asarray(hidden & (verdicts[0] != Grade.EMPTY))


def _has_pinned_cell(verdicts: Grades) -> bool:
    """Return whether a small cell follows from the margins and the cells known to be empty."""
    for group, category in np.argwhere(fails(verdicts[1:])):
        # Its count is free only if patients can be moved round a cycle of cells that includes it.
        free = (verdicts[1:] != Grade.EMPTY) & (verdicts[0] != Grade.EMPTY)
        free[group, category] = False
        reached = free[group]
        for _ in range(len(free)):
            reached = free[free[:, reached].any(1)].any(0)
        if not reached[category]:
            return True
    return False
