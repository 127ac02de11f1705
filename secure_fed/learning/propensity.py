"""A site's inverse probabilities of treatment, from an earlier logistic regression."""

import numpy as np
import scipy

from secure_fed.data.rows import ArrayRows
from secure_fed.learning.analysis_rows import Floats, propensity_rows
from secure_fed.plan.terms import Terms

_FAR = 50.0  # in log odds. Beyond it a probability is 0 or 1, to all its digits


def treatment_weights(terms: Terms, read: ArrayRows, fitted: Floats) -> Floats:
    """Return each row's weight, or NaN if the row was not in the earlier fit.

    If that fit gave each site its own intercept, the site solves for it again here. So the weights
    are those of a pooled fit with a dummy for each site, and no intercept leaves a site.

    Args:
        terms: The plan of the weighted analysis.
        read: The site's rows, read whole.
        fitted: The share of treated patients, the intercept, and then the coefficients.
    """
    assert terms.view is not None
    assert terms.view.propensity is not None
    of, (share, intercept) = terms.view.propensity, fitted[:2]
    x, treated, is_fitted = propensity_rows(of, terms, read)
    effect = np.where(is_fitted[:, None], x, 0) @ np.append(fitted[2:], 1)
    if of.has_site_intercepts and is_fitted.any():
        intercept = _own_intercept(effect[is_fitted], treated[is_fitted])
    odds_against = np.exp(((1 - 2 * treated) * (intercept + effect)).clip(-_FAR, _FAR))
    weights = {
        "ATE": 1 + odds_against,
        "ATT": np.where(treated == 1, 1.0, odds_against),
        "ATO": odds_against / (1 + odds_against),
    }[of.estimand]
    if of.stabilised:
        weights = weights * np.where(treated == 1, share, 1 - share)
    return np.where(is_fitted, np.minimum(weights, of.limit or np.inf), np.nan)


def _own_intercept(effect: Floats, treated: Floats) -> float:
    if treated.min() == treated.max():
        return np.inf if treated[0] else -np.inf
    ends = -effect.max() - _FAR, -effect.min() + _FAR
    return float(
        scipy.optimize.brentq(
            lambda own: scipy.special.expit(own + effect).sum() - treated.sum(), *ends, maxiter=500
        )
    )
