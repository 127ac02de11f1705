"""Newton's method on noisy sums: where to go next, and how much each row may weigh there.

The earlier sums only find the place, and the terms' scales. `noisy_estimates.py` then solves the
mean of the later sums' equations, so that their noise averages out.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from secure_fed.analyses.inference.baseline import (
    Baseline,
    Limits,
    TimeBases,
    Totals,
    centring_error,
    for_pooled,
)
from secure_fed.analyses.inference.equations import BaselineNoise, Equations
from secure_fed.analyses.inference.halves import NOISE, Arrays
from secure_fed.analyses.inference.likelihood import Likelihood
from secure_fed.analyses.inference.limbs import Floats
from secure_fed.analyses.inference.noisy_site import LARGEST_SQUARE, LARGEST_VARIANCE
from secure_fed.analyses.inference.regression import SPREAD_UNITS
from secure_fed.analyses.inference.scales import Scales

_SEARCHING = 0.3  # the share of the rounds that the estimate never uses
_ROOM = 1.5  # with the most noise, a row may add this many times what a typical one does
_LONGEST_STEP = 1.5  # in the linear predictor: of any category, and as a root mean square
_USUAL = 0.75  # a typical row's weight, until it has been measured


def _spread(total: Arrays) -> Floats:
    return total["spread"] / SPREAD_UNITS


class NoisyFit:
    """The state of the fit after some noised sums, from which the next broadcast follows."""

    def __init__(
        self, likelihood: Likelihood, cohort: Arrays | None, sums: Sequence[Arrays]
    ) -> None:
        self.likelihood, self.cohort, self.sums = likelihood, cohort, sums
        terms, self.is_linear = likelihood.terms, likelihood.is_linear
        self.bases, self._scales = TimeBases.of(likelihood.data), Scales(likelihood)
        self.first = self.bases.shared.shape[1]
        self.rows, shares = float(sum(site.rows for site in terms.sites.values())), [0.5, 0.5]
        if cohort is not None:
            noise = float(cohort["cohort" + NOISE])
            self.rows = max(cohort["cohort"][0], noise, 2)
            least = min(0.5, max(noise, 1) / self.rows)
            shares = np.clip(cohort["cohort"][3:5] / self.rows, least, 1 - least).tolist()
        ranges = likelihood.outcome_range(), likelihood.exposure_range()
        means = (low + s * (high - low) for s, (low, high) in zip(shares, ranges, strict=True))
        self._scale, self._searching = likelihood.scale(*means), _SEARCHING * terms.rounds
        self.earliest = min(len(sums) // 2, round(self._searching))  # of the sums that are used

    def spread(self, start: int) -> tuple[float, float]:
        """Return the dispersion from the sums from `start` on, and its noise's deviation."""
        least, (low, high) = self.likelihood.least_dispersion, self.likelihood.outcome_range()
        if least is None:
            return 1.0, 0.0
        if not self.sums:
            guess = self._scale.variance if least else ((high - low) / 4) ** 2  # counts, or not
            return max(least, guess), 0.0
        each = [(s["dispersion"], *_spread(s)[:2], s["spread" + NOISE]) for s in self.sums[start:]]
        given, counts, squares, noises = np.array(each).T
        count = max(counts.mean(), self.rows / 10)
        weights = given**-1 / np.sum(given**-2) * LARGEST_SQUARE / count
        noise, before = math.hypot(*weights * noises), float(np.sum(1 / given) / np.sum(given**-2))
        found = before + (weights @ squares - before) / (1 + (2 * noise / before) ** 2)
        return max(least, found, min(noise, before / 2)), noise

    @cached_property
    def _typical(self) -> tuple[float, float]:
        """The mean variance of a row, and the mean weight. Noise draws both toward a guess."""
        guess, used = self._scale.variance, self.sums[self.earliest :]
        if not used:
            return guess, _USUAL
        units = (
            np.array([LARGEST_VARIANCE * Limits(*s["limits"]).variance for s in used]) / self.rows
        )
        variance, weighted = units @ np.array([_spread(s)[2:4] for s in used]) / len(used)
        noise = (
            math.hypot(*units * [s["spread" + NOISE] for s in used]) / len(used) / SPREAD_UNITS[2]
        )
        trust = 1 / (1 + (4 * noise / guess) ** 2)
        variance = max(guess + trust * (variance - guess), guess / 5)
        weighted = _USUAL * guess + trust * (weighted - _USUAL * guess)
        return float(variance), float(np.clip(weighted / variance, 0.25, 1))

    @property
    def variance(self) -> float:
        """The variance of a typical row."""
        return self._typical[0]

    @cached_property
    def _baseline_noise(self) -> BaselineNoise:
        """The noise from the sites' baselines, taking each site at half its declared rows."""
        last, sites = self.sums[-1], self.likelihood.terms.sites.values()
        shares, noise = np.ones(1), float(last["pooled" + NOISE])
        if self.likelihood.has_site_baselines:
            shares = np.array([site.rows for site in sites]) / sum(site.rows for site in sites)
            noise = float(last["baseline" + NOISE] / np.sqrt(last["sites"]))
        limits, size = Limits(*last["limits"]), self.bases.own.shape[1]
        steps = (self.earliest + 1 + len(self.sums)) / 2
        informations = shares * self.rows * self.variance * self._typical[1]
        centres = np.array([centring_error(each, limits, noise, steps)[0] for each in informations])
        products = [
            math.prod(centring_error(each / 2, limits, noise, steps)) for each in informations
        ]
        return BaselineNoise(
            math.sqrt(size * sum(products) / self.variance) / self.rows,
            float(size * self._typical[1] * shares @ centres),
        )

    def equations(self, start: int) -> Equations:
        """Return the equations of the sums from `start` on."""
        penalty = self.likelihood.ridge_penalty(self.first)
        return Equations(self.sums[start:], self.rows, penalty, self._baseline_noise)

    @cached_property
    def _solved(self) -> Equations:
        return self.equations(self.earliest)

    @cached_property
    def _pooled(self) -> Baseline:
        """The baseline of all rows, for the next sum."""
        if not self.sums:
            size = self.bases.own.shape[1]
            centres = np.pad(self._scales.means[None], ((0, size - 1), (self.first, 0)))
            return Baseline(np.pad([self._scale.intercept], (0, size - 1)), centres)
        last = for_pooled(self.likelihood, self.sums[-1])
        totals = Totals.of(last["pooled"], float(last["pooled" + NOISE]), last)
        return Baseline(last["levels"], last["centres"]).moved(
            totals, last, len(self.sums) - 1, is_linear=self.is_linear
        )

    @cached_property
    def categories(self) -> Floats:
        """`Scales.categories`, in the last sum's whitened terms."""
        whitening = self.sums[-1]["whitening"]
        covariance = np.linalg.inv(whitening.T @ whitening) / self.variance
        means = self._pooled.centres[0, self.first :]
        return np.asarray(self._scales.categories(means, covariance) @ whitening.T)

    def _parameters(self) -> Floats:
        """Step toward the equations' solution, but never so far that noise could ruin the fit."""
        if not self.sums:
            return np.zeros(self._pooled.centres.shape[1])
        solved, ways, longest = self._solved, self.categories, _LONGEST_STEP
        if self.is_linear:
            longest *= 2 * math.sqrt(self.spread(self.earliest)[0])
        step, damping = solved.step, 0.1 * self.variance / self.rows
        while np.abs(ways @ step).max(initial=0) > longest:  # this slows the rarest ones first
            damping *= 2
            hessian = solved.power(1) + damping * ways.T @ ways
            step = np.asarray(np.linalg.solve(hessian, solved.gradient))
        length = math.sqrt(step @ solved.power(1) @ step / math.prod(self._typical))
        return np.asarray(
            solved.whitening.T @ (solved.last + step * longest / max(length, longest))
        )

    def _limits(self) -> Limits:
        """Return the limits on a row's part. They widen as noise falls, for rare categories."""
        scale, variance, own = self._scale, self.variance, self.bases.own.shape[1]
        size = self._pooled.centres.shape[1]
        gradient = scale.reach * math.sqrt(size / variance)
        hessian, wider = _ROOM * size * scale.most / scale.variance, np.ones(2)
        if self.sums:
            last, rounds = self.sums[-1], self.likelihood.terms.rounds - self._searching
            of_rows = self.rows * rounds / (gradient * last["gradient" + NOISE]) ** 2
            steady = min(0.09, 0.25 / math.sqrt(size)) * self.rows / last["hessian" + NOISE]
            wider = np.maximum([(of_rows / 2.5) ** 0.35, (steady / hessian) ** 0.93], 1)
        typical = scale.most / scale.variance * math.sqrt(own * (own + size) * variance)
        return Limits(
            gradient * wider[0],
            hessian * wider[1],
            1.2 * math.sqrt(own) * scale.reach * min(math.sqrt(wider[0]), 2),
            _ROOM * typical * wider[1] ** 0.75,
            variance,
        )

    def _whitening(self, limits: Limits) -> Floats:
        """Return a matrix that brings a row's Hessian near I without blowing up rare terms."""
        if not self.sums:
            root = np.linalg.cholesky(self._scales.covariance() * self.variance)
            return np.linalg.inv(root)
        solved = self._solved
        if len(self.sums) > 2 * self._searching:
            return solved.whitening
        rarest = self._scale.most / limits.hessian * self.categories.T @ self.categories
        values, directions = np.linalg.eigh(solved.hessian / self._typical[1] + rarest)
        trusted = 1 + (values - 1) / (1 + solved.blur**2)
        scales = np.maximum(trusted, min(solved.blur, 0.25) + 1e-4) ** -0.5
        return np.asarray(directions * scales @ directions.T @ solved.whitening)

    def model_of(self, baseline: Baseline, parameters: Floats) -> Arrays:
        """Return the formula's tensors for this baseline and these parameters."""
        (own, shared), first = self.bases, self.first
        means, coefficients = baseline.centres[0, first:], parameters[first:]
        intercepts = own @ (baseline.levels - baseline.centres @ parameters)
        intercepts += shared @ parameters[:first] + means @ coefficients
        return {"intercepts": intercepts, "coefficients": coefficients, "means": means}

    def broadcast(self) -> Arrays:
        """Return the fields of the next `newton` step."""
        parameters, limits = self._parameters(), self._limits()
        fields = {
            "parameters": parameters,
            "whitening": self._whitening(limits),
            "limits": np.array(limits),
            "dispersion": np.array(self.spread(self.earliest)[0]),
        }
        return self.model_of(self._pooled, parameters) | self._pooled._asdict() | fields
