"""The result of a fit under DP: estimates whose intervals include the noise, or none at all.

The rows' weights are at most 1, so the variance of their gradient is at most the dispersion times
their Hessian. The intervals take that bound.
"""

import logging
import math
from collections.abc import Iterator
from functools import cached_property
from itertools import compress

import numpy as np

from secure_fed.analyses.inference.baseline import Baseline, Totals, for_pooled
from secure_fed.analyses.inference.coefficients import Estimates
from secure_fed.analyses.inference.halves import NOISE, Arrays
from secure_fed.analyses.inference.limbs import Floats
from secure_fed.analyses.inference.noisy_fit import NoisyFit
from secure_fed.analyses.inference.regression import SPREAD_UNITS
from secure_fed.errors import InputError
from secure_fed.methods import Headline, Result, Section, Table
from secure_fed.plan.formula import is_indicator
from secure_fed.study.keys.spelling import listing

# The most of a term's variance that may come from directions in which the Hessian is mostly noise.
# A number gets less, since its declared range may be far too wide, and its effect then far larger.
_WEAK_IN_A_CATEGORY, _WEAK_IN_A_NUMBER = 0.3, 0.03
_CURVATURE = 0.25  # the second-order error, for a squared distance of 1 in the linear predictor
_MARGIN = 1.2  # on the variance that DP adds, which is itself worked out from noisy sums
_FARTHEST = 0.6  # of the sums' points from the solution, in the linear predictor, on average
_MOST_DISAGREEMENT = 5.0
_REMEDY = (
    "use fewer terms, ranges that fit the data, shared noise, more rounds, or a larger "
    "privacy.epsilon"
)

log = logging.getLogger("secure_fed")


class _Solution:
    """The solution of the equations from the sum `start` on, with its covariances."""

    def __init__(self, fit: NoisyFit, start: int) -> None:
        self.start, solved, spread = start, fit.equations(start), fit.spread(start)
        self.parameters = solved.whitening.T @ (solved.last + solved.step)
        self.dispersion, hessian, wandering = sum(spread), solved.power(1), solved.wandering()
        own, added = self.dispersion * hessian / fit.rows, solved.noise()
        distance = float(np.sum(hessian * wandering)) / fit.variance
        if not fit.is_linear:
            added += (_CURVATURE * distance) ** 2 * fit.variance * hessian
            ways = fit.categories  # in a rare category a long way costs the others little
            biases = (ways @ wandering * ways).sum(1) / 2 / (ways @ solved.power(-1) * ways).sum(1)
            added += ways.T * np.nan_to_num(biases) ** 2 @ ways
        loadings = solved.whitening.T @ solved.power(-1)
        in_weak, whole = loadings @ solved.weak @ solved.weak.T, own + _MARGIN * added
        self.covariance = loadings @ whole @ loadings.T
        self.from_noise = _MARGIN * loadings @ added @ loadings.T
        self.from_weak = in_weak @ whole @ in_weak.T
        self.has_converged = (
            distance <= _FARTHEST**2 * self.dispersion
            and solved.disagreement(own) <= _MOST_DISAGREEMENT
        )


