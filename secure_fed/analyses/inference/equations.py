"""Solve the mean of several noisy Newton equations, and keep track of the noise.

Each sum gives a gradient g and a Hessian J at its own point θₜ, and so one linear equation for
the coefficients: g − J·(θ − θₜ) = 0. With A for the mean Hessian, the error of the mean's solution
is A⁻¹ times five parts: the rows' own gradient, the noise in g, the noise in the sites' baselines,
the noise in J times θₜ − θ, and the curvature that linear equations leave out.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from secure_fed.analyses.inference.baseline import Limits
from secure_fed.analyses.inference.halves import NOISE, Arrays
from secure_fed.analyses.inference.limbs import Floats

_CLEAR = 2.8  # deviations of noise by which an eigenvalue must pass 0
_STRETCH = 1.4


class BaselineNoise(NamedTuple):
    """What the noise in the baselines does to one sum, for one row and in whitened terms."""

    gradient: float  # the deviation that it adds, at a dispersion of 1
    hessian: float  # what it adds to each eigenvalue, since terms are centred on noisy means


class _Equation(NamedTuple):
    """The linear equation from one sum, multiplied by that sum's weight."""

    share: float  # of all the weights
    point: Floats
    gradient: Floats
    hessian: Floats
    change: Floats  # from the whitening that its noise was added in
    gradient_noise: float
    hessian_noise: float


class Equations:
    """The mean of the equations, per row and in the newest whitening, so `hessian` is near I.

    An eigenvalue below its `floor` cannot be told from noise, and is raised to it by a penalty that
    draws the solution toward no effect in that direction.
    """

    def __init__(
        self, sums: Sequence[Arrays], rows: float, penalty: Floats, of_baselines: BaselineNoise
    ) -> None:
        self.whitening, self._rows, self._of_baselines = sums[-1]["whitening"], rows, of_baselines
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
        least = max(0.6 * self.blur, 2 * of_baselines.hessian, 1e-9)
        self.floor = np.maximum(_CLEAR * noises, least)
        moved = sum(e.gradient + e.hessian @ (e.point - self.last) for e in self._each)
        self.gradient = moved - (ridge + self.power(1) - self.hessian) @ self.last
        self.step = self.power(-1) @ self.gradient

    def _equation(self, total: Arrays, change: Floats, share: float) -> _Equation:
        limits, deviation = Limits(*total["limits"]), math.sqrt(total["dispersion"])
        of_gradient, of_hessian = limits.gradient / self._rows, limits.hessian / self._rows
        hessian = of_hessian * (total["hessian"] + total["hessian"].T) / 2
        hessian -= self._of_baselines.hessian * np.eye(len(hessian))
        noise = math.hypot(of_gradient * total["gradient" + NOISE], self._of_baselines.gradient)
        return _Equation(
            share,
            np.asarray(np.linalg.solve(self.whitening.T, total["parameters"])),
            share * deviation * of_gradient * change @ total["gradient"],
            share * change @ hessian @ change.T,
            change,
            share * deviation * noise,
            share * of_hessian * float(total["hessian" + NOISE]),
        )

    @property
    def weak(self) -> Floats:
        """The directions in which the Hessian cannot be told from noise, as columns."""
        return self.directions[:, self.eigenvalues < self.floor]

    def power(self, exponent: float) -> Floats:
        """Return a power of the Hessian, after raising its eigenvalues to the floor."""
        values = np.maximum(self.eigenvalues, self.floor) ** exponent
        return np.asarray(self.directions * values @ self.directions.T)

    def _noise_in(self, each: _Equation) -> Floats:
        identity = np.eye(len(self.last))
        away = each.change.T @ (each.point - self.last - self.step)
        of_hessian = each.hessian_noise**2 * (away @ away * identity + np.outer(away, away)) / 2
        of_hessian += (each.share * self._of_baselines.hessian) ** 2 * np.outer(away, away)
        return each.change @ (each.gradient_noise**2 * identity + of_hessian) @ each.change.T

    def noise(self) -> Floats:
        """Return the covariance of the noise in the gradients, baselines and Hessians."""
        return np.asarray(np.sum(list(map(self._noise_in, self._each)), 0))

    def wandering(self) -> Floats:
        """Return the mean outer product of the sums' distances from the solution."""
        aways = np.array([each.point - self.last - self.step for each in self._each])
        return np.asarray(aways.T * [each.share for each in self._each] @ aways)

    def disagreement(self, own: Floats) -> float:
        """Return the equations' mean squared error, relative to what noise and `own` explain.

        It is about 1 or less if the fit has converged. `own` is the rows' covariance.
        """
        errors = [e.gradient + e.hessian @ (e.point - self.last - self.step) for e in self._each]
        common, found = np.sum(errors, 0), 0.0  # it is not 0 if there is a penalty
        for each, error in zip(self._each, errors, strict=True):
            expected = self._noise_in(each) + each.share**2 * own
            error = error - each.share * common
            found += each.share * error @ np.linalg.solve(expected, error)
        return found / len(common)
