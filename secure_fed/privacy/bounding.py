"""The one place where rows are added up under DP.

A method, or a trainer, says what each row contributes. This measures the very numbers that it is
about to add, scales each row down to the bound, and leaves out a row that is not finite. So the
bound holds whatever those numbers are. It works in float64, in which no product of float32
values overflows or vanishes, and the rounding of a sum is negligible beside the bound.

Where the patient is the unit, each of a patient's k rows then counts 1/k. So a patient adds the
mean of their clipped rows, which is within the same bound.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_ROUNDING = 1e-9  # more than the relative error of a norm in float64
# The products of one row can cancel, and then its squared norm is lost in their rounding. So this
# share of what it would be with no cancelling is added: rounding is a million times smaller.
_CANCELLING = 1e-6


@dataclass(frozen=True)
class Values:
    """Each row's contribution as a tensor, whose first axis is the rows."""

    values: Tensor

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: Tensor) -> "Values":
        return Values(self.values[rows])

    def double(self) -> "Values":
        return Values(self.values.double())

    def _flat(self) -> Tensor:
        return self.values.unsqueeze(-1).flatten(1)  # a row may give a single number

    def squared_norms(self) -> Tensor:
        return torch.square(torch.linalg.vector_norm(self._flat(), dim=1))

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        """Add each row's contribution, times its factor, to `total` in place."""
        total.view(-1).addmv_(self._flat().T, factors)

    def total(self) -> Tensor:
        """Return the plain sum, for a run without DP."""
        return self.values.double().sum(0)


@dataclass(frozen=True)
class Products:
    """Each row's contribution as a sum of outer products, which is never written out.

    `left` is (rows, height) and `right` is (rows, width), or each has a middle axis of products.
    """

    left: Tensor
    right: Tensor

    def __len__(self) -> int:
        return len(self.left)

    def take(self, rows: Tensor) -> "Products":
        return Products(self.left[rows], self.right[rows])

    def double(self) -> "Products":
        return Products(self.left.double(), self.right.double())

    def squared_norms(self) -> Tensor:
        """Return an upper bound for each row that rounding cannot break (ghost clipping)."""
        if self.left.ndim == 2:
            return self.left.square().sum(1) * self.right.square().sum(1)
        pairs = (self.left @ self.left.mT) * (self.right @ self.right.mT)
        uncancelled = pairs.diagonal(dim1=1, dim2=2).sqrt().sum(1).square()
        return pairs.sum((1, 2)).abs() + _CANCELLING * uncancelled

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        left = self.left * factors.view(-1, *[1] * (self.left.ndim - 1))
        total.addmm_(left.flatten(0, -2).T, self.right.flatten(0, -2))

    def total(self) -> Tensor:
        return self.left.double().flatten(0, -2).T @ self.right.double().flatten(0, -2)


Contributions = Values | Products


@torch.no_grad()
def add_bounded(
    totals: Sequence[Tensor],
    parts: Sequence[Contributions],
    bound: float,
    weights: Tensor | None = None,
) -> int:
    """Add each part to its float64 total, so that no row moves them all by over `bound` in L2.

    A row is clipped first, and then counts by its weight.
    Returns how many rows were left out for not being finite.
    """
    parts = [part.double() for part in parts]
    norms = torch.stack([part.squared_norms() for part in parts]).sum(0).sqrt()
    kept = (norms < math.inf).nonzero()[:, 0]  # so not NaN either
    if len(kept) < len(norms):  # they cannot be scaled away: 0 times NaN is NaN
        parts = [part.take(kept) for part in parts]
    factors = (bound / (norms[kept] * (1 + _ROUNDING))).clamp(max=1)
    if weights is not None:
        factors *= weights.to(factors.device)[kept]
    for total, part in zip(totals, parts, strict=True):
        part.add_to(total, factors)
    return len(norms) - len(kept)


def bounded_total(pieces: Iterable[tuple[Contributions, Tensor]], bound: float) -> Tensor:
    """Return the clipped sum of one or more pieces, each paired with its rows' weights."""
    total = None
    for piece, weights in pieces:
        total = piece.take(torch.arange(0)).total() if total is None else total
        add_bounded([total], [piece], bound, weights)
    assert total is not None
    return total
