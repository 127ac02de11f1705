"""A baseline under DP: an intercept or a hazard over time, and the centres of the terms.

Each site keeps one of its own. In every round it totals its rows about that baseline, adds its
own noise, and moves the baseline by the noised totals. The terms are then centred on the site's
means, so an error in the intercept reaches the gradient only as its product with an error in
those means. The coordinator keeps one baseline for all rows in the same way, for the model.
"""

from typing import NamedTuple

import numpy as np

from secure_fed.analyses.inference.halves import Arrays
from secure_fed.analyses.inference.likelihood import Likelihood
from secure_fed.analyses.inference.limbs import Floats
from secure_fed.analyses.inference.regression import baseline_size
from secure_fed.study.keys.data_keys import Data

_LONGEST_STEP = 1.5  # in log odds or log rate; in a linear model, in standard deviations
_HALF_GAIN_CENTRE, _HALF_GAIN_LEVEL = 0.25, 0.5  # the noise at which a step is halved
_HALF_TRUST = 0.5  # the noise, in deviations of the terms, at which a site's rows count half


class Limits(NamedTuple):
    """The most that one row may add to each total, and the variance of a typical row."""

    gradient: float
    hessian: float
    residual: float  # to a baseline's residuals
    moment: float  # to a baseline's information and centres
    variance: float


class TimeBases(NamedTuple):
    """Basis functions over the time bins, each with a mean square of 1. A GLM has one bin."""

    own: Floats  # (bins, 1 or 2): a site's own level, and its trend in log time
    shared: Floats  # (bins, the rest): the further shape of the hazard, which all sites share

    @classmethod
    def of(cls, data: Data) -> "TimeBases":
        """Build the bases from the declared time bins."""
        if baseline_size(data) == 1:
            return cls(np.ones((1, 1)), np.zeros((1, 0)))
        ends = np.array(data.time_bins)
        middles = np.log(ends - np.diff(ends, prepend=0) / 2)
        own = np.column_stack([np.ones(len(ends)), (middles - middles.mean()) / middles.std()])
        # With its signs fixed, this basis is unique, so every machine finds the same one.
        basis, triangle = np.linalg.qr(np.column_stack([own, np.eye(len(ends))[:, 1:-1]]))
        return cls(own, (basis * np.sign(np.diag(triangle)))[:, 2:] * np.sqrt(len(ends)))


class Totals(NamedTuple):
    """Weighted totals over the rows about a baseline, and the deviations of their noise."""

    residuals: Floats
    information: Floats
    terms: Floats  # of the centred terms times the variances, in their own units
    level_noise: float  # in `residuals`
    centre_noise: float  # in `information`, and in `terms` for a term whose deviation is 1

    @classmethod
    def of(cls, noised: Floats, noise: float, given: Arrays) -> "Totals":
        """Read the release `baseline` or `pooled`, given the broadcast that it answered."""
        limits, size = Limits(*given["limits"]), len(noised)
        residual = limits.residual * np.sqrt(given["dispersion"])
        moment = limits.moment * np.sqrt(limits.variance)
        information = moment * noised[:, 1 : 1 + size]
        return cls(
            residual * noised[:, 0],
            (information + information.T) / 2,
            limits.moment * np.linalg.solve(given["whitening"], noised[:, 1 + size :].T).T,
            float(limits.residual * noise),
            float(moment * noise),
        )

    def inverse(self, noise: float) -> Floats:
        """Invert the information, shrinking toward 0 each direction that is near `noise`."""
        values, directions = np.linalg.eigh(self.information)
        values = values.clip(min=0)
        return np.asarray(directions * values / (values**2 + noise**2 + 1e-300) @ directions.T)

    @property
    def trust(self) -> float:
        """The weight of the rows: near 0 if their baseline is lost in the noise, else near 1."""
        noise = max(self.centre_noise, self.level_noise / 2) / _HALF_TRUST
        return float(1 / (1 + (noise / max(self.information[0, 0], noise / 100, 1e-300)) ** 4))


class Baseline(NamedTuple):
    """A baseline's levels, and the centres of the terms about it.

    A row's linear predictor in bin k is own[k]·levels + (its terms − own[k]·centres)·θ.
    Its terms are `shared[k]` and then the formula's, and θ has a coefficient for each.
    """

    levels: Floats
    centres: Floats

    def moved(self, totals: Totals, given: Arrays, before: int, *, is_linear: bool) -> "Baseline":
        """Take a Newton step for the levels, and move the centres toward the weighted means.

        Noise shortens the step, which averages it over the rounds. But after `before` steps it is
        never much shorter than that of a running mean, or the first guess would linger as a bias.
        """

        def inverse(noise: float, half_gain: float) -> Floats:
            running = np.hypot(np.sqrt(before) * totals.information[0, 0], noise / 2)
            return totals.inverse(min(noise / half_gain, running))

        step = inverse(totals.level_noise, _HALF_GAIN_LEVEL) @ totals.residuals
        longest = _LONGEST_STEP * (3 * np.sqrt(given["dispersion"]) if is_linear else 1)
        shift = inverse(totals.centre_noise, _HALF_GAIN_CENTRE) @ totals.terms
        levels = self.levels + step.clip(-longest, longest) + shift @ given["parameters"]
        return Baseline(levels, self.centres + shift)


def for_pooled(likelihood: Likelihood, given: Arrays) -> Arrays:
    """Return the broadcast with a dispersion that suits the larger residuals of all rows."""
    if not likelihood.has_site_baselines or likelihood.least_dispersion is None:
        return given
    widest = (np.ptp(likelihood.outcome_range()) / 6) ** 2 / Limits(*given["limits"]).variance
    return given | {"dispersion": np.maximum(given["dispersion"], widest)}


def centring_error(
    information: float, limits: Limits, noise: float, steps: float
) -> tuple[float, float]:
    """Estimate the error in a site's baseline after some steps with noise of this deviation.

    Returns the variance of its centres, in units of the terms' own, and that of its residuals.
    """
    none = np.zeros(0)
    noises = limits.residual * noise, limits.moment * np.sqrt(limits.variance) * noise
    totals = Totals(none, np.array([[information]]), none, *noises)
    gain = float(totals.inverse(totals.centre_noise / _HALF_GAIN_CENTRE)[0, 0]) * information
    of_centres = max(gain / (2 - gain), 1 / steps) * (totals.centre_noise / information) ** 2
    return totals.trust * of_centres, totals.trust * totals.level_noise**2
