"""Find the rows whose values are so large that a sum would be theirs, however many rows it has."""

import math

import numpy as np
from numpy.typing import NDArray

from secure_fed.analyses.inference.cells import middle, ranked
from secure_fed.analyses.inference.limbs import Floats, Mask

# A row dominates if it is this many times the root sum of squares of all ordinary rows. A sum that
# is weighted by it then gives each of its other values to a quarter of a standard deviation.
DOMINANT = 4.0
_SLIGHT = 0.1  # of the mean weight


def _ordinary_size(sizes: Floats, least: int, typical: float) -> float:
    """Return the root sum of squares, after cutting the largest few down to the next largest.

    A site with only a few sizes above 0 cannot tell what is ordinary, and assumes `typical`.
    """
    own = sizes if (is_above := sizes > 0).all() else sizes.compress(is_above)
    floor = typical * math.sqrt(least) if len(own) < 2 * least else 0.0
    if not len(own):
        return floor
    cut = ranked(own, len(own) - 1 - min(least - 1, len(own) // 2))
    return max(floor, float(cut * np.linalg.norm(own.clip(max=cut) / cut)))


def dominant_rows(values: Floats, least: int, share: float, typical: float) -> Mask:
    """Return a mask of a site's rows that would dominate the sums of all sites.

    Args:
        values: The site's values of a term, of the outcome or of a weight.
        least: The study's `privacy.min_cell`.
        share: The site's share of all patients. The other sites are assumed to be like it.
        typical: The values' standard deviation, as the study's ranges imply it.
    """
    with np.errstate(all="ignore"):
        sizes = np.abs(values - middle(values))
        return ~(sizes <= DOMINANT * _ordinary_size(sizes, least, typical) / math.sqrt(share))


def weighty_patients(patients: NDArray[np.intp], weights: Floats, chosen: Mask) -> int:
    """Count the chosen patients, but for less where their weights are slight or very unequal.

    Otherwise a cell's sums could be one patient's, while the others only made up its count. The
    weights' mean is about 1, and with equal weights this is the plain count.
    """
    if not chosen.any():
        return 0
    own = np.zeros(patients.max() + 1)
    np.maximum.at(own, patients[chosen], weights[chosen])
    return max(1, math.ceil(np.minimum(own / (_SLIGHT * max(1.0, own.max() / DOMINANT)), 1).sum()))


def held_down(weights: Floats, least: int) -> Floats:
    """Return the weights, with any that dominate cut down. It is for totals that may be rough."""
    return weights.clip(max=DOMINANT * _ordinary_size(weights, least, 0)) if least > 1 else weights
