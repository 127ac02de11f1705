"""`glm.sites = "random"`, against a likelihood that is integrated on a fine grid, and MixedLM."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import special, stats
from statsmodels.tools.numdiff import approx_fprime, approx_hess

from secure_fed import InputError
from tests.analyses.cohorts import cohort, design, files, prepared

RANDOM = {"sites": "random"}


def uneven(family, deviation, sites=8, rows=900):
    """The sites differ in size, down to a few rows, and in their outcomes."""
    rng, frame = np.random.default_rng(3), cohort(family, rows)
    shares = np.geomspace(1, 40, sites)
    frame["site"] = np.append(
        range(sites), rng.choice(sites, rows - sites, p=shares / shares.sum())
    )
    effect = deviation * rng.normal(size=sites)[frame.site] + 0.03 * (frame.age - 54)
    effect += 0.5 * (frame.ward == "west")
    draws = {
        "binomial": (rng.logistic(effect) > 0) * 1,
        "gaussian": rng.normal(effect),
        "poisson": rng.poisson(np.exp(effect)),
    }
    return frame.assign(y=draws[family])


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_the_estimates_maximise_the_marginal_likelihood(family):
    frame = uneven(family, 0.7)
    found, x = files(family, frame, RANDOM), design(frame).assign(intercept=1.0)
    own, between = found["coefficients"].loc[list(x)], found["fit"].value["variance between sites"]
    levels, y, scales = (
        np.linspace(-4, 4, 201),
        frame.y.to_numpy()[:, None],
        np.append(own.standard_error, between),
    )
    members = np.eye(8)[frame.site].T

    def log_likelihood(scaled):
        *coefficients, variance = scaled * scales
        predictor = (x.to_numpy() @ coefficients)[:, None] + levels
        each = y * predictor - (
            np.logaddexp(0, predictor)
            if family == "binomial"
            else np.exp(predictor) + special.gammaln(y + 1)
        )
        prior = stats.norm.logpdf(levels, scale=variance**0.5) + np.log(0.04)
        return special.logsumexp(members @ each + prior, 1).sum()

    at = np.append(own.estimate, between) / scales
    covariance = np.linalg.inv(-approx_hess(at, log_likelihood, 0.01))
    step = covariance @ approx_fprime(at, log_likelihood, 0.01, centered=True)
    assert np.abs(step / np.sqrt(np.diag(covariance))).max() < 0.05
    assert np.sqrt(np.diag(covariance))[:-1] == pytest.approx(1, abs=0.05)
    assert found["fit"].value["log-likelihood"] == pytest.approx(log_likelihood(at), abs=0.25)


@pytest.mark.parametrize(("deviation", "unit"), [(0.7, 1), (30, 1e-6), (0.3, 1e6)])
def test_a_linear_model_is_that_of_maximum_likelihood(deviation, unit):
    frame = uneven("gaussian", deviation)
    found = files("gaussian", frame.assign(y=frame.y * unit), RANDOM)
    x = design(frame).assign(intercept=1.0)
    fitted = sm.MixedLM(frame.y, x, frame.site).fit(reml=False, method="powell", ftol=1e-12)
    own, measures = found["coefficients"].loc[list(x)] / unit, found["fit"].value / unit**2
    assert np.abs((own.estimate - fitted.fe_params) / fitted.bse_fe).max() < 0.05
    assert list(own.standard_error) == pytest.approx(list(fitted.bse_fe), rel=0.05)
    assert measures["variance between sites"] == pytest.approx(fitted.cov_re.iloc[0, 0], rel=0.04)
    assert measures["residual variance"] == pytest.approx(fitted.scale, rel=0.003)
    assert (
        measures["variance between sites, low"]
        < deviation**2
        < measures["variance between sites, high"]
    )


@pytest.mark.parametrize("family", ["binomial", "gaussian", "poisson"])
def test_sites_that_are_alike_give_no_variance_and_the_fit_of_one_intercept(family):
    once = cohort(family, 150)
    frame = once.loc[once.index.repeat(6)].assign(site=np.tile(range(6), 150)).reset_index()
    found, one = (files(family, frame, {"sites": sites}) for sites in ("random", "ignored"))
    assert found["fit"].value["variance between sites"] == 0
    away = found["coefficients"].estimate - one["coefficients"].estimate
    assert (away.abs() < 0.05 * one["coefficients"].standard_error).all()


def test_a_column_that_only_tells_kinds_of_site_apart_gets_a_wide_interval():
    frame = uneven("binomial", 0.7, sites=10).assign(teaching=lambda f: f.site % 2 * 1.0)
    frame.loc[frame.site == 0, "age"] = np.nan  # a site with no rows adds nothing
    found, one = (
        files("binomial", frame, {"sites": sites}, {"teaching": {"range": [0, 1]}})["coefficients"]
        for sites in ("random", "ignored")
    )
    assert found.standard_error["teaching"] > 2 * one.standard_error["teaching"]


@pytest.mark.parametrize(
    ("keys", "sites", "message"),
    [
        ({"privacy.epsilon": 1}, 8, "no form under DP"),
        ({"errors": "robust"}, 8, "no robust errors"),
        ({"ridge": 1}, 8, "no ridge penalty"),
        ({}, 3, "solved for each site's own intercept"),
    ],
)
def test_what_random_intercepts_cannot_do_is_refused(keys, sites, message):
    with pytest.raises(InputError, match=message):
        prepared("binomial", cohort("binomial", sites=sites), RANDOM | keys)


def test_sites_without_a_complete_row_do_not_count():
    frame = cohort("binomial", sites=8)
    frame.loc[frame.site > 2, "age"] = np.nan
    with pytest.raises(InputError, match="only 3 sites have rows with every value"):
        files("binomial", frame, RANDOM)
