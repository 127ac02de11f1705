"""Group a site's rows into units of privacy: patients or, without `data.patient`, single rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from secure_fed.data.rows import Rows


@dataclass(frozen=True)
class Units:
    """Each row's unit, numbered from 0 in `of_row`, with `weights` that sum to 1 within a unit."""

    count: int
    of_row: Tensor
    weights: Tensor

    @classmethod
    def of(cls, rows: Rows) -> "Units":
        """Group the rows. A row's weight depends only on the rows of its own unit."""
        if rows.patients is None:
            return cls(len(rows), torch.arange(len(rows)), torch.ones(len(rows)).double())
        _, of_row, sizes = torch.unique(rows.patients, return_inverse=True, return_counts=True)
        return cls(len(sizes), of_row, 1 / sizes.double()[of_row])

    def rows_of(self, units: Tensor) -> Tensor:
        """Return the indices of all rows of these units, in order."""
        chosen = torch.zeros(self.count, dtype=torch.bool).index_fill_(0, units, True)
        return chosen[self.of_row].nonzero()[:, 0]
