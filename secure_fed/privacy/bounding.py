"""The one place where rows are added up under DP.

A method, or a trainer, says what each row contributes. This measures the very numbers that it is
about to add, scales each row down to the bound, and leaves out a row that is not finite. So the
bound holds whatever those numbers are. It works in float64, in which no product of float32
values overflows or vanishes, and the rounding of a sum is negligible beside the bound.

Where the patient is the unit, each of a patient's k rows then counts 1/k. So a patient adds the
mean of their clipped rows, which is within the same bound.

An analysis gives NumPy arrays, and a network gives tensors, which may be on a GPU. The arithmetic
is written once, in the operations that both libraries have.
"""

import math
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from secure_fed.arrays import Array, cast, is_tensor, library_of, like

_ROUNDING = 1e-9  # more than the relative error of a norm in float64
# The products of one row can cancel, and then its squared norm is lost in their rounding. So this
# share of what it would be with no cancelling is added: rounding is a million times smaller.
_CANCELLING = 1e-6


def _flat(values: Any, first: int) -> Any:
    """Return a matrix whose rows are the `first` axes, and whose columns are all the others."""
    return values.reshape(math.prod(values.shape[:first]), math.prod(values.shape[first:]))


def _add_product(total: Any, left: Any, right: Any) -> None:
    if is_tensor(total):
        total.addmm_(left, right)  # it writes no second matrix of a layer's size
    else:
        total += left @ right


@dataclass(frozen=True)
class Values:
    """Each row's contribution as an array, whose first axis is the rows."""

    values: Any

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: Array | slice) -> "Values":
        return Values(self.values[rows])

    def double(self) -> "Values":
        return Values(cast(self.values, "float64"))

    def squared_norms(self) -> Any:
        return library_of(self.values).linalg.vector_norm(_flat(self.values, 1), axis=1) ** 2

    def add_to(self, total: Any, factors: Any) -> None:
        """Add each row's contribution, times its factor, to `total` in place."""
        total += (factors @ _flat(self.values, 1)).reshape(total.shape)

    def total(self) -> Any:
        """Return the plain sum, for a run without DP."""
        return like(self.values, self.double().values.sum(0))


@dataclass(frozen=True)
class Products:
    """Each row's contribution as a sum of outer products, which is never written out.

    `left` is (rows, height) and `right` is (rows, width), or each has a middle axis of products.
    """

    left: Any
    right: Any

    def __len__(self) -> int:
        return len(self.left)

    def take(self, rows: Array | slice) -> "Products":
        return Products(self.left[rows], self.right[rows])

    def double(self) -> "Products":
        return Products(cast(self.left, "float64"), cast(self.right, "float64"))

    def squared_norms(self) -> Any:
        """Return an upper bound for each row that rounding cannot break (ghost clipping)."""
        left, right = self.left, self.right
        if left.ndim == 2:
            return (left * left).sum(1) * (right * right).sum(1)
        pairs = (left @ left.mT) * (right @ right.mT)
        uncancelled = (pairs.diagonal(0, 1, 2) ** 0.5).sum(1) ** 2
        return abs(pairs.sum((1, 2))) + _CANCELLING * uncancelled

    def add_to(self, total: Any, factors: Any) -> None:
        left = self.left * factors.reshape(len(factors), *[1] * (self.left.ndim - 1))
        _add_product(total, _flat(left, -1).T, _flat(self.right, -1))

    def total(self) -> Any:
        exact = self.double()
        return _flat(exact.left, -1).T @ _flat(exact.right, -1)


Contributions = Values | Products


def add_bounded(
    totals: Sequence[Array],
    parts: Sequence[Contributions],
    bound: float,
    weights: Array | None = None,
) -> int:
    """Add each part to its float64 total, so that no row moves them all by over `bound` in L2.

    A row is clipped first, and then counts by its weight.
    Returns how many rows were left out for not being finite.
    """
    on = library_of(totals[0])
    with np.errstate(all="ignore"), nullcontext() if on is np else on.no_grad():
        parts = [part.double() for part in parts]
        norms = on.sqrt(on.stack([part.squared_norms() for part in parts]).sum(0))
        kept = on.argwhere(norms < math.inf)[:, 0]  # so not NaN either
        if len(kept) < len(norms):  # they cannot be scaled away: 0 times NaN is NaN
            parts = [part.take(kept) for part in parts]
        factors = (bound / (norms[kept] * (1 + _ROUNDING))).clip(max=1)
        if weights is not None:
            factors *= on.asarray(weights, device=factors.device)[kept]
        for total, part in zip(totals, parts, strict=True):
            part.add_to(total, factors)
    return len(norms) - len(kept)


def bounded_total(pieces: Iterable[tuple[Contributions, Array]], bound: float) -> Any:
    """Return the clipped sum of one or more pieces, each paired with its rows' weights."""
    total = None
    for piece, weights in pieces:
        total = piece.take(slice(0)).total() if total is None else total
        add_bounded([total], [piece], bound, weights)
    assert total is not None
    return total
