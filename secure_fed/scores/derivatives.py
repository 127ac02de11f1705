"""Arrays that remember how they follow from a sample's totals, so that a score has a gradient.

This is reverse-mode differentiation, for the few operations from which the scores are built.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
_Back = Callable[[Floats], ArrayLike]  # from the gradient of a result to that of one argument

_ORDER = count()


class Smooth:
    """A float64 `value` that is a differentiable function of other `Smooth` arrays."""

    __array_ufunc__ = None  # so that an array leaves `array * smooth` to this class

    def __init__(self, value: ArrayLike, *sources: tuple[object, _Back]) -> None:
        self.value: Floats = np.asarray(value, np.float64)
        self._sources = [(each, back) for each, back in sources if isinstance(each, Smooth)]
        self._order = next(_ORDER)

    @np.errstate(all="ignore")
    def gradient(self, of: "Smooth") -> Floats:
        """Return the gradient of this one number with respect to an array that it follows from."""
        waiting = {self: np.ones_like(self.value)}
        while waiting:
            result = max(waiting, key=lambda each: each._order)  # all its uses have been seen
            gradient = waiting.pop(result)
            if result is of:
                return gradient
            for source, back in result._sources:
                part = _summed_to(source.value.shape, back(gradient))
                waiting[source] = np.asarray(waiting.get(source, 0) + part)
        return np.zeros_like(of.value)

    def __float__(self) -> float:
        return float(self.value)

    def __iter__(self) -> Iterator["Smooth"]:
        return (self[place] for place in range(len(self.value)))

    def __getitem__(self, index: Any) -> "Smooth":
        """Select values. No value may be selected twice."""

        def back(gradient: Floats) -> Floats:
            whole = np.zeros_like(self.value)
            whole[index] = gradient
            return whole

        return Smooth(self.value[index], (self, back))

    def __add__(self, other: "Smooth | ArrayLike") -> "Smooth":
        return Smooth(self.value + _value(other), (self, lambda g: g), (other, lambda g: g))

    __radd__ = __add__

    def __sub__(self, other: "Smooth | ArrayLike") -> "Smooth":
        return Smooth(self.value - _value(other), (self, lambda g: g), (other, lambda g: -g))

    def __rsub__(self, other: ArrayLike) -> "Smooth":
        return Smooth(other) - self

    @np.errstate(all="ignore")
    def __mul__(self, other: "Smooth | ArrayLike") -> "Smooth":
        a, b = self.value, _value(other)
        return Smooth(a * b, (self, lambda g: g * b), (other, lambda g: g * a))

    __rmul__ = __mul__

    @np.errstate(all="ignore")
    def __truediv__(self, other: "Smooth | ArrayLike") -> "Smooth":
        a, b = self.value, _value(other)
        return Smooth(a / b, (self, lambda g: g / b), (other, lambda g: -g * (a / b / b)))

    @np.errstate(all="ignore")
    def __pow__(self, power: float) -> "Smooth":
        return Smooth(self.value**power, (self, lambda g: g * power * self.value ** (power - 1)))

    @np.errstate(all="ignore")
    def __matmul__(self, other: "Smooth | ArrayLike") -> "Smooth":
        """Multiply vectors or matrices."""
        a, b = self.value, _value(other)
        left, right = np.atleast_2d(a), np.atleast_2d(b.T).T
        shape = len(left), right.shape[1]
        return Smooth(
            a @ b,
            (self, lambda g: (g.reshape(shape) @ right.T).reshape(a.shape)),
            (other, lambda g: (left.T @ g.reshape(shape)).reshape(b.shape)),
        )

    def sum(self, axis: int | None = None) -> "Smooth":
        def back(gradient: Floats) -> Floats:
            spread = gradient if axis is None else np.expand_dims(gradient, axis)
            return np.broadcast_to(spread, self.value.shape)

        return Smooth(self.value.sum(axis), (self, back))

    def mean(self) -> "Smooth":
        return self.sum() / self.value.size

    def cumsum(self) -> "Smooth":
        """Return a vector's running totals."""
        return Smooth(self.value.cumsum(), (self, lambda g: g[::-1].cumsum()[::-1]))

    def clip(self, low: float, high: float = np.inf) -> "Smooth":
        is_inside = (self.value >= low) & (self.value <= high)
        return Smooth(self.value.clip(low, high), (self, lambda g: np.where(is_inside, g, 0)))

    def reshape(self, *shape: int) -> "Smooth":
        return Smooth(self.value.reshape(shape), (self, lambda g: g.reshape(self.value.shape)))

    def diagonal(self) -> "Smooth":
        return self[np.diag_indices(min(self.value.shape))]

    def binned(self, places: NDArray[np.integer], bins: int) -> "Smooth":
        """Add each of a vector's values into the bin at its place."""
        return Smooth(np.bincount(places, self.value, bins), (self, lambda g: g[places]))


def stack(parts: Sequence[Smooth]) -> Smooth:
    """Join arrays of one shape along a new first axis."""
    backs = ((part, itemgetter(place)) for place, part in enumerate(parts))
    return Smooth([part.value for part in parts], *backs)


def _value(operand: Smooth | ArrayLike) -> Floats:
    return operand.value if isinstance(operand, Smooth) else np.asarray(operand, np.float64)


def _summed_to(shape: tuple[int, ...], gradient: ArrayLike) -> Floats:
    """Add up a gradient along the axes over which an argument of this shape was broadcast."""
    found = np.asarray(gradient, np.float64)
    if found.shape == shape:
        return found
    found = np.asarray(found.sum(tuple(range(found.ndim - len(shape)))))
    return np.asarray(
        found.sum(tuple(n for n, size in enumerate(shape) if size == 1), keepdims=True)
    )
