"""A site's parts of a regression's sums, under DP.

The runtime clips each row, and clipping that depends on a row's outcome would bias the estimates.
So each row is first weighted to lie within the bounds, by a weight that depends on its terms and
the broadcast alone (a Mallows weight). The gradient still has mean 0 at the true coefficients.
The guarantee rests on the runtime's clipping, and on nothing here.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from secure_fed.data.rows import Rows
from secure_fed.learning.extractor import Tensors
from secure_fed.methods.inference.halves import Arrays
from secure_fed.methods.inference.likelihood import Episodes, Likelihood, Mask, Sample
from secure_fed.methods.inference.limbs import Floats
from secure_fed.plan.formula import range_of
from secure_fed.privacy.bounding import Products
from secure_fed.runtime.rows import SiteRows

LARGEST_SQUARE = 12.0  # of a residual, in dispersions, as it enters their mean
HELD = 0.3  # what a row that is cut adds to the count of such


@dataclass(frozen=True)
class _Weighted:
    z: Floats  # the whitened terms: (rows, intercepts, all coefficients)
    weights: Floats  # 0 for a row that is left out
    episodes: Episodes


class NoisySite:
    """Each row's part is a function of that row and the broadcast."""

    def __init__(self, likelihood: Likelihood, rows: SiteRows) -> None:
        self._likelihood, self._rows = likelihood, rows

    def _usable(self, rows: Rows) -> tuple[Sample, Mask]:
        sample, complete = self._likelihood.sample(self._likelihood.rows_to_bound(rows))
        usable = complete & ~self._likelihood.impossible(sample)
        x, offset = np.where(usable[:, None], sample.x, 0), np.where(usable, sample.offset, 0)
        return Sample(x, offset, sample.y), usable

    def cohort(self) -> Tensors:
        """Whether a row is used, left out, or out of range; its outcome; its exposure."""
        likelihood = self._likelihood

        def each_row(rows: Rows) -> Tensor:
            sample, usable = self._usable(rows)
            outside = np.zeros(len(rows), bool)
            for name in likelihood.formula.columns:
                if not (column := likelihood.data.columns[name]).categories:
                    values = rows.x[:, likelihood.design.places[name]].numpy()
                    outside |= values != values.clip(*range_of(column))
            with np.errstate(all="ignore"):
                outcome = np.interp(likelihood.outcome(sample), likelihood.outcome_range(), (0, 1))
                exposure = np.interp(
                    likelihood.exposure(sample), likelihood.exposure_range(), (0, 1)
                )
            parts = [usable, ~usable, usable & outside, usable * outcome, usable * exposure]
            return torch.from_numpy(np.stack(parts, 1))

        return {"cohort": self._rows.total("cohort", each_row)}

    def newton(self, given: Arrays) -> Tensors:
        """The gradient and the Hessian over their limits, and the residuals' mean square."""
        gradient_limit, hessian_limit = given["limits"][:2]

        def gradient(of: _Weighted) -> Tensor:
            factors = of.weights * of.episodes.residuals / gradient_limit
            return torch.from_numpy(np.einsum("nk,nkp->np", factors, of.z))

        def hessian(of: _Weighted) -> Products:
            factors = of.weights * of.episodes.variances / hessian_limit
            left, right = torch.from_numpy(of.z * factors[..., None]), torch.from_numpy(of.z)
            return Products(left.squeeze(1), right.squeeze(1))

        def residuals(of: _Weighted) -> Tensor:
            episodes, used = of.episodes, of.weights.any(1)
            squares = episodes.residuals.sum(1) ** 2 / episodes.most[:, 0].clip(min=1e-12)
            parts = [np.minimum(squares / LARGEST_SQUARE, 1) * used, HELD * (episodes.held & used)]
            return torch.from_numpy(np.stack(parts, 1))

        latest: list[tuple[Rows, _Weighted]] = []

        def weighted(rows: Rows) -> _Weighted:
            if not latest or latest[0][0] is not rows:
                latest[:] = [(rows, self._weighted(rows, given))]
            return latest[0][1]

        def total(part: Callable[[_Weighted], Tensor | Products]) -> Tensor:
            return self._rows.total(part.__name__, lambda rows: part(weighted(rows)))

        with np.errstate(all="ignore"):
            return {part.__name__: total(part) for part in (gradient, hessian, residuals)}

    def _weighted(self, rows: Rows, given: Arrays) -> _Weighted:
        (sample, usable), intercepts = self._usable(rows), given["intercepts"]
        (gradient_limit, hessian_limit, most), dispersion = (
            given["limits"],
            float(given["dispersion"]),
        )
        x, (baseline, own) = (
            sample.x - given["means"],
            np.split(given["whitening"].T, [len(intercepts)]),
        )
        effect = x @ given["coefficients"] + sample.offset
        episodes = self._likelihood.episodes(sample, intercepts, effect, dispersion, most)
        z = baseline + (x @ own)[:, None]
        squares = np.square(z).sum(2)
        excess = np.maximum(
            np.sqrt(squares) * episodes.reach / gradient_limit,
            squares * episodes.most / hessian_limit,
        )
        return _Weighted(z, usable[:, None] / np.maximum(excess, 1), episodes)
