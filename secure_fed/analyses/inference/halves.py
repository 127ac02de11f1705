"""What the sites and the solvers of all analyses have in common. They compute in NumPy."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from secure_fed.analyses.inference.limbs import Floats
from secure_fed.analyses.inference.small_cells import banded
from secure_fed.analyses.inference.study import CELL_KINDS
from secure_fed.data.read_counts import ColumnCounts
from secure_fed.data.rows import ArrayRows
from secure_fed.methods import Table

Arrays = dict[str, Floats]

NOISE = " noise"  # ends the name of a summand's deviation of noise, in an opened sum


def floats(arrays: Mapping[str, ArrayLike]) -> Arrays:
    """Return a float64 copy of each array or number."""
    return {name: np.array(value, np.float64) for name, value in arrays.items()}


def unusable_cells(rows: ArrayRows, columns: list[str]) -> list[list[int]]:
    """Return, for each column, the counts that `CELL_KINDS` names."""
    counts = (rows.tally.columns[name] if rows.tally else ColumnCounts() for name in columns)
    return [[of.unknown, of.out_of_range, of.censored] for of in counts]


def cells_table(cells: Mapping[str, Floats], least: int) -> list[Table]:
    """Return the report's table of the summed `unusable_cells`, or none if they are all 0."""
    listed = [[name, *(banded(n, least) for n in of)] for name, of in cells.items() if of.any()]
    caption = (
        "Cells that did not fit the study, among all rows. An unlisted category counts as missing. "
        "A value outside its declared range was used as it is, and a censored one, such as <5, at "
        "its limit."
    )
    return [Table(["Column", *CELL_KINDS], listed, caption)] if listed else []


def without_outcome(rows: ArrayRows) -> int:
    """Return how many rows were left out for lack of an outcome when the file was read."""
    return rows.tally.unlabelled if rows.tally else 0
