"""Group a site's rows into units of privacy: patients or, without `data.patient`, single rows."""

from dataclasses import dataclass
from typing import Generic

import numpy as np

from secure_fed.arrays import Array, Kind, as_array, like
from secure_fed.data.rows import Rows


@dataclass(frozen=True)
class Units(Generic[Kind]):
    """Each row's unit, numbered from 0 in `of_row`, with `weights` that sum to 1 within a unit."""

    count: int
    of_row: Kind
    weights: Kind

    @classmethod
    def of(cls, rows: Rows[Kind]) -> "Units[Kind]":
        """Group the rows. A row's weight depends only on the rows of its own unit."""
        of_row, sizes = np.arange(len(rows)), np.ones(len(rows), np.intp)
        if rows.patients is not None:
            patients = as_array(rows.patients)
            _, of_row, sizes = np.unique(patients, return_inverse=True, return_counts=True)
        return cls(len(sizes), like(rows.x, of_row), like(rows.x, 1 / sizes[of_row]))

    def rows_of(self, units: Array) -> Kind:
        """Return the indices of all rows of these units, in order."""
        chosen = np.zeros(self.count, bool)
        chosen[as_array(units)] = True
        return like(self.of_row, np.flatnonzero(chosen[as_array(self.of_row)]))
