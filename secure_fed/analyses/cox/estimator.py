"""The Kaplan–Meier and Aalen–Johansen estimators, from counts by slot of time.

A patient who is censored between two times of the grid is at risk for half of the events between
them. Where all times lie on the grid, the estimates are exactly those of the pooled rows.
"""

from dataclasses import dataclass

import numpy as np
import scipy

from secure_fed.analyses.cox.times import ENTRY
from secure_fed.analyses.inference.limbs import Floats

# The error on the log-log scale is about 1 after one event. A part of one must not widen the band.
WIDEST = 1.5


@dataclass(frozen=True)
class CurveEstimate:
    """A survival curve. Each array has one value for every time of the grid."""

    at_risk: Floats  # those who were followed to that time, or longer
    survival: Floats  # 1 − the cumulative incidence of the event
    low: Floats
    high: Floats
    competing: Floats  # the cumulative incidence of the competing events


def late_entries(counts: Floats) -> Floats:
    """Return the patients who enter in each slot. Those of the first are at risk from the start."""
    return np.insert(counts[ENTRY:, 1:].sum(0), 0, 0)


def estimate(counts: Floats, least: int = 1, *, just_before: bool = False) -> CurveEstimate:
    """Estimate a curve from counts, which may be noised, in the shape of `table_shape`.

    With `just_before`, each estimate leaves out the events at its own time. While most patients
    have yet to enter, `least` are taken to be at risk, or one misplaced event could end the curve.
    """
    censored, events, competing = counts[0], counts[1], counts[2:ENTRY].sum(0)
    late = late_entries(counts)
    entering, to_come = (n[::-1].cumsum()[::-1] for n in (counts[:ENTRY].sum(0) - late, late))
    is_between = np.arange(len(events)) % 2 == 0
    at_risk, ended = entering + is_between * (late - censored) / 2, events + competing
    at_risk = at_risk.clip(min=np.where(to_come > least, np.maximum(least, ended), 1))
    free_before = np.cumprod(np.insert(1 - ended / at_risk, 0, 1))[:-1]
    incidence, other = (np.cumsum(free_before * each / at_risk) for each in (events, competing))

    # The delta method's variance. With no competing events it is Greenwood's.
    with np.errstate(divide="ignore", invalid="ignore"):
        weights = np.nan_to_num(ended / at_risk / (at_risk - ended), posinf=0)
        since = np.tril(incidence[:, None] - incidence)
        steps = free_before * events / at_risk**2
        variance = since**2 @ weights - 2 * since @ steps
        variance += np.cumsum(free_before * steps * (1 - events / at_risk))
        survival = (1 - incidence).clip(0, 1)
        spread = np.sqrt(variance) / survival / -np.log(survival)  # on the log-log scale
    power = np.exp(
        scipy.special.ndtri(0.975) * np.nan_to_num(spread, posinf=0, neginf=0).clip(0, WIDEST)
    )
    lines = survival, survival**power, survival ** (1 / power), other
    return CurveEstimate(entering[1::2], *(line[1 - just_before : -1 : 2] for line in lines))
