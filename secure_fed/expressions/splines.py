"""Spline bases with declared knots, as piecewise polynomials.

`bs` and `ns` equal those of R's `splines` package, `rcs` that of `rms`, and `cr` that of patsy and
`mgcv` without its first column, for which a model's intercept stands.
"""

from functools import lru_cache
from math import factorial
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
KINDS = ("bs", "ns", "cr", "rcs")


def size_of(kind: str, degree: int, knots: int) -> int:
    """Return the number of a basis's columns. `knots` includes the two at the boundary."""
    return knots - 2 + degree if kind == "bs" else knots - 1


@lru_cache(maxsize=64)
def pieces_of(kind: str, degree: int, knots: tuple[float, ...]) -> Floats:
    """Return each piece's coefficients, as (pieces, powers from 0, columns).

    The first piece lies below the first knot, and is about that knot. Each other piece begins at a
    knot, and is about that one.
    """
    spline = {"bs": _b_spline, "ns": _natural, "cr": _cardinal, "rcs": _restricted}[kind]
    curve, starts = spline(np.array(knots), degree), np.array([knots[0], *knots])
    pieces = np.stack([curve(starts, power) / factorial(power) for power in range(degree + 1)], 1)
    if kind != "bs":  # it is a straight line beyond the boundary
        pieces[[0, -1], 2:] = 0
    return np.asarray(pieces)


def _b_spline(knots: Floats, degree: int, columns: Floats | None = None) -> Any:
    from scipy.interpolate import BSpline  # it is slow to load, and most studies have no spline

    padded = np.pad(knots, degree, "edge")
    kept = np.eye(len(padded) - degree - 1)[:, 1:]
    return BSpline(padded, kept if columns is None else kept @ columns, degree)


def _natural(knots: Floats, degree: int) -> Any:
    """Keep the combinations of B-splines that have no curvature at the boundary.

    The reflections are written out, since libraries differ in the sign that they give to a zero.
    """
    left = _b_spline(knots, degree)(knots[[0, -1]], 2).T
    basis = np.eye(len(left))
    for place in range(2):
        normal = left[:, place] * (np.arange(len(left)) >= place)
        size = np.linalg.norm(normal)
        normal[place] += -size if normal[place] < -1e-12 * size else size
        reflection = np.eye(len(left)) - 2 * np.outer(normal, normal) / (normal @ normal)
        left, basis = reflection @ left, basis @ reflection
    return _b_spline(knots, degree, basis[:, 2:])


def _through(knots: Floats, values: Floats) -> Any:
    from scipy.interpolate import CubicSpline

    return CubicSpline(knots, values, bc_type="natural")


def _cardinal(knots: Floats, degree: int) -> Any:
    return _through(knots, np.eye(len(knots))[:, 1:])


def _restricted(knots: Floats, degree: int) -> Any:
    cubes = (knots[:, None] - knots).clip(min=0) ** 3
    shares = (knots[-1] - knots[:-2]) / (knots[-1] - knots[-2])
    bent = (cubes[:, :-2] - cubes[:, [-2]] * shares) / (knots[-1] - knots[0]) ** 2
    return _through(knots, np.column_stack([knots, bent]))
