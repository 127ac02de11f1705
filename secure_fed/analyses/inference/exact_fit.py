"""Newton's method on exact sums: the same maximum, and the same errors, as on the pooled rows.

Where each site has its own baseline, the sums are those of the profile likelihood, and carry the
slight noise of `blur.py`. `screening.py` says which tests each sum waits for.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from secure_fed.analyses.inference.blur import COARSE, Blur
from secure_fed.analyses.inference.coefficients import Estimates
from secure_fed.analyses.inference.cohort import Cohort
from secure_fed.analyses.inference.dominance import DOMINANT
from secure_fed.analyses.inference.halves import Arrays
from secure_fed.analyses.inference.likelihood import Likelihood
from secure_fed.analyses.inference.limbs import Floats, join_floats, join_matrix
from secure_fed.analyses.inference.pooled import PooledIntercept
from secure_fed.analyses.inference.refusals import constant_within_sites
from secure_fed.analyses.inference.variances import VarianceDerivatives, VarianceStep
from secure_fed.errors import InputError
from secure_fed.study.keys.spelling import listing

_CONVERGED = 1e-6  # the squared length of a step, in standard errors
_STILL = 1e-3  # the most that a last step changes the linear predictor, by one term
_NEAR = 4.0  # the squared length of a step, after which the sums are blurred only finely
_FADED = 0.02  # of the information along a step, since the first
_SAFE_MOVE = 2.0  # of some rows' linear predictor, in one step
_COLLINEAR = 1e-10  # the share of a term's variance that the others leave
_NO_LIMIT = 1e300
_NO_VARIANCE = 1e-3  # between sites, in units of the variance of the intercept of all rows
_FIRST_VARIANCE = 0.25  # between sites, in units of the residuals' variance
_FLAT = 0.01  # a gain in log-likelihood. Below it, steps shrink at once if there is a maximum

log = logging.getLogger("secure_fed")


@dataclass(frozen=True)
class _Point:
    """The penalised log-likelihood and its derivatives at one point, from one sum."""

    at: Floats
    value: float
    gradient: Floats
    hessian: Floats
    score_products: Floats | None
    checks: Floats
    pooled: PooledIntercept | None
    blur: Blur
    variances: VarianceStep | None = None  # the gradient and the Hessian then allow for this step

    @cached_property
    def inverse(self) -> Floats | None:
        try:
            with np.errstate(all="ignore"):
                scale = np.outer(*[np.diag(self.hessian) ** -0.5] * 2)
                root = np.linalg.inv(np.linalg.cholesky(np.asarray_chkfinite(self.hessian * scale)))
        except ValueError:  # it is not finite, or not positive definite
            return None
        return np.asarray(root.T @ root * scale)

    @property
    def step(self) -> Floats:
        assert self.inverse is not None
        return self.inverse @ self.gradient

    @property
    def gain(self) -> float:
        """Newton's decrement: twice what the step should add to the log-likelihood."""
        return float(self.gradient @ self.step) + (self.variances.gain if self.variances else 0)


