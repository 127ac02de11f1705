"""What the sites and the solvers of all analyses have in common. They compute in NumPy."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from secure_fed.analyses.inference.limbs import Floats
from secure_fed.analyses.inference.small_cells import banded
from secure_fed.analyses.inference.study import CELL_KINDS
from secure_fed.data.read_counts import ColumnCounts
from secure_fed.data.rows import Rows
from secure_fed.methods import Table

Arrays = dict[str, Floats]

NOISE = " noise"  # ends the name of a summand's deviation of noise, in an opened sum


def tensors(arrays: Mapping[str, ArrayLike]) -> dict[str, Tensor]:
    """Copy arrays to float64 tensors."""
    return {name: torch.from_numpy(np.array(value, np.float64)) for name, value in arrays.items()}


def arrays(given: Mapping[str, Tensor]) -> Arrays:
    """Return NumPy views of tensors."""
    return {name: value.numpy() for name, value in given.items()}


def unusable_cells(rows: Rows, columns: list[str]) -> list[list[int]]:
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


def without_outcome(rows: Rows) -> int:
    """Return how many rows were left out for lack of an outcome when the file was read."""
    return rows.tally.unlabelled if rows.tally else 0
