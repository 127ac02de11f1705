"""A site's parts of a regression's sums, under DP.

The runtime clips each row, and clipping that depends on a row's outcome would bias the estimates.
So each row is first weighted to lie within the bounds, by a weight that depends only on its terms,
the broadcast and the site's noised baseline (a Mallows weight). The gradient still has mean 0 at
the true coefficients. The guarantee rests on the runtime's clipping, and on nothing here.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from secure_fed.analyses.inference.baseline import Baseline, Limits, TimeBases, Totals, for_pooled
from secure_fed.analyses.inference.halves import Arrays, floats
from secure_fed.analyses.inference.likelihood import Episodes, Likelihood, ModelRows
from secure_fed.analyses.inference.limbs import Floats, Mask
from secure_fed.analyses.inference.regression import SPREAD_UNITS
from secure_fed.data.rows import ArrayRows
from secure_fed.plan.formula import range_of
from secure_fed.privacy.bounding import Products
from secure_fed.runtime.rows import SiteRows

T = TypeVar("T")

LARGEST_SQUARE = 12.0  # of a residual, in dispersions, as it enters their mean
LARGEST_VARIANCE = 4.0  # of a row, in those of a typical row, as it enters their mean


@dataclass(frozen=True)
class _Weighted:
    """Weighted rows about one baseline. Each array's first axes are the rows and time bins."""

    own: Floats  # (bins, the baseline's size)
    z: Floats  # the centred and whitened terms
    weights: Floats  # 0 for a row that is left out
    episodes: Episodes
    limits: Limits

    def gradient(self, trust: float) -> Floats:
        factors = trust * self.weights * self.episodes.residuals / self.limits.gradient
        return np.asarray(np.einsum("nk,nkp->np", factors, self.z))

    def hessian(self, trust: float) -> Products:
        factors = trust * self.weights * self.episodes.slopes / self.limits.hessian
        left, right = self.z * factors[..., None], self.z
        return Products(left[:, 0], right[:, 0]) if self.z.shape[1] == 1 else Products(left, right)

    def baseline(self) -> Floats:
        """Return each row's residuals, information and terms, as `Totals.of` reads them."""
        limits, own = self.limits, self.own
        residuals = self.weights * self.episodes.residuals @ own / limits.residual
        weighted = (self.weights * self.episodes.variances / limits.moment)[:, None] * own.T
        parts = residuals[..., None], weighted @ own / math.sqrt(limits.variance), weighted @ self.z
        return np.concatenate(parts, 2)

    def spread(self, trust: float) -> Floats:
        """Return each row's count, squared residual, plain and weighted variance, and clip flag."""
        of, used = self.episodes, np.asarray(self.weights.any(1))
        squares = of.residuals.sum(1) ** 2 / of.most[:, 0].clip(min=1e-12)
        variance = of.variances.sum(1).clip(min=1e-300)
        held = np.minimum(variance / (LARGEST_VARIANCE * self.limits.variance), 1)
        weight = (self.weights * of.variances).sum(1) / variance
        parts = [used, np.minimum(squares / LARGEST_SQUARE, 1), held, weight * held, of.held]
        return np.asarray(trust * used[:, None] * np.stack(parts, 1) * SPREAD_UNITS)


def _remembering(work: Callable[[ArrayRows], T]) -> Callable[[ArrayRows], T]:
    """Do the work once for the several totals that are over the same rows."""
    latest: list[tuple[ArrayRows, T]] = []

    def remembered(rows: ArrayRows) -> T:
        if not latest or latest[0][0] is not rows:
            latest[:] = [(rows, work(rows))]
        return latest[0][1]

    return remembered