class NoisyEstimates(NoisyFit):
    """The fit under DP, with the same interface as `ExactFit`. It uses every round."""

    is_over = False

    def _is_known(self, solution: _Solution, weights: Floats) -> bool:
        """Return whether the sums tell this combination of the terms from noise."""
        terms, data = compress(self.likelihood.formula.terms, weights), self.likelihood.data
        is_category = all(is_indicator(term, data) for term in terms)
        most = _WEAK_IN_A_CATEGORY if is_category else _WEAK_IN_A_NUMBER
        weights = np.pad(weights, (self.first, 0))
        weak, whole = (weights @ m @ weights for m in (solution.from_weak, solution.covariance))
        return bool(weak <= most * whole)

    def _unknown(self, solution: _Solution) -> list[str]:
        names = self.likelihood.formula.names
        each = zip(names, np.eye(len(names)), strict=True)
        return [name for name, weights in each if not self._is_known(solution, weights)]

    @cached_property
    def _best(self) -> _Solution | None:
        """The most precise converged solution, if any. Early sums cut noise but lie further off."""
        solutions = (_Solution(self, start) for start in range(self.earliest, len(self.sums) - 1))

        def doubt(solution: _Solution) -> tuple[int, float]:
            variances = np.diag(solution.covariance)[self.first :]
            return len(self._unknown(solution)), float(np.log(variances).sum())

        return min((each for each in solutions if each.has_converged), key=doubt, default=None)

    def _pooled_at(self, solution: _Solution) -> tuple[Baseline, float]:
        """Return the baseline of all rows at the solution, and the variance of its level."""
        sums = [for_pooled(self.likelihood, total) for total in self.sums[solution.start :]]
        at = solution.parameters
        each = [Totals.of(total["pooled"], float(total["pooled" + NOISE]), total) for total in sums]
        mean = each[-1]._replace(information=np.mean([own.information for own in each], 0))
        inverse = mean.inverse(mean.centre_noise / math.sqrt(len(sums)))
        centres, at_zero = [], []
        for total, own in zip(sums, each, strict=True):
            centres.append(total["centres"] + inverse @ own.terms)
            level = (
                total["levels"] - total["centres"] @ total["parameters"] + inverse @ own.residuals
            )
            at_zero.append(level - centres[-1] @ (at - total["parameters"]))
        centre, information = np.mean(centres, 0), max(mean.information[0, 0], mean.centre_noise)
        noise = _MARGIN * sums[-1]["dispersion"] * mean.level_noise**2 / len(sums)
        variance = (solution.dispersion * information + noise) / information**2
        return Baseline(np.mean(at_zero, 0) + centre @ at, centre), float(variance)

    def model(self) -> Arrays:
        if self._best is None:
            return {}
        return self.model_of(self._pooled_at(self._best)[0], self._best.parameters)

    def estimates(self) -> Estimates:
        best, first, names = self._best, self.first, self.likelihood.formula.names
        if not self.sums:
            raise InputError("no sum of gradients opened; see that the sites take part")
        if best is None:
            count = len(self.sums)
            raise InputError(f"the fit did not converge in {count} noisy Newton steps; {_REMEDY}")
        if 2 * len(unknown := self._unknown(best)) > len(names):
            raise InputError(f"the sums cannot tell {listing(unknown)} from DP's noise; {_REMEDY}")
        model, values = self.model(), best.parameters[first:]
        covariance, shown = best.covariance[first:, first:], np.eye(len(names))
        if self.likelihood.has_intercept:
            shown = np.vstack([-model["means"], shown])
            values = np.insert(values, 0, model["intercepts"][0] - model["means"] @ values)
            covariance = shown @ covariance @ shown.T
            covariance[0, 0] += self._pooled_at(best)[1]
        from_noise = np.median((np.diag(best.from_noise) / np.diag(best.covariance))[first:])
        summary = (
            f"{self.likelihood.describe()} It was fitted under DP, in {len(self.sums)} noisy "
            f"Newton steps. The intervals include the noise, which is about {from_noise:.0%} of a "
            "typical term's variance. They assume that the model is right."
        )
        return Estimates(
            *(values, covariance, model["means"], None),
            [summary, *_withheld(unknown)],
            list(self._flow(best)),
            lambda weights: self._is_known(best, weights @ shown),
        )

    def _flow(self, best: _Solution) -> Iterator[Result]:
        likelihood, cohort = self.likelihood, self.cohort
        units = f"{likelihood.terms.unit}s"
        paragraphs = [
            "A row that lacks a value was left out. Nothing was imputed, held to its range, or "
            "held out. Rows with unusual terms were given less weight, whatever their outcome."
            + " Each patient's rows share one weight."
            * bool(likelihood.data.patient),
            "Under DP, only a site itself knows how many of its rows had no outcome, or were used."
            + " A site with too few rows or events for its own baseline counts for little."
            * likelihood.has_site_baselines,
        ]
        if likelihood.held:
            used = self.sums[best.start :]
            held = max(0, np.mean([total["spread"][4] for total in used])) / SPREAD_UNITS[4]
            noise = float(used[-1]["spread" + NOISE]) / math.sqrt(len(used)) / SPREAD_UNITS[4]
            paragraphs.append(f"About {held:,.0f} ± {noise:,.0f} {units} {likelihood.held}.")
        yield Section("Flow of patients", paragraphs)
        if cohort is None:
            yield Headline([])
            return
        counts, noise = cohort["cohort"].clip(min=0), float(cohort["cohort" + NOISE])
        figures = [(f"about {counts[0]:,.0f}", "patients")]
        if likelihood.has_events and likelihood.outcome_range() == (0, 1):
            figures.append((f"about {counts[3]:,.0f}", "events"))
        yield Headline(figures)
        gaps = sorted(zip(counts[5:], likelihood.formula.columns, strict=True), reverse=True)
        steps = [
            ("Left out, for lack of a value that the model needs", counts[1]),
            *((f"    owing to {name}", count) for count, name in gaps[:10] if count > 3 * noise),
            (f"{units.capitalize()} in the analysis", counts[0]),
            ("    with a value outside its range", counts[2]),
        ]
        caption = (
            f"Each count has noise, with a standard deviation of {noise:,.0f}. A row that lacks "
            "several values is shared among their columns."
        )
        yield Table(["", "About"], [[step, f"{count:,.0f}"] for step, count in steps], caption)


def _withheld(unknown: list[str]) -> list[str]:
    if not unknown:
        return []
    text = (
        f"No estimate is given for {listing(unknown)}: the sums say too little of them to tell "
        "it from the noise. The cause may be few rows or events, a rare or empty category, "
        f"collinear columns, or perfect separation. To get one, {_REMEDY}."
    )
    log.warning("%s", text)
    return [text]