class ExactFit:
    """The state of the fit after some sums. A step that lowers the likelihood is shortened."""

    def __init__(self, likelihood: Likelihood, cohort: Arrays, sums: Sequence[Arrays]) -> None:
        self._likelihood, self._cohort = likelihood, Cohort(likelihood, cohort)
        self._terms, self._sums, self._tests = likelihood.terms, sums, likelihood.screening
        self._first = int(likelihood.has_intercept and not likelihood.has_site_baselines)
        self._points, self._path = [self._point(total) for total in sums], list[_Point]()
        for point in self._points:
            if point.inverse is not None and self._is_no_worse(point):
                self._path.append(point)

    @property
    def cohort(self) -> Cohort:
        """The patients of the fit."""
        return self._cohort

    def _is_no_worse(self, point: _Point) -> bool:
        """Return whether a point is as good as the best so far, allowing for the noise."""
        if not self._path or (self._likelihood.is_linear and not point.variances):
            return math.isfinite(point.value)
        best, sites = self._path[-1], len(self._terms.sites)
        noise = math.hypot(best.blur.log_likelihood, point.blur.log_likelihood) * math.sqrt(sites)
        return point.value >= best.value - 1e-11 * abs(best.value) - 6 * noise

    @cached_property
    def _reaches(self) -> Floats:
        """For each term, how far from its mean the rows that vary most lie."""
        cohort, sites = self._cohort, len(self._terms.sites)
        fourth = join_floats(self._sums[0]["fourth_moments"], sites) / cohort.used
        with np.errstate(all="ignore"):
            return np.asarray(np.fmax(np.sqrt(fourth) / cohort.deviations, cohort.deviations))

    def _point(self, total: Arrays) -> _Point:
        sites = len(self._terms.sites)

        def value(name: str) -> Floats:
            return join_floats(total[name], sites)

        at = np.concatenate([total["intercepts"][: self._first], total["coefficients"]])
        penalty = self._likelihood.ridge_penalty(self._first)
        point = _Point(
            at,
            value("log_likelihood")[0] - penalty @ at**2 / 2,
            value("gradient") - penalty * at,
            join_matrix(total["hessian"], sites) + np.diag(penalty),
            join_matrix(total["score_products"], sites) if "score_products" in total else None,
            value(self._likelihood.checks),
            PooledIntercept.of(total["intercepts"][0], value("pooled"))
            if "pooled" in total
            else None,
            self._likelihood.blur_of(total),
        )
        if not self._likelihood.variances or point.inverse is None:
            return point
        cohort, own = self._cohort, total["variances"]
        information = cohort.used * self._likelihood.scale(cohort.outcome, cohort.exposure).variance
        found = VarianceDerivatives.of(value("variance_derivatives"))
        floor = _NO_VARIANCE * own[1:].prod() / information
        step = VarianceStep.of(own, floor, found, point.inverse, point.gain)
        return replace(
            point,
            gradient=point.gradient - step.own @ step.derivatives.crossed,
            hessian=point.hessian - step.derivatives.crossed.T @ step.response,
            variances=step,
        )

    @property
    def is_over(self) -> bool:
        """Whether the fit has converged or has failed, so that another sum would be of no use."""
        return bool(self._problems) or self._has_converged

    def broadcast(self) -> Arrays:
        """Return the fields of the next `newton` step."""
        cohort, likelihood = self._cohort, self._likelihood
        if self._points:
            best, last = self._path[-1], self._points[-1]
            step = best.step if last is best else last.at - best.at
            share = self._damping(step) if last is best else _shorter(best, last)
            fields = self._fields(best, share * step)
            if own := best.variances:
                wanted = own.after(step) if last is best else self._sums[-1]["variances"]
                fields["variances"] = own.at + share * (wanted - own.at)
            is_far = best.gain > (_NEAR + len(step) / 50) * (self._dispersion(best) or 1)
        else:
            start = likelihood.scale(cohort.outcome, cohort.exposure).intercept
            intercepts = np.full(max(1, len(likelihood.data.time_bins)), start)
            fields = {"intercepts": intercepts, "coefficients": 0 * cohort.means}
            if likelihood.variances:
                unit = cohort.outcome_deviation**2 if likelihood.is_linear else 1
                fields["variances"] = unit * np.array([_FIRST_VARIANCE, 1])[: likelihood.variances]
            is_far = True
        is_coarse = is_far and (likelihood.compares_within_sites or self._tests.is_on)
        return (
            fields | {"means": cohort.means, "coarse": np.array(is_coarse * 1.0)} | self._limits()
        )

    def _limits(self) -> Arrays:
        """Return the fields with which the sites keep a few patients from making up a sum."""
        cohort, tests = self._cohort, self._tests
        # Only the first sum's fourth moments are used. They count no row for over its fair share.
        squares = cohort.used * cohort.deviations**2 / tests.least
        limits = {"most_squares": squares * (not self._points)}
        if not tests.is_on:
            return limits
        # A weight is an expected count, and those are no more uneven than the counts themselves.
        is_count = self._likelihood.formula.link == "log"
        limits["most_weight"] = np.array(DOMINANT * cohort.outcomes_size if is_count else _NO_LIMIT)
        limits["small_pairs"] = tests.shared.verdicts(cohort.total).few * 1.0
        return limits | ({"spans": cohort.spans()} if self._terms.data.time else {})

    def _fields(self, point: _Point, step: Floats) -> Arrays:
        """Return the intercepts and the coefficients after a step from that point."""
        at, link = point.at + step, self._likelihood.formula.link
        intercept = point.pooled.after(step, link) if point.pooled else at[0] * self._first
        intercepts = np.full(max(1, len(self._terms.data.time_bins)), intercept)
        return {"intercepts": intercepts, "coefficients": at[self._first :]}

    def _damping(self, step: Floats) -> float:
        """Return the share of a step to take, so as not to overshoot for a rare category.

        If Newton would move their linear predictor by R, a log link wants log(1 + R).
        """
        formula, own = self._likelihood.formula, slice(self._first, None)
        if formula.link == "identity":
            return 1.0
        # A reference category is minus the sum of its column's terms.
        columns = [t[0].column if len(t) == 1 and t[0].category else "" for t in formula.terms]
        references = np.equal.outer(sorted(set(columns) - {""}), columns) if any(columns) else []
        ways = np.array([*np.eye(len(columns)), *references])
        met = ways @ self._points[0].hessian[own, own]
        reaches = [*self._reaches, *[1] * len(references)]
        move = float(np.max(np.abs(met @ step[own] / (met * ways).sum(1)) * reaches))
        return 1.0 if move <= _SAFE_MOVE else max(_SAFE_MOVE, math.log1p(move)) / move

    def model(self) -> Arrays:
        """Return the formula's tensors, or none if the fit has not converged."""
        if not self._has_converged:
            return {}
        best = self._path[-1]
        fields = self._fields(best, best.step) | {"means": self._cohort.means}
        intercepts = self._likelihood.intercepts(fields["intercepts"][0], best.checks)
        return fields | {"intercepts": intercepts}

    def fitted_fields(self) -> Arrays:
        """Return the fields that give a converged fit to the sites, for a sum that follows it."""
        best, limits = self._path[-1], self._limits()
        fields = self.model() | {name: limits[name] for name in limits.keys() & {"small_pairs"}}
        return fields | ({"variances": best.variances.after(best.step)} if best.variances else {})

    @property
    def inverse_hessian(self) -> Floats:
        """The inverse of the Hessian at the best point."""
        assert self._path[-1].inverse is not None
        return self._path[-1].inverse

    def variances(self) -> tuple[Floats, float, float] | None:
        """Return a converged fit's variances, or None unless the sites' intercepts are random.

        Also return the information on the intercept, and that expected on the first variance.
        """
        if (own := (best := self._path[-1]).variances) is None:
            return None
        found = own.after(best.step)
        found[0] *= found[0] > 2 * own.least[0]
        return found, float(best.hessian[0, 0]), float(own.derivatives.expected[0])

    @property
    def _freedom(self) -> int:
        baselines = self._cohort.sites if self._likelihood.has_site_baselines else 0
        return max(1, self._cohort.used - len(self._points[0].at) - baselines)

    def _dispersion(self, point: _Point) -> float | None:
        return self._likelihood.dispersion(point.checks, self._freedom)

    def _moves(self, point: _Point) -> Floats:
        """Return how far each term's step moves the linear predictor of its outlying rows."""
        return np.asarray(np.abs(point.step[self._first :]) * self._reaches)

    @property
    def _has_converged(self) -> bool:
        if not self._path or self._problems:
            return False
        best, dispersion = self._path[-1], self._dispersion(self._path[-1])
        assert best.inverse is not None
        # Two sums' noise lies between a step's start and its end. This allows five deviations.
        noise = 5 * math.sqrt(2) * best.blur.gradient
        longest = _CONVERGED + noise**2 * (1 + len(best.at) / 5)
        if best.blur is COARSE or best.gain > longest * (1 if dispersion is None else dispersion):
            return False
        if best.variances and best.variances.gain > noise**2:
            return False
        if self._likelihood.is_linear:
            return True
        errors = np.sqrt(np.diag(best.inverse))[self._first :] * self._reaches
        intercept = self._fields(best, best.step)["intercepts"][0]
        is_still = not best.pooled or abs(intercept - best.pooled.at) <= 10 * _STILL
        return is_still and bool(np.all(self._moves(best) <= _STILL + noise * errors.clip(max=2)))

    @cached_property
    def _problems(self) -> list[str]:
        if not self._points:
            return []
        label, first = self._terms.data.label, self._points[0]
        if not np.isfinite(first.hessian).all() or not math.isfinite(first.value):
            return ["the offset is too large to compute with; correct it, or give it as exposure"]
        if found := list(self._collinear(first.hessian)):
            return found
        best, dispersion = self._path[-1], self._dispersion(self._path[-1])
        if self._tests.unexplained.verdicts(self._sums[-1]).few.any() and self._points[-1] is best:
            return [self._separation()]
        if dispersion is not None:
            is_exact = dispersion < (1e-9 * self._cohort.outcome_deviation) ** 2
            fix = f"leave it out with {self._terms.method}.columns"
            problem = f"{label!r} follows exactly from {self._largest(best.at)}; {fix}"
            return [problem] if is_exact else []
        if self._likelihood.is_linear:
            return []
        gains = [point.gain for point in self._path[-3:]]
        is_flat = len(gains) == 3 and gains[0] < _FLAT and gains[2] > gains[1] / 5 > gains[0] / 25
        is_flat = is_flat and self._moves(best).max() > 100 * _STILL
        return [self._separation()] if is_flat and not self._terms.options.ridge else []

    def _largest(self, vector: Floats) -> str:
        sizes, names = np.abs(vector[self._first :]) * self._reaches, self._names
        return listing([names[n] for n in np.argsort(-sizes) if sizes[n] >= sizes.max() / 4])

    @property
    def _names(self) -> list[str]:
        return self._likelihood.formula.names

    def _separation(self) -> str:
        section, step = self._terms.method, self._path[-1].step
        return (
            f"{self._largest(step)} predicts {self._terms.data.label!r} perfectly in some or all "
            "rows, or very nearly (perfect separation), so the estimate grows without limit; "
            f"leave it out with {section}.columns, or set {section}.ridge"
        )

    def _collinear(self, hessian: Floats) -> Iterator[str]:
        """Yield a problem for each term that earlier ones determine, by Gaussian elimination."""
        section, spreads = self._terms.method, self._cohort.deviations
        scale = np.concatenate([np.ones(self._first), spreads])
        left = hessian / np.outer(scale, scale)
        whole, made_of = np.diag(left).copy(), np.eye(len(left))
        for place in range(len(left)):
            name = self._names[place - self._first]
            if whole[place] <= _COLLINEAR * max(whole.max(), _COLLINEAR):
                yield str(constant_within_sites(self._likelihood, name))
            elif left[place, place] <= _COLLINEAR * whole[place]:
                parts = np.abs(made_of[place, self._first : place]) > 1e-4
                others = listing([self._names[n] for n in np.flatnonzero(parts)])
                yield (
                    f"{name!r} is collinear with {others or 'the baseline'}, so their effects "
                    f"cannot be told apart; leave one out with {section}.columns, or set "
                    f"{section}.ridge"
                )
            else:
                factors = left[place + 1 :, place, None] / left[place, place]
                made_of[place + 1 :] -= factors * made_of[place]
                left[place + 1 :] -= factors * left[place]

    def _unfinished(self) -> str:
        section, count = self._terms.method, len(self._points)
        if not self._path:
            return "no sum of gradients opened; see that every site takes part, and start a new run"
        best, step = self._path[-1], self._path[-1].step
        has_faded = step @ best.hessian @ step < _FADED * (step @ self._points[0].hessian @ step)
        if has_faded and not (self._terms.options.ridge or self._likelihood.is_linear):
            return self._separation()
        return (
            f"the fit did not converge in {count} Newton steps, and {self._largest(step)} still "
            f"moves; raise rounds, look for extreme values there, or set {section}.ridge"
        )

    def estimates(self) -> Estimates:
        """Return the estimates. Raise `InputError`, with the cause, if there are none to trust."""
        if not self._has_converged:
            raise InputError(*self._problems or [self._unfinished()])
        cohort, best, dispersion = self._cohort, self._path[-1], self._dispersion(self._path[-1])
        assert best.inverse is not None
        values, influence, variance = best.at + best.step, best.inverse, best.hessian
        if best.pooled:
            values = np.insert(values, 0, self._fields(best, best.step)["intercepts"][0])
            influence = best.pooled.influence(best.inverse)
            variance = np.pad(variance, (1, 0))
            variance[0, 0] = best.pooled.variances
        variance, freedom = variance * (dispersion or 1), dispersion and self._freedom
        if best.score_products is not None:
            patients = cohort.patients
            variance = best.score_products * patients / max(1, patients - 1)
            freedom = freedom and max(1, min(freedom, patients - 1))
        if self._likelihood.has_intercept:
            shift = np.eye(len(values))  # moves the intercept from the terms' means to zero
            shift[0, 1:] = -cohort.means
            values, influence = shift @ values, shift @ influence
        covariance = influence @ variance @ influence.T
        cautions = [*cohort.cautions(), *self._likelihood.cautions(best.checks, self._freedom)]
        for line in cautions:
            log.warning("%s", line)
        summary = [self._summary(best), *cautions]
        treatment = [cohort.headline(), *cohort.flow_of_patients()]
        return Estimates(values, covariance, cohort.means, freedom, summary, treatment)

    def _summary(self, best: _Point) -> str:
        errors = "from the model"
        if best.score_products is not None:
            errors = (
                f"robust (sandwich){', and clustered by patient' * bool(self._terms.data.patient)}"
            )
        return (
            f"{self._likelihood.describe()} The fit took {len(self._points)} Newton steps. "
            f"Standard errors are {errors}."
        )


def _shorter(best: _Point, tried: _Point) -> float:
    """Return the share of a failed step to try next, from the peak of a fitted parabola."""
    slope, fall = best.gradient @ (tried.at - best.at), best.value - tried.value
    return float(np.clip(slope / (2 * (slope + fall)), 0.15, 0.5)) if fall > 0 else 0.15
