"""The layout of a table of weighted means, and which of its rows may be summed."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from secure_fed.analyses.inference.count_tests import CountTest
from secure_fed.analyses.inference.limbs import Floats
from secure_fed.methods import Summand, Terms
from secure_fed.plan.formula import range_of
from secure_fed.study.keys.data_keys import Column

# A row's cells: the patients who count in it, those with a gap, those whose value is not the site's
# commonest, not one of its two commonest, or not each end of the range.
COUNTED, GAPS, OFF_MODE, THIRD_VALUES, NOT_LOW, NOT_HIGH = range(6)
CELLS = 6


class TableRow(NamedTuple):
    """A number, or one category of a column. The totals of a number are about its `centre`."""

    column: str
    category: str | None = None
    centre: float = 0.0

    @property
    def name(self) -> str:
        return self.column if self.category is None else f"{self.column}={self.category}"


class WeightedTable:
    """Variables by groups of patients. Its first row has no variable, and counts the patients.

    Its sum has, for each group and row, Σ wᵃ·xᵇ for a and b from 0 to 2.
    """

    def __init__(
        self, name: str, groups: Sequence[str], columns: Mapping[str, Column], terms: Terms
    ) -> None:
        self.name, self.groups, self.columns, self.rows = name, groups, columns, [TableRow("")]
        for own, column in sorted(columns.items()):
            if column.categories:
                self.rows += [TableRow(own, category) for category in column.categories]
            else:
                self.rows.append(TableRow(own, None, range_of(column)[0]))
        self.shape = (len(groups), len(self.rows))
        least, sites = terms.privacy.min_cell, len(terms.sites)
        self.cells = CountTest(
            f"{name}_cells", (*self.shape, CELLS), least, sites, tells_empty=True
        )
        self.dominant = CountTest(f"{name}_dominant", self.shape, least, sites, by_site=False)

    def summands(self) -> list[Summand]:
        """Return the summands of its tests."""
        return [*self.cells.summands(), *self.dominant.summands()]

    def to_sum(self, total: Mapping[str, Floats]) -> Floats:
        """Return which rows passed in every group, and which have gaps that must stay uncounted.

        A category that fails is withheld together with a large one, or the rest would give it away.
        """
        found = self.cells.verdicts(total)
        failed = np.delete(found.failed, GAPS, 2).any(2) | self.dominant.verdicts(total).few
        passed = np.asarray(~failed.any(0))
        is_large = np.asarray(~(failed | found.empty[..., COUNTED]).any(0))
        for name in (name for name, column in self.columns.items() if column.categories):
            own = np.array([row.column == name for row in self.rows[1:]]).nonzero()[0] + 1
            if not passed[own].all():
                covers = own[is_large[own]]
                passed[covers[-1:] if len(covers) else own] = False
        return np.array([passed, found.failed[..., GAPS].any(0)], np.float64)
