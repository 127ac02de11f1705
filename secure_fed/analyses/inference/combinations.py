"""Look for combinations of terms that rest on a few patients, although each term has many.

Flags for all categories but a rare one are such terms: 1 minus their sum is a flag for that one.
The sum `cohort` has the terms' covariances within sites, blurred by more than one patient's part.
From them the coordinator finds what is left of each term after regression on the others, and the
sites then test how many patients that remainder rests on.
"""

import math

import numpy as np

from secure_fed.analyses.inference import blur
from secure_fed.analyses.inference.cells import Condition
from secure_fed.analyses.inference.census import Census
from secure_fed.analyses.inference.elimination import inverse_of
from secure_fed.analyses.inference.halves import Arrays
from secure_fed.analyses.inference.limbs import Floats
from secure_fed.analyses.inference.screening import QUARTERS, Screening

_BLUR = 2.0  # a lone patient's values get noise of this many standard deviations, over √2
_WHOLE_PATIENT = 0.2  # of an even share among `min_cell` patients
# Columns that determine one another give round weights, so neither limit is a round number.
_MATTERS = 0.2003  # of a term's standard deviation
_ROUNDS_UP = 0.5003


def centred(census: Census) -> Floats:
    """Return the terms about the site's own means, and 0 in the rows that tell nothing."""
    x, used = census.sample.x, census.informative
    if not used.any():
        return np.zeros_like(x)
    x = x - x[used.argmax()]  # so that a term that is constant at this site is exactly 0
    x -= used @ x / np.count_nonzero(used)
    x[~used] = 0
    return np.asarray(x)


def rough_covariances(census: Census, x: Floats) -> Floats:
    """Return the sums of products of the `centred` terms, with noise that keeps each size."""
    root, draws = blur.square_root(x.T @ x), blur.normal(x.shape[1], x.shape[1])
    share = _BLUR / math.sqrt(max(census.informative.sum(), 4 * x.shape[1], 40))
    powers, directions = np.linalg.eigh(share * (draws + draws.T) / 2)
    return np.asarray(root @ (directions * np.exp(powers) @ directions.T) @ root.T)


def remainders(covariances: Floats) -> Arrays:
    """Return the fields of the step `influence`. Each has one column of weights for each term.

    `directions` gives the term's remainder, scaled so that its squares add up to about 1.
    `whole_directions` has the same weights in whole multiples of the term, without the slight ones.
    """
    inverse = inverse_of(covariances).matrix  # nothing is left of a collinear term, which passes
    own = np.where(np.diag(inverse) > 0, np.diag(inverse), 1)
    weights, scales = inverse / own, np.sqrt(np.diag(covariances).clip(min=0))
    whole = np.sign(weights) * np.floor(np.abs(weights) + (1 - _ROUNDS_UP))
    whole *= np.abs(weights) * scales[:, None] > _MATTERS * scales
    return {
        "directions": inverse / np.sqrt(own),
        "whole_directions": whole * (np.count_nonzero(whole, 0) > 1),
    }


def influence(census: Census, tests: Screening, given: Arrays) -> Arrays:
    """Return a site's answers to the step `influence`.

    In the first test a patient counts as one if they hold a fair part of a remainder, and else in
    proportion. The second counts the patients in whom a whole combination is not its usual value.
    """
    x, whole = centred(census), _WHOLE_PATIENT / tests.least
    shares = given["directions"].T @ x.T
    shares = census.by_patient(np.square(shares, out=shares).T)
    resting = [own.clip(max=whole).sum() / whole for own in shares.T]
    unusual = [_unusual(census, x, weights) for weights in given["whole_directions"].T]
    answers = tests.influence.answer(np.nan_to_num(resting).dot(QUARTERS).round())
    return answers | tests.combinations.answer(unusual)


def _unusual(census: Census, x: Floats, weights: Floats) -> int:
    """Count the patients in whom a combination is not its usual value. `x` is `centred`."""
    used, terms = census.informative, np.flatnonzero(weights)
    rounding = 1e-6 * np.max(sum(np.abs(weights[n] * x[:, n]) for n in terms), initial=0)
    if not rounding:
        return 0
    values = np.asarray(sum(weights[n] * census.sample.x[:, n] for n in terms))[used]
    is_unusual = np.zeros_like(used)
    is_unusual[used] = Condition("", None).holds(np.round((values - values[0]) / rounding))
    return census.among(is_unusual)
