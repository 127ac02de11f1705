"""Newton's method on noisy sums, and intervals that include the noise.

The estimate solves the mean of the later sums' equations, so their noise averages out. The earlier
sums only find the place, and the terms' scales. The rows' weights are at most 1, so the variance of
their gradient is at most the dispersion times their Hessian.
"""

import logging
import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy.linalg import block_diag

from secure_fed.errors import InputError
from secure_fed.methods import Section
from secure_fed.methods.inference.equations import Equations
from secure_fed.methods.inference.fit import Estimates, declared_scales, ridge_penalty, uncentring
from secure_fed.methods.inference.halves import NOISE, Arrays
from secure_fed.methods.inference.likelihood import Likelihood
from secure_fed.methods.inference.limbs import Floats
from secure_fed.methods.inference.noisy_site import HELD, LARGEST_SQUARE
from secure_fed.plan.formula import is_indicator
from secure_fed.schema.spelling import listing

_SEARCHING = 0.3  # the share of the rounds that the estimate does not use
_HESSIAN_ROOM = 1.5  # a row may add this many times what a typical one does
_LONGEST_STEP = 1.5  # in the linear predictor, as a root mean square over the rows
# The most of a term's variance that may come from directions in which the Hessian is mostly noise.
# A number gets less, since its declared range may be far too wide, and its effect then far larger.
_WEAK_IN_A_CATEGORY, _WEAK_IN_A_NUMBER = 0.3, 0.03
_USUAL = 0.75  # a typical row's weight, and so a typical eigenvalue of the whitened Hessian
_CURVATURE = 0.25  # the second-order error, for a squared distance of 1 in the linear predictor
_MARGIN = 1.2  # on the variance that DP adds, which is itself worked out from noisy sums

log = logging.getLogger("secure_fed")


