"""Newton's method on noisy sums, and intervals that include the noise.

Each sum gives a gradient g and a Hessian J at its own point θₜ, and so one linear equation for
the coefficients: g − J·(θ − θₜ) = 0. The estimate solves the mean of the later sums' equations,
so their noise averages out. The earlier sums only find the place, and the terms' scales.

With A for the mean Hessian, the estimate's error is A⁻¹ times the sum of four parts: the rows'
own gradient, the noise in g, the noise in J times θₜ − θ, and what the linear equations leave out.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from secure_fed.errors import InputError
from secure_fed.methods import Section
from secure_fed.methods.inference.fit import Estimates, declared_scales, ridge_penalty, uncentring
from secure_fed.methods.inference.halves import NOISE, Arrays
from secure_fed.methods.inference.likelihood import Likelihood
from secure_fed.methods.inference.limbs import Floats
from secure_fed.methods.inference.noisy_site import LARGEST_SQUARE
from secure_fed.schema.spelling import listing

_SEARCHING = 0.3  # the share of the rounds that the estimate does not use
_HESSIAN_ROOM = 1.5  # a row may add this many times what a typical one does
_LONGEST_STEP = 1.5  # in the linear predictor, as a root mean square over the rows
_MOST_WEAK = 0.3  # of a term's variance, from directions in which the Hessian is mostly noise
_CURVATURE = 0.25

log = logging.getLogger("secure_fed")


@dataclass(frozen=True)
class _Pool:
    """The mean of some sums' equations, in the newest one's whitened terms, for one row."""

    whitening: Floats
    hessian: Floats
    floor: float  # an eigenvalue below it cannot be told from noise
    at: Floats  # the solution, in the terms' own units
    variance: Floats  # of all but the rows' own gradient


class NoisyFit:
    """A `Fit` that uses every round."""

    is_over = False

    def __init__(
        self, likelihood: Likelihood, cohort: Arrays | None, sums: Sequence[Arrays]
    ) -> None:
        self._likelihood, self._terms, self._sums = likelihood, likelihood.terms, sums
        self._cohort, self._intercepts = cohort, max(1, len(likelihood.data.time_bins))
        self._centres, self._spreads = declared_scales(likelihood)
        self._size = self._intercepts + len(self._centres)
        self._rows, shares = float(sum(s.rows for s in self._terms.sites.values())), [0.5, 0.5]
        if cohort is not None:
            noise = float(cohort["cohort" + NOISE])
            self._rows = max(cohort["cohort"][0], noise, 2)
            least = min(0.5, max(noise, 1) / self._rows)
            shares = np.clip(cohort["cohort"][3:] / self._rows, least, 1 - least).tolist()
        ranges = likelihood.outcome_range(), likelihood.exposure_range()
        means = (low + s * (high - low) for s, (low, high) in zip(shares, ranges, strict=True))
        self._scale, self._searching = likelihood.scale(*means), _SEARCHING * self._terms.rounds

    @cached_property
    def _used(self) -> Sequence[Arrays]:
        return self._sums[min(len(self._sums) // 2, round(self._searching)) :]

    @cached_property
    def _dispersion(self) -> float:
        """A little above its estimate, by the noise in that."""
        least = self._likelihood.least_dispersion
        if least is None:
            return 1.0
        if not self._sums:
            low, high = self._likelihood.outcome_range()
            return least or ((high - low) / 4) ** 2
        used = self._used if len(self._sums) > self._searching + 1 else self._sums[-1:]
        each = [(s["limits"][2], s["residuals"][0], float(s["residuals" + NOISE])) for s in used]
        given, squares, noise = np.array(each).T
        weights = given**-2 / np.sum(given**-2) * given * LARGEST_SQUARE / self._rows
        return max(least, max(0, weights @ squares) + math.hypot(*weights * noise))

    @cached_property
    def _pool(self) -> _Pool:
        used, whitening = self._used, self._sums[-1]["whitening"]
        inverse, weights = np.linalg.inv(whitening), np.array([1 / s["limits"][2] for s in used])
        weights /= weights.sum() * self._rows
        points = [inverse.T @ np.concatenate([s["intercepts"], s["coefficients"]]) for s in used]
        penalty = whitening * ridge_penalty(self._likelihood, self._intercepts) @ whitening.T
        hessian, gradient = penalty / self._rows, -penalty @ points[-1] / self._rows
        noises = []
        for weight, point, total in zip(weights, points, used, strict=True):
            change = whitening @ np.linalg.inv(total["whitening"])
            gradient_limit, hessian_limit, dispersion, _ = total["limits"]
            scales = weight * gradient_limit * math.sqrt(dispersion), weight * hessian_limit
            own = scales[1] * change @ (total["hessian"] + total["hessian"].T) / 2 @ change.T
            hessian = hessian + own
            gradient = (
                gradient + scales[0] * change @ total["gradient"] + own @ (point - points[-1])
            )
            deviations = scales * np.array([total["gradient" + NOISE], total["hessian" + NOISE]])
            noises.append((change, *deviations))
        entry = math.hypot(*(of * np.sum(change**2) / self._size for change, _, of in noises))
        floor = max(entry * math.sqrt(2 * self._size), 1e-12)
        step = _power(hessian, floor, -1) @ gradient
        longest = _LONGEST_STEP * math.sqrt(self._scale.variance * self._unit)
        at = points[-1] + step * min(
            1,
            longest
            / max(
                math.sqrt(
                    step @ hessian @ step
                    if step @ hessian @ step > floor * step @ step
                    else floor * step @ step
                ),
                1e-300,
            ),
        )
        solved, variance, square = points[-1] + step, np.zeros_like(hessian), 0.0
        for weight, point, (change, in_gradient, in_hessian) in zip(
            weights, points, noises, strict=True
        ):
            away = change.T @ (point - solved)
            products = (away @ away * np.eye(self._size) + np.outer(away, away)) / 2
            own = in_gradient**2 * np.eye(self._size) + in_hessian**2 * products
            variance += change @ own @ change.T
            square += (
                weight
                * self._rows
                * (point - solved)
                @ _power(hessian, floor, 1)
                @ (point - solved)
            )
        if self._likelihood.formula.link != "identity":
            bias = _CURVATURE * square / math.sqrt(self._scale.variance)
            variance += bias**2 * _power(hessian, floor, 1)
        variance += np.outer(*[hessian @ (at - solved)] * 2)
        return _Pool(whitening, hessian, floor, whitening.T @ at, variance)

    @property
    def _unit(self) -> float:
        """The square of a large change in the linear predictor."""
        return 4 * self._dispersion if self._likelihood.formula.link == "identity" else 1.0

    def _whitening(self) -> Floats:
        """It makes the Hessian of a typical row the identity, but does not blow up rare terms."""
        if not self._sums:
            scales = [*[math.sqrt(self._intercepts)] * self._intercepts, *(1 / self._spreads)]
            return np.diag(scales) / math.sqrt(self._scale.variance)
        pool = self._pool
        if len(self._sums) > self._searching + 1:
            return pool.whitening
        is_category = [all(f.category for f in term) for term in self._likelihood.formula.terms]
        rarest = np.array([self._intercepts > 1] * self._intercepts + is_category, float)
        rarest *= self._scale.variance / (2 * _HESSIAN_ROOM * self._size)
        hessian = pool.hessian + pool.whitening * rarest @ pool.whitening.T
        return _power(hessian, min(pool.floor, 1), -0.5) @ pool.whitening

    def broadcast(self) -> Arrays:
        at, scale = np.zeros(self._size), self._scale
        at[: self._intercepts] = scale.intercept
        intercepts, coefficients = np.split(self._pool.at if self._sums else at, [self._intercepts])
        square = self._size / scale.variance  # of a typical row's whitened terms
        limits = math.sqrt(square) * scale.reach, _HESSIAN_ROOM * square * scale.most
        return {
            "intercepts": intercepts,
            "coefficients": coefficients,
            "means": self._centres,
            "whitening": self._whitening(),
            "limits": np.array([*limits, self._dispersion, scale.most]),
        }

    def model(self) -> Arrays:
        """Centred on the terms' weighted means, which the Hessian has beside the intercepts'."""
        if not self._sums:
            return {}
        pool, first = self._pool, self._intercepts
        inverse = np.linalg.inv(pool.whitening)
        totals = (inverse @ _power(pool.hessian, pool.floor, 1) @ inverse.T)[:first].sum(0)
        shift = np.clip(totals[first:] / totals[:first].sum(), -self._spreads, self._spreads)
        intercepts, coefficients = np.split(pool.at, [first])
        intercepts, means = intercepts + shift @ coefficients, self._centres + shift
        return {"intercepts": intercepts, "coefficients": coefficients, "means": means}

    def estimates(self) -> Estimates:
        if not self._sums:
            raise InputError("no sum of gradients opened; see that the sites take part")
        pool, first = self._pool, self._intercepts
        shown = (
            uncentring(self._centres)
            if first == 1 and self._likelihood.has_intercept
            else np.eye(self._size)[first:]
        )
        eigenvalues, directions = np.linalg.eigh(pool.hessian)
        loadings = shown @ pool.whitening.T @ directions / np.maximum(eigenvalues, pool.floor)
        own = self._dispersion * np.maximum(eigenvalues, pool.floor) / self._rows
        variance = directions.T @ pool.variance @ directions + np.diag(own)
        variances = np.einsum("ij,jk,ik->i", loadings, variance, loadings)
        weak = loadings**2 @ (np.diag(variance) * (eigenvalues < pool.floor))
        errors = np.where(weak > _MOST_WEAK * variances, np.nan, np.sqrt(variances))
        from_noise = np.median(1 - loadings**2 @ own / variances)
        summary = [self._summary(from_noise), *self._withheld(errors)]
        return Estimates(shown @ pool.at, errors, None, summary, [self._treatment()])

    def _summary(self, from_noise: float) -> str:
        return (
            f"{self._likelihood.describe(None)} It was fitted under DP, in {len(self._sums)} noisy "
            f"Newton steps. The intervals include the noise, which is about {from_noise:.0%} of a "
            "typical term's variance. They assume that the model is right."
        )

    def _withheld(self, errors: Floats) -> list[str]:
        names = self._likelihood.formula.names
        weak = [n for n, error in zip(names, errors[-len(names) :], strict=True) if np.isnan(error)]
        if not weak:
            return []
        text = (
            f"No interval is given for {listing(weak)}, and those estimates should not be quoted: "
            "the sums say too little of them to tell it from the noise. The cause may be few rows "
            "or events, a rare or empty category, collinear columns, or perfect separation. Use "
            "fewer terms, ranges that fit the data, shared noise, or a larger privacy.epsilon."
        )
        log.warning("%s", text)
        return [text]

    def _treatment(self) -> Section:
        units, likelihood = f"{self._terms.unit}s", self._likelihood
        paragraphs = [
            "A row that lacks a value was left out. Nothing was imputed, held to its range, or "
            "held out. Rows with unusual terms were given less weight, whatever their outcome."
            + " Each patient's rows share one weight."
            * bool(self._terms.data.patient)
        ]
        if self._cohort is not None:
            used, left_out, outside = np.maximum(self._cohort["cohort"][:3], 0)
            paragraphs.append(
                f"About {used:,.0f} {units} were used, {outside:,.0f} of them with a value outside "
                f"its range, and {left_out:,.0f} were left out. These counts have noise, with a "
                f"standard deviation of {float(self._cohort['cohort' + NOISE]):,.0f}."
            )
        if likelihood.held:
            held = max(0, np.mean([total["residuals"][1] for total in self._used]))
            noise = float(self._used[-1]["residuals" + NOISE]) / math.sqrt(len(self._used))
            paragraphs.append(f"About {held:,.0f} ± {noise:,.0f} {units} {likelihood.held}.")
        return Section("What was done to the rows", paragraphs)


def _power(matrix: Floats, floor: float, power: float) -> Floats:
    """Of a symmetric matrix, once its eigenvalues are raised to `floor`."""
    eigenvalues, directions = np.linalg.eigh(matrix)
    return np.asarray(directions * np.maximum(eigenvalues, floor) ** power @ directions.T)
