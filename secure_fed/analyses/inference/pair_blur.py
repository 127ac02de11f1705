"""Blur the part of a Hessian that belongs to the few patients whom two cells have in common.

A Hessian sums over each pair of terms, so it holds the total weight of the patients in any two
cells. Where the test found those to be few, each site that has any adds half a patient's part as
noise, in the entries of those two cells' terms. That hardly changes a standard error.

The first matrices are searched for collinear terms. So their noise also moves each other term as it
goes with the cells at this site, which keeps such terms collinear but is less accurate.
"""

import numpy as np

from secure_fed.analyses.inference import blur
from secure_fed.analyses.inference.census import Census
from secure_fed.analyses.inference.halves import Arrays
from secure_fed.analyses.inference.likelihood import Likelihood
from secure_fed.analyses.inference.limbs import Floats, Mask

# In patients. The lasting part cannot be averaged away, and the fresh part cannot be subtracted.
_LASTING, _FRESH = 0.45, 0.2


class PairBlur:
    """One site's noise for the pairs of cells that few patients share."""

    def __init__(self, census: Census, likelihood: Likelihood) -> None:
        screening, terms = likelihood.screening, likelihood.formula.terms
        columns = [{each.column for each in cell} for cell in screening.hessian_cells]
        self._own_terms = np.array(
            [[any(f.column in own for f in t) for t in terms] for own in columns]
        )
        self._census, self._cells = census, screening.hessian_cells
        self._pairs, shared = np.array(screening.shared_pairs), census.shared
        self._is_held, self.few_here = shared > 0, shared < screening.least
        self._lasting: Arrays = {}

    def noise(
        self, name: str, x: Floats, weights: Floats, pairs: Mask, *, is_first: bool
    ) -> Floats:
        """Return noise in these pairs, for the matrix `name` of the weighted terms `x`."""
        chosen = pairs & self._is_held
        if not chosen.any() or not 0 < weights.sum() < np.inf:
            return np.zeros((x.shape[1],) * 2)
        lasting = self._lasting.setdefault(name, blur.normal(len(chosen)))
        draws = (_LASTING * lasting + _FRESH * blur.normal(len(chosen)))[chosen]
        places, among = np.unique(self._pairs[:, chosen], return_inverse=True)
        x = x - weights @ x / weights.sum()
        parts = np.array(
            [self._part(self._census.values(self._cells[n]), x, weights) for n in places]
        )
        parts *= is_first | self._own_terms[places]
        by_cell = np.zeros((len(places),) * 2)
        by_cell[tuple(among.reshape(2, -1))] = draws
        return np.asarray(parts.T @ (by_cell + by_cell.T) @ parts)

    @staticmethod
    def _part(values: Floats, x: Floats, weights: Floats) -> Floats:
        """Return how the terms differ for one typical patient of a cell, times its root weight."""
        inside, centred = values != 0, values - weights @ values / weights.sum()
        if not inside.any() or np.ptp(values[weights > 0]) == 0:
            return np.zeros(x.shape[1])
        size = np.sqrt(np.mean(weights[inside] * values[inside] ** 2))
        return np.asarray(size * (weights * centred) @ x / (weights @ centred**2))
