"""A site's part of the sum `diagnostics`, and of the tests that guard it."""

import math
from functools import cached_property

import numpy as np

from secure_fed.analyses.inference import blur
from secure_fed.analyses.inference.cells import middle
from secure_fed.analyses.inference.census import Census
from secure_fed.analyses.inference.diagnostics import DiagnosticPlan
from secure_fed.analyses.inference.halves import Arrays
from secure_fed.analyses.inference.likelihood import Likelihood
from secure_fed.analyses.inference.limbs import Floats
from secure_fed.analyses.inference.own_fit import own_fit
from secure_fed.analyses.inference.screening import PATIENTS_PER_PARAMETER

_IN_LOG_LIKELIHOOD, _IN_EVENTS = 0.05, 0.45


def log_likelihood_noise(likelihood: Likelihood) -> float:
    """Return the standard deviation of the noise in the log-likelihood's total over all sites.

    Less its gain, that of a logistic or Poisson model depends on little but each site's number of
    events. The fewer the sites, the more noise it takes to hide those.
    """
    of_events = _IN_EVENTS / len(likelihood.terms.sites)
    return max(_IN_LOG_LIKELIHOOD, of_events * (likelihood.has_events and likelihood.has_intercept))


class DiagnosticSite:
    """Computes the summands that `DiagnosticPlan` declares, but for those of survival."""

    def __init__(self, likelihood: Likelihood, census: Census) -> None:
        self._likelihood, self._census, self._sample = likelihood, census, census.sample
        self._plan = DiagnosticPlan(likelihood.terms)

    @cached_property
    def _own(self) -> Floats:
        """The estimates and errors of the terms that are compared. A small site has only NaN."""
        likelihood, census, compared = self._likelihood, self._census, self._plan.compared
        needed = PATIENTS_PER_PARAMETER * (len(likelihood.formula.terms) + 1)
        if not compared or census.among(census.informative) < max(
            needed, likelihood.screening.least
        ):
            return np.full((2, len(compared)), np.nan)
        found = own_fit(likelihood, self._sample, census.patients)
        return np.array([found.values, found.errors])[:, compared]

    def guards(self) -> Arrays:
        """Return the answers to the tests that `DiagnosticPlan.guards` declares."""
        plan, census, used = self._plan, self._census, self._census.informative
        columns = (self._sample.x[:, place] for place in plan.compared)
        behind = np.array([census.among(used & (own != middle(own[used]))) for own in columns])
        is_fitted, outcome = ~np.isnan(self._own[0]), self._likelihood.outcome(self._sample)
        several = [census.among((outcome != 0) & (outcome != 1))] * plan.several.shape[0]
        answers = plan.fitted.answer(behind * is_fitted) | plan.unfitted.answer(behind * ~is_fitted)
        return answers | plan.several.answer(several)

    def sums(self, given: Arrays) -> Arrays:
        """Return the summands at the broadcast estimates. What is not asked for is sent as 0."""
        found: Arrays = {}
        with np.errstate(all="ignore"):
            if self._plan.has_likelihood:
                found["log_likelihoods"] = np.where(given["asked"], self._log_likelihoods(given), 0)
            if self._plan.compared:
                found["distances"] = self._distances(given)
        return found

    def _log_likelihoods(self, given: Arrays) -> Floats:
        """Return the log-likelihood and its gain. The gain is no more precise than a Hessian."""
        likelihood, coefficients = self._likelihood, given["coefficients"]
        centred = self._census.about(given["means"])
        if likelihood.variances:
            found = likelihood.derivatives_at(centred, given)
            value, checks = found.value, found.checks
        else:
            value, checks = likelihood.value(centred, given["intercepts"][0], coefficients)
        gain = 0.0
        if self._plan.has_null:
            gain = value - likelihood.value(centred, float(given["null"]), 0 * coefficients)[0]
        if not (likelihood.compares_within_sites or likelihood.screening.is_on):
            return np.array([value, gain])
        dispersion = likelihood.dispersion(checks, max(1, len(centred.y)))
        dispersion, sites = 1.0 if dispersion is None else dispersion, len(likelihood.terms.sites)
        of_gain = blur.FINE.matrix * math.sqrt(gain**2 + dispersion * (abs(gain) + dispersion))
        deviations = log_likelihood_noise(likelihood) * dispersion / math.sqrt(sites), of_gain
        return np.asarray([value, gain] + deviations * blur.normal(2))

    def _distances(self, given: Arrays) -> Floats:
        """Return, for Cochran's Q: 1, the weighted squared distance, the distance and the weight.

        The last two are left out unless they passed. With the fit's own sums they would show the
        part of the sites that have no estimate.
        """
        (values, errors), (is_asked, in_full) = self._own, given["compared"] > 0
        away = values - given["coefficients"][self._plan.compared]
        away = away + blur.FINE.gradient * errors * blur.normal(len(away))
        weights = (1 + blur.FINE.matrix * blur.normal(len(away))) / errors**2
        parts = np.array([np.ones(len(away)), weights * away**2, weights * away, weights])
        return np.where(
            np.array([is_asked, is_asked, in_full, in_full]) & ~np.isnan(away), parts, 0
        )
