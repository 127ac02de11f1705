"""The fixed list of operations that a site carries out. Each maps a row's values to one value.

They are written for NumPy and for torch alike, so that a fit, `predict` and an ONNX file all
compute the same. Missing values follow R: they spread, but `FALSE & NA` is false.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from secure_fed.expressions import splines
from secure_fed.expressions.nodes import ExpressionError, Node


@dataclass(frozen=True)
class ArrayLibrary:
    """The module `numpy` or `torch`, and a function that makes one of its float64 constants."""

    module: Any
    constant: Callable[[Any], Any]

    def choose(self, condition: Any, yes: Any, no: Any) -> Any:
        """Return `yes` where the condition holds, and else `no`. Either may be a plain number."""
        yes, no = (self.constant(v) if isinstance(v, int | float) else v for v in (yes, no))
        return self.module.where(condition, yes, no)

    def unless_missing(self, value: Any, *inputs: Any) -> Any:
        """Return the value, but NaN where any of the inputs is."""
        for each in inputs:
            value = self.choose(self.module.isnan(each), math.nan, value)
        return value


NUMPY = ArrayLibrary(np, np.float64)

Operation = Callable[..., Any]  # it takes the library, the node's numbers, and then its arguments


def _plain(name: str) -> Operation:
    return lambda on, numbers, *values: getattr(on.module, name)(*values)


def _known(function: Callable[[ArrayLibrary, Any, Any], Any]) -> Operation:
    return lambda on, numbers, a, b: on.unless_missing(function(on, a, b), a, b)


def _junction(decisive: float, on: ArrayLibrary, numbers: object, *values: Any) -> Any:
    """Return `and`, for which 0 is decisive, or `or`, for which 1 is."""
    found = on.unless_missing(on.constant(1 - decisive), *values)
    for each in values:
        found = on.choose(each == on.constant(decisive), decisive, found)
    return found


def _remainder(on: ArrayLibrary, numbers: object, a: Any, b: Any) -> Any:
    """Return the remainder, but NaN where the quotient is so large that only rounding is left."""
    times = on.module.floor(a / b)
    return on.choose(on.module.abs(times) < on.constant(1e10), a - b * times, math.nan)


def _recode(on: ArrayLibrary, numbers: tuple[float, ...], x: Any, other: float = math.nan) -> Any:
    """Replace each value by its partner. The numbers are pairs."""
    found = on.constant(other)
    for before, after in zip(numbers[::2], numbers[1::2], strict=True):
        found = on.choose(x == on.constant(before), after, found)
    return found


def _among(on: ArrayLibrary, numbers: tuple[float, ...], x: Any) -> Any:
    return _recode(on, tuple(each for value in numbers for each in (value, 1.0)), x, 0.0)


def _bin(on: ArrayLibrary, numbers: tuple[float, ...], x: Any) -> Any:
    """Count the cut points below a value. The first number says whether a bin has its upper end."""
    has_upper, *points = numbers
    found = on.constant(0.0)
    for place, point in enumerate(map(on.constant, points), 1):
        found = on.choose(x > point if has_upper else x >= point, float(place), found)
    return on.unless_missing(found, x)


def _spline(kind: str, on: ArrayLibrary, numbers: tuple[float, ...], x: Any) -> Any:
    """Return one column of a basis. The numbers are its place, the degree, and the knots."""
    place, degree, *knots = numbers
    found = None
    pieces = splines.pieces_of(kind, int(degree), tuple(knots))[..., int(place)].tolist()
    for start, powers in zip(map(on.constant, [knots[0], *knots]), pieces, strict=True):
        value, beyond = on.constant(powers[-1]), x - start
        for coefficient in powers[-2::-1]:
            value = value * beyond + on.constant(coefficient)
        found = value if found is None else on.choose(x >= start, value, found)
    return found


OPERATIONS: Mapping[str, Operation] = {
    "undefined": lambda on, _: on.constant(math.nan),
    "add": lambda on, _, a, b: a + b,
    "subtract": lambda on, _, a, b: a - b,
    "multiply": lambda on, _, a, b: a * b,
    "divide": lambda on, _, a, b: a / b,
    "power": _known(lambda on, a, b: a**b),
    "remainder": _remainder,
    "least": _known(lambda on, a, b: on.choose(a < b, a, b)),
    "greatest": _known(lambda on, a, b: on.choose(a < b, b, a)),
    **{name: _plain(name) for name in ("log", "exp", "sqrt", "abs", "floor", "ceil", "round")},
    "less": _known(lambda on, a, b: on.choose(a < b, 1.0, 0.0)),
    "at_most": _known(lambda on, a, b: on.choose(a <= b, 1.0, 0.0)),
    "equal": _known(lambda on, a, b: on.choose(a == b, 1.0, 0.0)),
    "and": partial(_junction, 0.0),
    "or": partial(_junction, 1.0),
    "not": lambda on, _, x: on.constant(1.0) - x,
    "is_missing": lambda on, _, x: on.choose(on.module.isnan(x), 1.0, 0.0),
    "among": _among,
    "choose": lambda on, _, c, a, b: on.unless_missing(on.choose(c == on.constant(1.0), a, b), c),
    "recode": _recode,
    "bin": _bin,
    **{kind: partial(_spline, kind) for kind in splines.KINDS},
}
CONDITIONS = ("less", "at_most", "equal", "and", "or", "not", "is_missing", "among")


def evaluate(node: Node, columns: Mapping[str, Any], on: ArrayLibrary = NUMPY) -> Any:
    """Return an expression's value in each row. One that is not finite counts as missing."""
    with np.errstate(all="ignore"):
        value = _value(node, columns, on)
        return on.choose(on.module.abs(value) < on.constant(math.inf), value, math.nan)


def _value(node: Node, columns: Mapping[str, Any], on: ArrayLibrary) -> Any:
    if node.operation == "column":
        return columns[node.column]
    if node.operation == "constant":
        return on.constant(node.numbers[0] if node.numbers else math.nan)
    if node.operation not in OPERATIONS:
        raise ExpressionError(
            f"the operation {node.operation!r:.40} is unknown; upgrade secure-fed"
        )
    arguments = [_value(each, columns, on) for each in node.arguments]
    return OPERATIONS[node.operation](on, node.numbers, *arguments)