class NoisyFit:
    """A `Fit` that uses every round."""

    is_over = False

    def __init__(
        self, likelihood: Likelihood, cohort: Arrays | None, sums: Sequence[Arrays]
    ) -> None:
        self._likelihood, self._terms, self._sums = likelihood, likelihood.terms, sums
        self._cohort, self._intercepts = cohort, max(1, len(likelihood.data.time_bins))
        self._centres, self._spreads = declared_scales(likelihood)
        self._is_category = [
            is_indicator(term, likelihood.data) for term in likelihood.formula.terms
        ]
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
    def _spread(self) -> tuple[float, float]:
        """The dispersion, and the deviation of its noise. A noisy sum changes it only a little."""
        least, (low, high) = self._likelihood.least_dispersion, self._likelihood.outcome_range()
        if least is None or not self._sums:
            return 1.0 if least is None else least or ((high - low) / 4) ** 2, 0.0
        each = [(s["dispersion"], s["residuals"][0], s["residuals" + NOISE]) for s in self._used]
        given, squares, noises = np.array(each).T
        weights = given**-1 / np.sum(given**-2) * LARGEST_SQUARE / self._rows
        noise, before = math.hypot(*weights * noises), float(np.sum(1 / given) / np.sum(given**-2))
        found = before + (weights @ squares - before) / (1 + (2 * noise / before) ** 2)
        return max(least, found, min(noise, before / 2)), noise

    @property
    def _dispersion(self) -> float:
        return self._spread[0]

    @property
    def _start(self) -> Floats:
        return np.pad([self._scale.intercept] * self._intercepts, (0, len(self._centres)))

    @cached_property
    def _equations(self) -> Equations:
        penalty = ridge_penalty(self._likelihood, self._intercepts)
        return Equations(self._used, self._rows, penalty, self._start)

    @cached_property
    def _step(self) -> Floats:
        """Toward the equations' solution, but never so far that noise could wreck the fit."""
        solved, is_linear = self._equations, self._likelihood.formula.link == "identity"
        length = math.sqrt(solved.step @ solved.power(1) @ solved.step / self._scale.variance)
        longest = _LONGEST_STEP * (2 * math.sqrt(self._dispersion) if is_linear else 1)
        return solved.step * longest / max(length, longest)

    @property
    def _at(self) -> Floats:
        """The intercepts and the coefficients."""
        if not self._sums:
            return self._start
        return self._equations.whitening.T @ (self._equations.last + self._step)

    def _whitening(self) -> Floats:
        """It makes the Hessian of a typical row the identity, but does not blow up rare terms."""
        if not self._sums:
            scales = [*[math.sqrt(self._intercepts)] * self._intercepts, *(1 / self._spreads)]
            return np.diag(scales) / math.sqrt(self._scale.variance)
        solved = self._equations
        if len(self._sums) > 2 * self._searching:
            return solved.whitening
        rarest = self._contrasts() * self._variance / (2 * _HESSIAN_ROOM * self._size)
        hessian = solved.hessian + solved.whitening @ rarest @ solved.whitening.T
        values, directions = np.linalg.eigh(hessian)
        trusted = _USUAL + (values - _USUAL) / (1 + solved.blur**2)
        scales = np.maximum(trusted, min(solved.blur, 0.25) + 1e-12) ** -0.5
        return np.asarray(directions * scales @ directions.T @ solved.whitening)

    def _contrasts(self) -> Floats:
        """The Hessian that one row in each category, and in each time bin, would give."""
        first, terms = self._intercepts, self._likelihood.formula.terms
        columns = np.array([":".join(factor.column for factor in term) for term in terms])
        together = np.equal.outer(columns, columns)
        own = (np.eye(len(terms)) - together / (1 + together.sum(0))) * self._is_category
        return np.asarray(block_diag(np.eye(first) - 1 / first, own))

    @property
    def _variance(self) -> float:
        """Of a typical row. Strong effects make it less than the mean outcome suggests."""
        most = self._scale.variance
        return float(np.clip(self._totals[0] / _USUAL, most / 3, most)) if self._sums else most

    def broadcast(self) -> Arrays:
        scale, (intercepts, coefficients) = self._scale, np.split(self._at, [self._intercepts])
        length = math.sqrt(self._size / self._variance)  # of a typical row's whitened terms
        limits = length * scale.reach, _HESSIAN_ROOM * self._size * scale.most / scale.variance
        return {
            "intercepts": intercepts,
            "coefficients": coefficients,
            "means": self._centres,
            "whitening": self._whitening(),
            "limits": np.array([*limits, scale.most]),
            "dispersion": np.array(self._dispersion),
        }

    @cached_property
    def _totals(self) -> Floats:
        """From the Hessian: a row's mean weight, and then its mean weighted terms."""
        first, inverse = self._intercepts, np.linalg.inv(self._equations.whitening)
        totals = (inverse @ self._equations.power(1) @ inverse.T)[:first].sum(0)
        return np.concatenate([[totals[:first].sum()], totals[first:]])

    def model(self) -> Arrays:
        """Centred on the terms' weighted means."""
        if not self._sums:
            return {}
        shift = np.clip(self._totals[1:] / self._totals[0], -2 * self._spreads, 2 * self._spreads)
        intercepts, coefficients = np.split(self._at, [self._intercepts])
        intercepts, means = intercepts + shift @ coefficients, self._centres + shift
        return {"intercepts": intercepts, "coefficients": coefficients, "means": means}

    def _covariances(self) -> tuple[Floats, Floats]:
        """Of the equations' error: the part that is the rows' own, and the part that DP adds."""
        solved = self._equations
        hessian, added = solved.power(1), solved.noise()
        if self._likelihood.formula.link != "identity":
            variance = min(self._scale.variance, self._totals[0])
            added += (_CURVATURE * solved.wandering()) ** 2 / variance * hessian
        added += np.outer(*[hessian @ (solved.step - self._step)] * 2)
        return sum(self._spread) * hessian / self._rows, _MARGIN * added

    def estimates(self) -> Estimates:
        if not self._sums:
            raise InputError("no sum of gradients opened; see that the sites take part")
        solved, (own, added) = self._equations, self._covariances()
        shown = np.eye(self._size)[self._intercepts :]
        shown = uncentring(self._centres) if self._likelihood.has_intercept else shown
        loadings = shown @ solved.whitening.T @ solved.power(-1)
        weak = solved.directions[:, solved.eigenvalues < solved.floor]

        def variances(through: Floats, covariance: Floats) -> Floats:
            return np.asarray((through @ covariance * through).sum(1))

        whole = variances(loadings, own + added)
        is_category = [False] * self._likelihood.has_intercept + self._is_category
        most = np.where(is_category, _WEAK_IN_A_CATEGORY, _WEAK_IN_A_NUMBER)
        is_weak = variances(loadings @ weak @ weak.T, own + added) > most * whole
        errors = np.where(is_weak, np.nan, np.sqrt(whole))
        summary = self._summary(float(np.median(variances(loadings, added) / whole)))
        notes = [summary, *self._withheld(errors)]
        return Estimates(
            shown @ self._at,
            loadings @ (own + added) @ loadings.T,
            self._centres,
            None,
            notes,
            [self._treatment()],
            lambda w: not is_weak[w != 0].any(),
        )

    def _summary(self, from_noise: float) -> str:
        return (
            f"{self._likelihood.describe()} It was fitted under DP, in {len(self._sums)} noisy "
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
            held = max(0, np.mean([total["residuals"][1] for total in self._used])) / HELD
            noise = float(self._used[-1]["residuals" + NOISE]) / math.sqrt(len(self._used)) / HELD
            paragraphs.append(f"About {held:,.0f} ± {noise:,.0f} {units} {likelihood.held}.")
        return Section("What was done to the rows", paragraphs)