class NoisySite:
    """Computes a site's noised sums. No row's part depends on another row's exact values."""

    def __init__(self, likelihood: Likelihood, rows: SiteRows) -> None:
        self._likelihood, self._rows = likelihood, rows
        self._bases = TimeBases.of(likelihood.data)
        self._usable = _remembering(self._usable_among)

    def _usable_among(self, rows: ArrayRows) -> tuple[ModelRows, Mask]:
        sample, complete = self._likelihood.sample(self._likelihood.rows_to_fit(rows, for_dp=True))
        usable = complete & ~self._likelihood.impossible(sample)
        x, offset = np.where(usable[:, None], sample.x, 0), np.where(usable, sample.offset, 0)
        return sample._replace(x=x, offset=offset), usable

    def cohort(self) -> Arrays:
        """Sum the rows used, left out and out of range, and their outcomes, exposures and gaps."""
        likelihood = self._likelihood

        def each_row(rows: ArrayRows) -> Floats:
            (sample, usable), x = self._usable(rows), likelihood.rows_to_fit(rows, for_dp=True).x
            outside = np.zeros(len(rows), bool)
            for name in likelihood.formula.columns:
                if not (column := likelihood.data.columns[name]).categories:
                    values = x[:, likelihood.design.places[name]]
                    outside |= values != values.clip(*range_of(column))
            with np.errstate(all="ignore"):
                outcome = np.interp(likelihood.outcome(sample), likelihood.outcome_range(), (0, 1))
                exposure = np.interp(
                    likelihood.exposure(sample), likelihood.exposure_range(), (0, 1)
                )
            gaps = likelihood.design.gaps(x)
            shares = gaps / gaps.sum(1, keepdims=True).clip(min=1)
            parts = [usable, ~usable, usable & outside, usable * outcome, usable * exposure]
            return np.column_stack([*parts, shares])

        return {"cohort": self._rows.total("cohort", each_row)}

    def newton(self, given: Arrays, memory: Arrays) -> Arrays:
        """Return the noised derivatives. `memory` keeps the site's baseline for the next round."""
        baseline, trust, total = Baseline(given["levels"], given["centres"]), 1.0, self._rows.total
        with np.errstate(all="ignore"):
            about = self._about(baseline, for_pooled(self._likelihood, given))
            sums = {"pooled": total("pooled", lambda rows: about(rows).baseline())}
            if self._likelihood.has_site_baselines:
                if "levels" in memory:
                    baseline = Baseline(memory["levels"], memory["centres"])
                about = self._about(baseline, given)
                noised = total("baseline", lambda rows: about(rows).baseline())
                steps = int(memory.get("steps", 0))
                baseline, trust = self._moved(baseline, noised, given, steps)
                memory |= floats(baseline._asdict() | {"steps": steps + 1})
                about = self._about(baseline, given)
            return sums | {
                "gradient": total("gradient", lambda rows: about(rows).gradient(trust)),
                "hessian": total("hessian", lambda rows: about(rows).hessian(trust)),
                "spread": total("spread", lambda rows: about(rows).spread(trust)),
            }

    def _moved(
        self, baseline: Baseline, noised: Floats, given: Arrays, steps: int
    ) -> tuple[Baseline, float]:
        """Return the moved baseline and the rows' weight, which is 0 after an absurd broadcast."""
        try:
            totals = Totals.of(noised, self._rows.noise_in("baseline"), given)
            moved = baseline.moved(totals, given, steps, is_linear=self._likelihood.is_linear)
        except np.linalg.LinAlgError:
            return baseline, 0.0
        is_finite = all(np.isfinite(each).all() for each in moved)
        return (moved, totals.trust) if is_finite else (baseline, 0.0)

    def _about(self, baseline: Baseline, given: Arrays) -> Callable[[ArrayRows], _Weighted]:
        return _remembering(lambda rows: self._weighted(rows, baseline, given))

    def _weighted(self, rows: ArrayRows, baseline: Baseline, given: Arrays) -> _Weighted:
        (sample, usable), (own, shared) = self._usable(rows), self._bases
        limits, first, whitening = Limits(*given["limits"]), shared.shape[1], given["whitening"].T
        # The terms are the sum of a part for each row and a part for each bin.
        x = sample.x - baseline.centres[0, first:]
        of_bins = -own[:, 1:] @ baseline.centres[1:]
        of_bins[:, :first] += shared - baseline.centres[0, :first]
        intercepts = own @ baseline.levels + of_bins @ given["parameters"]
        effect = x @ given["parameters"][first:] + sample.offset
        episodes = self._likelihood.episodes(sample, intercepts, effect, float(given["dispersion"]))
        z = of_bins @ whitening + (x @ whitening[first:])[:, None]
        squares, own_squares = np.einsum("nkp,nkp->nk", z, z), np.square(own).sum(1)
        moments = np.sqrt(own_squares * (squares + own_squares / limits.variance))
        excess = np.maximum(
            episodes.reach
            * np.maximum(np.sqrt(squares) / limits.gradient, own_squares**0.5 / limits.residual),
            episodes.most * np.maximum(squares / limits.hessian, moments / limits.moment),
        )
        return _Weighted(own, z, usable[:, None] / np.maximum(excess, 1), episodes, limits)
