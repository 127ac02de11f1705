"""What follows for an expression from the declared ranges and categories alone."""

import itertools
import math
from collections.abc import Mapping

import numpy as np

from secure_fed.expressions import splines
from secure_fed.expressions.nodes import Node
from secure_fed.expressions.operations import CONDITIONS, NUMPY, OPERATIONS, evaluate
from secure_fed.expressions.splines import Floats
from secure_fed.study.keys.data_keys import Column

Interval = tuple[float, float]

LARGEST = 1e30  # of a bound, as of any number in a study
_ANYTHING = -math.inf, math.inf
_POINTS = 1001


def _span(column: Column) -> Interval:
    if column.categories:
        return 0.0, len(column.categories) - 1.0
    low, high = column.range or [float(day.toordinal()) for day in column.dates or ()]
    return low, high


def bounds_of(node: Node, columns: Mapping[str, Column]) -> Interval | None:
    """Return bounds that hold wherever the columns are in their ranges, or None if none do."""
    with np.errstate(all="ignore"):
        low, high = _interval(node, columns)
    return _rounded(low, high) if -LARGEST < low <= high < LARGEST else None


def usual_range(node: Node, columns: Mapping[str, Column]) -> Interval | None:
    """Guess the range of an expression that has no bounds, from points within the ranges."""
    steps = (np.arange(_POINTS) + 0.5) / _POINTS
    points = {
        name: _at(columns[name], steps[np.arange(_POINTS) * (1 + 389 * place) % _POINTS])
        for place, name in enumerate(node.columns)
    }
    values = evaluate(node, points)
    values = np.sort(values[np.abs(values) < LARGEST])
    cut = len(values) // 100
    return _rounded(values[cut], values[-1 - cut]) if len(values) else None


def _at(column: Column, shares: Floats) -> Floats:
    low, high = _span(column)
    return np.floor((high + 1) * shares) if column.categories else low + (high - low) * shares


def _rounded(low: float, high: float) -> Interval:
    """Drop the last digits, which differ between machines, and which a plan's digest covers."""
    size = max(abs(low), abs(high))
    low, high = (float(f"{v:.9g}") if abs(v) > 1e-12 * size else 0.0 for v in (low, high))
    return low, high


def _interval(node: Node, columns: Mapping[str, Column]) -> Interval:
    operation, numbers = node.operation, node.numbers
    if operation == "column":
        return _span(columns[node.column])
    if operation in ("constant", "undefined"):
        return (numbers[0], numbers[0]) if numbers else (math.inf, -math.inf)
    if operation in (*CONDITIONS, "bin"):
        return 0.0, len(numbers) - 1.0 if operation == "bin" else 1.0
    if operation == "recode":
        return min(numbers[1::2]), max(numbers[1::2])
    parts = [_interval(each, columns) for each in node.arguments]
    (low, high), (least, most) = parts[0], parts[-1]
    if operation == "choose":
        return min(parts[1][0], least), max(parts[1][1], most)
    if operation in ("divide", "remainder") and least <= 0 <= most:
        return _ANYTHING
    if operation == "remainder":
        return min(least, 0.0), max(most, 0.0)
    if operation == "power" and low < 0 and least != most:
        return _ANYTHING
    # Every other operation is monotone between these points.
    points = [[a, b, *[0.0, -0.0] * (a < 0 <= b)] for a, b in parts]
    if operation in splines.KINDS:
        points = [[*np.linspace(low, high, _POINTS), *np.clip(numbers[2:], low, high)]]
    corners = np.array(list(itertools.product(*points))).T
    values = OPERATIONS[operation](NUMPY, numbers, *corners)
    return _ANYTHING if np.isnan(values).any() else (float(values.min()), float(values.max()))


def ruled_out(node: Node, where: Node | None, columns: Mapping[str, Column]) -> set[int]:
    """Return the places of the categories of `node` that no row can have if it meets `where`.

    It finds those that follow from the conditions on the one column that `node` reads.
    """
    own = [each for each in (where.conjuncts if where else ()) if each.columns == node.columns]
    if not own or len(node.columns) != 1:
        return set()
    (name,), shares = node.columns, (np.arange(_POINTS) + 0.5) / _POINTS
    values = _at(columns[name], shares)
    if not columns[name].categories:
        marks = np.array([n for tree in (node, *own) for each in tree.walk() for n in each.numbers])
        near = (marks + side * 1e-6 * (np.abs(marks) + 1e-6) for side in (-1, 0, 1))
        values = np.concatenate([values, *near])
    places = evaluate(node, {name: values})
    is_known = ~np.isnan(places)
    is_in = np.all([evaluate(each, {name: values}) == 1 for each in own], 0)
    return set(map(int, places[is_known])) - set(map(int, places[is_known & is_in]))
