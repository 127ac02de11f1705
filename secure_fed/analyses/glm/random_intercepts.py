"""A site's likelihood when its intercept is a draw from a normal distribution.

The intercept is integrated out by adaptive Gauss–Hermite quadrature, so it never leaves the site.
The derivatives are Louis's: the mean of the Hessian with the intercept known, less the covariance
of the gradient, both over the intercept's posterior.
"""

import math
from typing import TYPE_CHECKING

import numpy as np
import scipy
from numpy.polynomial.hermite_e import hermegauss

from secure_fed.analyses.inference.dominance import held_down
from secure_fed.analyses.inference.likelihood import Derivatives, ModelRows
from secure_fed.analyses.inference.limbs import Floats
from secure_fed.analyses.inference.variances import VarianceDerivatives

if TYPE_CHECKING:
    from secure_fed.analyses.glm.families import Family

NODES = 25
_MOST_STEPS = 200


def _nodes(
    family: "Family", effect: Floats, y: Floats, between: float, dispersion: float
) -> tuple[Floats, Floats]:
    """Return the nodes about the posterior's mode, and the logarithm of each one's part."""
    mode, longest = 0.0, math.inf if family.is_linear else 1.0
    for _ in range(_MOST_STEPS):
        mean, variance = family.moments(effect + mode)
        precision = variance.sum() / dispersion + 1 / between
        step = ((y - mean).sum() / dispersion - mode / between) / precision
        mode += np.clip(step, -longest, longest)
        if not step**2 * precision > 1e-12:
            break
    standard, weights = hermegauss(NODES)
    nodes = mode + standard / np.sqrt(precision)
    values = np.array([family.log_likelihoods(effect + node, y).sum() for node in nodes])
    values = values / dispersion - family.is_linear * len(y) * np.log(2 * np.pi * dispersion) / 2
    prior = -(nodes**2 / between + np.log(2 * np.pi * between * precision)) / 2
    return nodes, values + prior + np.log(weights) + standard**2 / 2


def marginal_derivatives(
    family: "Family", sample: ModelRows, intercept: float, coefficients: Floats, variances: Floats
) -> Derivatives:
    """Differentiate a site's marginal likelihood in the `variances` and in the other parameters."""
    y, rows, count = sample.y, max(1, len(sample.y)), len(variances)
    between, dispersion = variances[0], variances[1] if family.is_linear else 1.0
    effect = intercept + sample.x @ coefficients + sample.offset
    nodes, parts = _nodes(family, effect, y, between, dispersion)
    shares = np.exp(parts - scipy.special.logsumexp(parts))
    # About the site's own means, the rows tell of the coefficients, and the prior of the level.
    level = np.insert(sample.x.sum(0) / rows, 0, 1)
    x = np.insert(sample.x - level[1:], 0, 0, axis=1)
    residuals, weights, gradients, squares = np.zeros(len(y)), np.zeros(len(y)), [], []
    for node, share in zip(nodes, shares, strict=True):
        mean, variance = family.moments(effect + node)
        residuals += share * (y - mean) / dispersion
        weights += share * variance / dispersion
        squares.append((y - mean) @ (y - mean) / dispersion)
        own = [(node**2 / between - 1) / between / 2, (squares[-1] - len(y)) / dispersion / 2]
        gradients.append([*own[:count], *(node / between * level + (y - mean) @ x / dispersion)])
    gradient = shares @ np.array(gradients)
    away = np.array(gradients) - gradient
    hessian = -(away.T * shares @ away)
    hessian[count:, count:] += np.outer(level, level) / between + x.T * weights @ x
    hessian[0, 0] += (shares @ nodes**2 / between - 0.5) / between**2
    hessian[0, count:] += gradient[count] / between * level
    if family.is_linear:
        hessian[1, 1] += (shares @ squares - len(y) / 2) / dispersion**2
        hessian[1, count:] += residuals @ x / dispersion
    if not len(y):
        gradient, hessian = 0 * gradient, 0 * hessian
    expected = np.array([hessian[count, count] ** 2, len(y) / dispersion**2])[:count] / 2
    of_level = residuals + (gradient[count] - residuals.sum()) / rows
    pearson = held_down((residuals**2 / weights)[weights > 0], family.terms.privacy.min_cell)
    return Derivatives(
        float(scipy.special.logsumexp(parts)),
        of_level.sum() * level + residuals @ x,
        hessian[count:, count:],
        np.array([pearson.sum()]),
        weights,
        of_level,
        lambda: np.outer(of_level, level) + residuals[:, None] * x,
        variances=VarianceDerivatives(
            gradient[:count], expected, hessian[:count, :count], hessian[:count, count:]
        ),
    )
