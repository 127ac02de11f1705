"""Scores with 95% intervals, by the infinitesimal jackknife.

Every score is a smooth function of some totals that does not change when they are all scaled. Its
gradient gives each independent unit's influence, and the influences' squares add up to its
variance. For an AUC that is DeLong's estimate and, with patients as the units, Obuchowski's.
"""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secure_fed.plan.scores import SHARES
from secure_fed.scores.derivatives import Floats, Smooth

_CLEAR_OF_NOISE = 3.0  # standard deviations
_LEAST_UNITS, LEAST_FREEDOM = 3, 8


@dataclass(frozen=True)
class Sample:
    """The `totals` from which scores are computed, and how they would vary in another sample.

    `influences` maps a score's gradient to those of so many independent `units`, each of which
    `repeats`. With no units, there is no interval.
    `noise` is the standard deviation of DP's noise on each total.
    """

    totals: Smooth
    influences: Callable[[Floats], Floats]
    units: float
    noise: float = 0.0
    _: KW_ONLY
    repeats: Floats | float = 1.0
    is_counts: bool = False  # all that is known of how they vary is that they are counts
    is_binomial: bool = False  # each row is a unit, and there is no noise

    @classmethod
    def of_rows(cls, rows: int, patients: NDArray[np.int64] | None) -> "Sample":
        """Return a sample whose totals are the rows' weights, which are all 1."""
        ones = Smooth(np.ones(rows))
        if patients is None:
            return cls(ones, lambda g: g, rows, is_binomial=True)
        distinct, whose = np.unique(patients, return_inverse=True)
        return cls(ones, lambda g: np.bincount(whose, g).astype(np.float64), len(distinct))

    @classmethod
    def of_counts(cls, counts: Floats, noise: float, *, independent: bool = True) -> "Sample":
        """Return a sample of counts, to which each unit adds at most 1 in all.

        If a unit is split among several counts, the variance is overestimated.
        """
        likely = counts.clip(min=0)
        units = (math.inf if noise else float(likely.sum())) if independent else 0
        sample = cls(Smooth(counts), lambda g: g, units, noise, repeats=likely, is_counts=True)
        return replace(sample, is_binomial=independent and not noise)

    def is_clear(self, total: Smooth) -> bool:
        """Return whether a sum of totals is above zero by more than noise could explain."""
        return float(total) > _CLEAR_OF_NOISE * self.noise_of(total)

    def noise_of(self, score: Smooth) -> float:
        """Return the standard deviation that DP's noise gives a function of the totals."""
        return self.noise and self.noise * float(np.linalg.norm(self.gradient(score)))

    @np.errstate(all="ignore")
    def interval(self, name: str, score: Smooth) -> list[float] | None:
        """Return a score's 95% interval within its limits, or None if the sample gives none."""
        if self.units < _LEAST_UNITS:
            return None
        gradient, value = self.gradient(score), float(score)
        squares = self.influences(gradient) ** 2
        variance = float((self.repeats * squares).sum()) / (1 - 1 / self.units)
        variance += self.noise**2 * float((gradient**2).sum())
        if not 1e-24 * value**2 < variance < math.inf:
            return None
        freedom = min(self.units - 1, 1e9)
        if name not in SHARES:  # a few units, such as rare positive ones, may carry the variance
            unsure = float((self.repeats * (squares / variance) ** 2).sum())
            freedom = min(freedom, max(LEAST_FREEDOM, 3 / max(unsure, 1e-9)))
        if self.noise:  # it is as large at 0 and 1 as anywhere, so the plain scale fits
            reach = t_quantile(freedom) * math.sqrt(variance)
            return [within_unit(value - reach), within_unit(value + reach)]
        return interval_of(name, value, variance, freedom)

    def gradient(self, score: Smooth) -> Floats:
        """Return the gradient of a function of the totals."""
        return score.gradient(self.totals)


class ScoreSheet:
    """Collects the fields of a `Scores` record in `keys`."""

    def __init__(self, sample: Sample) -> None:
        self.sample, self.intervals = sample, dict[str, list[float]]()
        self.keys: dict[str, Any] = {"intervals": self.intervals}
        self.scores: dict[str, Smooth] = {}  # as functions of the sample's totals
        self.by_label: dict[str, ScoreSheet] = {}  # the sheets behind `keys["by_label"]`

    def add(self, name: str, score: Smooth, *, interval: bool = True) -> None:
        """Add a score with its interval. A score that is not finite is left out."""
        if math.isfinite(value := float(score)):
            self.keys[name] = value if name in ("rmse", "mae", "r2") else within_unit(value)
            self.scores[name] = score
            if interval and (ends := self.sample.interval(name, score)):
                self.intervals[name] = ends

    def add_share(self, name: str, hits: Smooth, trials: Smooth) -> None:
        """Add a proportion. If it is 0 or 1, it gets the Clopper–Pearson interval."""
        if not self.sample.is_clear(trials):
            return
        self.add(name, hits / trials)
        if self.sample.is_binomial and self.keys[name] in (0, 1):
            end = 0.025 ** (1 / float(trials))
            self.intervals[name] = [end, 1.0] if self.keys[name] else [0.0, 1 - end]


def interval_of(name: str, value: float, variance: float, freedom: float) -> list[float] | None:
    """Return a score's 95% interval on the scale that keeps it within its limits, if it has one."""
    if variance <= 0:
        return None
    reach = t_quantile(freedom) * math.sqrt(variance)
    if name in ("rmse", "mae"):
        return _about(value, reach)
    if name == "r2":
        return [1 - end for end in reversed(_about(1 - value, reach))]
    if not 1e-9 < value < 1 - 1e-9:
        return None
    reach /= value * (1 - value)
    odds, factor = value / (1 - value), math.exp(min(reach, 700))
    return [1 / (1 + factor / odds), 1 / (1 + 1 / factor / odds)]


def t_quantile(freedom: float) -> float:
    """Return how many standard errors a 95% interval reaches, by Student's t."""
    from scipy.special import stdtrit  # every command imports the tasks, and most score nothing

    return float(stdtrit(freedom, 0.975))


def within_unit(value: float) -> float:
    """Clip a share to [0, 1], which noise can take it out of."""
    return min(1.0, max(0.0, value))


def _about(value: float, reach: float) -> list[float]:
    factor = math.exp(min(reach / value, 50))
    return [value / factor, value * factor]
