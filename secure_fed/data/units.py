"""The units among a site's rows: its patients or, without `data.patient`, the rows themselves."""

from dataclasses import dataclass

import torch
from torch import Tensor

from secure_fed.data.rows import Rows


@dataclass(frozen=True)
class Units:
    """`of_row` numbers each row's unit from 0, and `weights` add up to 1 within each unit."""

    count: int
    of_row: Tensor
    weights: Tensor

    @classmethod
    def of(cls, rows: Rows) -> "Units":
        """A row's weight depends on its own unit's rows alone."""
        if rows.patients is None:
            return cls(len(rows), torch.arange(len(rows)), torch.ones(len(rows)).double())
        _, of_row, sizes = torch.unique(rows.patients, return_inverse=True, return_counts=True)
        return cls(len(sizes), of_row, 1 / sizes.double()[of_row])

    def rows_of(self, units: Tensor) -> Tensor:
        """The indices of all rows of these units, in order."""
        chosen = torch.zeros(self.count, dtype=torch.bool).index_fill_(0, units, True)
        return chosen[self.of_row].nonzero()[:, 0]
