"""Without DP, a fit over sums is the fit on the pooled rows."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

from benchmarks import unmasked
from tests.analyses.cohorts import (
    FAMILIES,
    assert_same,
    cohort,
    design,
    fit,
    pooled,
    prepared,
    with_intercepts,
)

ONE = {"sites": "ignored"}


@pytest.mark.parametrize("family", FAMILIES)
def test_estimates_and_errors_are_the_pooled_ones(family):
    frame = cohort(family)
    assert_same(fit(family, frame), pooled(family, frame))


@pytest.mark.parametrize("family", FAMILIES[:3])
def test_with_sites_ignored_they_are_those_of_one_intercept(family):
    frame = cohort(family)
    assert_same(fit(family, frame, ONE), pooled(family, frame, sites="ignored"), within=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_interactions_references_and_offsets(family):
    frame = cohort(family)
    frame["shift"], frame["years"] = np.sin(frame.index), 1.0 + frame.index % 3
    keys = {"interactions": [["Age", "ward"]], "reference": {"ward": "West"}}
    keys |= {"offset": "shift", "exposure": "years", "columns": ["ward", "age"]}
    columns = {"shift": {"range": [-1, 1]}, "years": {"range": [1, 3]}}
    x = frame[["age"]].copy()
    for ward in ("east", "north"):
        x[f"ward={ward}"] = (frame.ward == ward) * 1.0
        x[f"age:ward={ward}"] = frame.age * x[f"ward={ward}"]
    offset = (frame["shift"] + np.log(frame.years)).to_numpy()
    assert_same(fit(family, frame, keys, columns), pooled(family, frame, x, offset))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("scale", "shift"), [(1e-9, 0), (1e7, 0), (1, 1e9)])
def test_units_and_declared_ranges_do_not_matter(family, scale, shift):
    frame = cohort(family)
    expected = pooled(family, frame)
    expected["age"] = [value / scale for value in expected["age"]]
    found = fit(family, frame.assign(age=frame.age * scale + shift))
    assert_same(found, expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_rows_with_gaps_are_left_out_and_counted(family, caplog):
    frame = cohort(family, sites=4)
    frame.loc[frame.site == 0, "age"] = np.nan  # a whole site
    frame.loc[::7, "ward"] = None
    assert_same(fit(family, frame), pooled(family, complete := frame.dropna()))
    assert f"{600 - len(complete)} of 600 rows were left out" in caplog.text


@pytest.mark.parametrize("sites", ["fixed", "ignored"])
def test_a_linear_model_has_students_intervals_and_p(sites):
    frame = cohort("gaussian", rows=30)
    expected = sm.OLS(frame.y, with_intercepts(design(frame), frame, sites)).fit()
    found = fit("gaussian", frame, {"sites": sites, "privacy.min_cell": 1})
    for term in design(frame):
        _, error, *interval, p = found[term]
        assert interval == pytest.approx([*expected.conf_int().loc[term]], abs=0.01 * error)
        assert p == pytest.approx(expected.pvalues[term], abs=0.003)


@pytest.mark.parametrize("family", FAMILIES[:3])
def test_errors_are_clustered_by_patient(family):
    once = cohort(family)
    frame = pd.concat([once, once[:300]]).rename_axis("patient").reset_index()
    more = {"groups": frame.patient, "use_correction": False}
    expected = pooled(family, frame, cov_type="cluster", cov_kwds=more)
    assert_same(fit(family, frame), expected)


def test_coxs_clustered_errors_are_the_jackknifes():
    frame = cohort("cox", rows=400).assign(
        patient=lambda f: f.index // 2, site=lambda f: f.patient % 3
    )
    x = design(frame)[["age"]]
    plan, rows = prepared("cox", frame, {"columns": ["age"], "repeats": "separate"})
    found = unmasked.coefficients(plan, rows)[0]["age"]
    model = sm.PHReg(frame.months, x, frame.y, strata=frame.site, ties="efron").fit()
    scores = []
    for patient in range(200):
        rest = frame[frame.patient != patient]
        without = sm.PHReg(rest.months, x.loc[rest.index], rest.y, strata=rest.site, ties="efron")
        scores.append(without.score(model.params)[0])
    assert found[1] == pytest.approx(np.linalg.norm(scores) * model.bse[0] ** 2, rel=0.03)


def test_the_ridge_is_on_a_quarter_of_each_declared_range():
    frame = cohort("gaussian")
    x = design(frame).assign(intercept=1.0)
    penalty = 200 * np.diag([70 / 4, 8000 / 4, 0.5, 0.5, 0]) ** 2
    expected = np.linalg.solve(x.T @ x + penalty, x.T @ frame.y)
    found = fit("gaussian", frame, ONE | {"ridge": 200})
    assert [found[term][0] for term in x] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("family", ["binomial", "poisson", "cox"])
@pytest.mark.parametrize("ratio", [0.02, 60, 1000])
def test_a_rare_category_with_a_strong_effect_takes_at_most_12_sums(family, ratio):
    frame, rng = cohort(family, rows=20_000 if family != "cox" else 3000), np.random.default_rng(1)
    frame.loc[(frame.ward == "west") & (frame.index > 300), "ward"] = "east"
    rate = np.where(frame.ward == "west", ratio, 1) * (3 if ratio < 1 else 0.01)
    if family == "cox":
        event = rng.exponential(2 / rate)
        frame = frame.assign(months=event.clip(max=4), y=(event < 4) * 1)
    else:
        frame["y"] = (
            rng.poisson(rate) if family == "poisson" else rng.binomial(1, rate / (1 + rate))
        )
    found = fit(family, frame, {"privacy.min_cell": 1})
    more = {"start_params": [found[term][0] for term in design(frame)]} if family == "cox" else {}
    assert_same(found, pooled(family, frame, **more))


def test_overdispersed_counts_get_a_caution(caplog):
    frame = cohort("poisson")
    fit("poisson", frame)
    assert "too narrow" not in caplog.text
    fit("poisson", frame.assign(y=frame.y * 4))
    assert "too narrow" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES[:3])
def test_a_million_rows(family):
    frame = cohort(family, rows=10**6, sites=17)
    assert_same(fit(family, frame), pooled(family, frame))
