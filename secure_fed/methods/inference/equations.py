"""Solve the mean of several noisy Newton equations, and keep track of the noise.

Each sum gives a gradient g and a Hessian J at its own point θₜ, and so one linear equation for
the coefficients: g − J·(θ − θₜ) = 0. With A for the mean Hessian, the error of the mean's solution
is A⁻¹ times four parts: the rows' own gradient, the noise in g, the noise in J times θₜ − θ, and
the curvature that linear equations leave out.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from secure_fed.methods.inference.halves import NOISE, Arrays
from secure_fed.methods.inference.limbs import Floats

_CLEAR = 2.8  # deviations of noise by which an eigenvalue must pass 0
_STRETCH = 1.4


class _Equation(NamedTuple):
    """One sum, times its weight."""

    share: float  # of all the weights
    point: Floats
    gradient: Floats
    hessian: Floats
    change: Floats  # from the whitening that its noise was added in
    gradient_noise: float
    hessian_noise: float


class Equations:
    """All is in the newest sum's whitened terms, and for one row, so `hessian` is about I.

    An eigenvalue below its `floor` cannot be told from noise, and is raised to it by a penalty that
    draws the solution toward `start` in that direction.
    """

    def __init__(self, sums: Sequence[Arrays], rows: float, penalty: Floats, start: Floats) -> None:
        self.whitening, self._rows = sums[-1]["whitening"], rows
        changes = [self.whitening @ np.linalg.inv(total["whitening"]) for total in sums]
        # A sum from before a term was stretched says little of it, and would only add noise.
        stretches = np.maximum([np.linalg.norm(change, 2) / _STRETCH for change in changes], 1)
        precisions = np.array([1 / total["dispersion"] for total in sums]) / stretches**4
        self._each = list(map(self._equation, sums, changes, precisions / precisions.sum()))
        self.last, size = self._each[-1].point, len(self.whitening)
        ridge = self.whitening * penalty @ self.whitening.T / rows
        self.hessian = ridge + sum(each.hessian for each in self._each)
        self.eigenvalues, self.directions = np.linalg.eigh(self.hessian)
        own = [e.hessian_noise * np.square(e.change.T @ self.directions).sum(0) for e in self._each]
        noises = np.linalg.norm(own, axis=0)  # in each eigenvalue
        self.blur = float(np.median(noises)) * math.sqrt(2 * size)  # the noise's own largest
        self.floor = np.maximum(_CLEAR * noises, max(0.6 * self.blur, 1e-12))
        moved = sum(e.gradient + e.hessian @ (e.point - self.last) for e in self._each)
        pull = (self.power(1) - self.hessian) @ (
            np.linalg.solve(self.whitening.T, start) - self.last
        )
        self.step = self.power(-1) @ (moved - ridge @ self.last + pull)

    def _equation(self, total: Arrays, change: Floats, share: float) -> _Equation:
        point = np.concatenate([total["intercepts"], total["coefficients"]])
        of_gradient, of_hessian = share / self._rows * total["limits"][:2]
        of_gradient *= math.sqrt(total["dispersion"])
        return _Equation(
            share,
            np.linalg.solve(self.whitening.T, point),
            of_gradient * change @ total["gradient"],
            of_hessian * change @ (total["hessian"] + total["hessian"].T) / 2 @ change.T,
            change,
            of_gradient * float(total["gradient" + NOISE]),
            of_hessian * float(total["hessian" + NOISE]),
        )

    def power(self, exponent: float) -> Floats:
        """Of the Hessian, with its eigenvalues raised to the floor."""
        values = np.maximum(self.eigenvalues, self.floor) ** exponent
        return np.asarray(self.directions * values @ self.directions.T)

    def noise(self) -> Floats:
        """The covariance of the second and third parts."""
        identity, found = np.eye(len(self.last)), np.zeros_like(self.hessian)
        for each in self._each:
            away = each.change.T @ (each.point - self.last - self.step)
            of_hessian = each.hessian_noise**2 * (away @ away * identity + np.outer(away, away)) / 2
            found += each.change @ (each.gradient_noise**2 * identity + of_hessian) @ each.change.T
        return found

    def wandering(self) -> float:
        """The mean squared distance of the sums' points from the solution, by the Hessian."""
        metric, solution = self.power(1), self.last + self.step
        return sum(
            each.share * float((each.point - solution) @ metric @ (each.point - solution))
            for each in self._each
        )
