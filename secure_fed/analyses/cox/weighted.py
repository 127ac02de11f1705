"""Survival curves of weighted patients, with robust intervals.

Patients whose follow-up ends in the same way and slot of time have the same influence on a curve,
but for their weights. So the totals of the squared weights give the infinitesimal jackknife's
variance, which R's `survfit` uses for weights.
"""

import numpy as np
import scipy

from secure_fed.analyses.cox.estimator import WIDEST, CurveEstimate
from secure_fed.analyses.inference.limbs import Floats

_STEP = 1e-30  # along the imaginary axis, which gives a derivative with no rounding
_GRID = 2.0**-20  # of the mean weight


def on_grid(weights: Floats) -> Floats:
    """Round totals of weights, so that they add and subtract exactly and an empty bin stays 0."""
    return np.round(weights / _GRID) * _GRID


def _incidences(weights: Floats) -> tuple[Floats, Floats]:
    """Return the cumulative incidence of the event and of the others. The last axis is time."""
    censored, events, competing = weights[0], weights[1], weights[2:].sum(0)
    entering = weights.sum(0)[..., ::-1].cumsum(-1)[..., ::-1]
    at_risk = entering - (np.arange(events.shape[-1]) % 2 == 0) * censored / 2 + 1e-9
    free = np.cumprod(1 - (events + competing) / at_risk, -1)
    before = np.concatenate([np.ones_like(free[..., :1]), free[..., :-1]], -1)
    return (before * events / at_risk).cumsum(-1), (before * competing / at_risk).cumsum(-1)


def weighted_estimate(
    counts: Floats, weights: Floats, squares: Floats, *, just_before: bool = False
) -> CurveEstimate:
    """Estimate a curve as `estimate` does, from the totals of the weights and of their squares.

    The numbers at risk are still those of the patients.
    """
    incidence, other = _incidences(weights)
    nudges = np.eye(weights.size).reshape(-1, *weights.shape).swapaxes(0, 1)
    slopes = _incidences(weights[:, None] + 1j * _STEP * nudges)[0].imag / _STEP
    survival = (1 - incidence).clip(0, 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        spread = np.sqrt(squares.ravel().clip(min=0) @ slopes**2) / survival / -np.log(survival)
    power = np.exp(
        scipy.special.ndtri(0.975) * np.nan_to_num(spread, posinf=0, neginf=0).clip(0, WIDEST)
    )
    lines = survival, survival**power, survival ** (1 / power), other
    entering = counts.sum(0)[::-1].cumsum()[::-1]
    return CurveEstimate(entering[1::2], *(line[1 - just_before : -1 : 2] for line in lines))
