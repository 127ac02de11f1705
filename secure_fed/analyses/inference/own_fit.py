"""Fit the study's model to one site's rows alone. The estimates stay at that site."""

from typing import NamedTuple

import numpy as np

from secure_fed.analyses.inference.likelihood import Derivatives, Likelihood, ModelRows
from secure_fed.analyses.inference.limbs import Floats
from secure_fed.analyses.inference.patients import Places, totals_by_patient

# The terms are scaled to a deviation of 1. So slight a penalty changes no estimate, and leaves a
# huge error for a term that is collinear here, or that separates the outcomes.
_PENALTY = 1e-6
_LARGEST_ERROR = 10.0
_LONGEST_STEP = 3.0
_CONVERGED = 1e-5
_MOST_TRIES = 60
_MANY_ROWS, _ONE_IN, _PRECISE = 50_000, 17, 0.2  # for a first fit to a part of the rows


class OwnFit(NamedTuple):
    """Each term's estimate and standard error, which are NaN where the site's rows give none."""

    values: Floats
    errors: Floats
    freedom: float | None  # for Student's t; None for the normal distribution


def own_fit(likelihood: Likelihood, sample: ModelRows, patients: Places) -> OwnFit:
    """Fit a site's complete rows, with an intercept or a baseline of its own."""
    likelihood, count = likelihood.within_site(), sample.x.shape[1]
    nothing = OwnFit(np.full(count, np.nan), np.full(count, np.nan), None)
    if not likelihood.is_informative(sample):
        return nothing
    varies, clusters = np.ptp(sample.x, axis=0) > 0, np.count_nonzero(np.bincount(patients))
    if not 0 < varies.sum() < clusters - 1:
        return nothing
    with np.errstate(all="ignore"):
        x = sample.x - sample.x.mean(0)
        spreads = np.where(varies, np.sqrt(np.einsum("ij,ij->j", x, x) / len(x)), np.inf)
        best = _maximum(likelihood, sample._replace(x=np.divide(x, spreads, out=x)))
        if best is None:
            return nothing
        values, found, inverse = best
        freedom = len(sample.y) - 1 - round(float(np.sum(inverse * found.hessian)))
        dispersion = likelihood.dispersion(found.checks, freedom)
        variances = np.diag(inverse) * (1 if dispersion is None else dispersion)
        if likelihood.terms.options.errors == "robust":
            scores = totals_by_patient(patients, found.scores()[:, -count:])
            variances = np.square(scores @ inverse).sum(0) * clusters / (clusters - 1)
        is_known = (np.diag(inverse) < _LARGEST_ERROR**2) & (variances > 0)
        spreads = np.where(is_known, spreads, np.nan)
        return OwnFit(values / spreads, np.sqrt(variances) / spreads, dispersion and freedom)


def _start(likelihood: Likelihood, rows: ModelRows) -> Floats:
    """Return 0 or, for many rows, the estimates from some of them, if those are all precise."""
    if len(rows.y) >= _MANY_ROWS and not likelihood.is_linear:
        some = rows.take(np.arange(len(rows.y)) % _ONE_IN == 0)
        best = _maximum(likelihood, some) if likelihood.is_informative(some) else None
        if best and np.diag(best[2]).max() < _PRECISE**2:
            return best[0]
    return np.zeros(rows.x.shape[1])


def _maximum(likelihood: Likelihood, rows: ModelRows) -> tuple[Floats, Derivatives, Floats] | None:
    """Return the estimates, the derivatives and the inverse Hessian, or None if Newton fails."""
    count = rows.x.shape[1]
    at, step, best = _start(likelihood, rows), np.zeros(count), -np.inf
    for _ in range(_MOST_TRIES):
        found = likelihood.derivatives(rows, 0.0, tried := at + step)
        value = found.value - _PENALTY * float(tried @ tried) / 2
        if not (value >= best - 1e-11 * abs(best) and np.isfinite(found.hessian).all()):
            step = step / 2
            continue
        at, best, gradient = tried, value, found.gradient - _PENALTY * tried
        inverse = np.linalg.pinv(found.hessian + _PENALTY * np.eye(count), hermitian=True)
        step, dispersion = inverse @ gradient, likelihood.dispersion(found.checks, len(rows.y))
        if gradient @ step <= _CONVERGED * (1 if dispersion is None else dispersion):
            return at + step, found, np.asarray(inverse, np.float64)
        if not likelihood.is_linear:
            step = step / max(1, np.sqrt(np.mean(np.square(rows.x @ step))) / _LONGEST_STEP)
    return None
