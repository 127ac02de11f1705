"""Tests, contrasts and the comparison of sites, against statsmodels on the pooled rows."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from statsmodels.stats.meta_analysis import combine_effects

from benchmarks import unmasked
from secure_fed.analyses.inference.limbs import join
from secure_fed.plan.results import EffectCurves, Section, Table
from secure_fed.runtime.readiness import own_results
from tests.analyses.cohorts import (
    FAMILIES,
    assert_chi_square,
    cohort,
    design,
    files,
    pooled,
    pooled_fit,
    prepared,
)

WARD = ["ward=north", "ward=west"]


def wald(fitted, names):
    values, covariance = fitted.params[names], fitted.covariance.loc[names, names]
    return values @ np.linalg.solve(covariance, values)


@pytest.mark.parametrize("sites", ["fixed", "ignored"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_covariance_the_likelihood_and_the_tests_are_the_pooled_ones(family, sites):
    if (family, sites) == ("cox", "ignored"):
        pytest.skip("cox always has a baseline for each site")
    frame = cohort(family)
    x, found = design(frame), files(family, frame, {"sites": sites} if family != "cox" else {})
    fitted, names = pooled_fit(family, frame, x, sites), list(x)
    errors = np.sqrt(np.diag(expected := fitted.covariance.loc[names, names]))
    difference = (found["covariance"].loc[names, names] - expected) / np.outer(errors, errors)
    assert np.abs(difference.to_numpy()).max() < 0.01
    assert list(found["covariance"]) == list(found["coefficients"].index)
    null, count = (
        pooled_fit(family, frame, x[[]], sites),
        len(fitted.params) + (family == "gaussian"),
    )
    measures = found["fit"].value
    assert measures["log-likelihood"] == pytest.approx(fitted.log_likelihood, abs=0.7)
    assert measures["AIC"] == pytest.approx(2 * (count - fitted.log_likelihood), abs=1.4)
    tests, gain = found["tests"], fitted.log_likelihood - null.log_likelihood
    assert_chi_square(tests.loc["likelihood-ratio"], 2 * gain, 4)
    assert_chi_square(tests.loc["wald"], wald(fitted, names), 4)
    assert_chi_square(tests.loc["wald: ward"], wald(fitted, WARD), 2)
    assert tests.p["wald: age"] == pytest.approx(found["coefficients"].p["age"], rel=1e-6)
    assert ("heterogeneity: age" in tests.index) == (sites == "fixed")


@pytest.mark.parametrize("family", FAMILIES)
def test_cochrans_q_is_that_of_each_sites_own_fit(family):
    frame = cohort(family, rows=800, sites=4)
    frame.loc[frame.site == 0, "age"] *= -1
    tests, own = (
        files(family, frame)["tests"],
        [pooled(family, f) for _, f in frame.groupby("site")],
    )
    for term in design(frame):
        values, errors = np.transpose([each[term] for each in own])
        q = combine_effects(values, errors**2).q
        assert_chi_square(tests.loc[f"heterogeneity: {term}"], q, 3)
    assert tests.p["heterogeneity: age"] < 0.02


def distances(frame):
    solver = unmasked.coordinated(*prepared("gaussian", frame, {"columns": ["age"]}))[0]
    return join(solver.opened("diagnostics")[0]["distances"], frame.site.nunique())[:, 0]


def test_no_sum_compares_two_sites_or_leaves_out_a_few_patients():
    frame = cohort("gaussian", sites=4)
    assert distances(frame).all()
    few = frame[(frame.site > 0) | (frame.groupby("site").cumcount() < 6)]
    assert (distances(few) != 0).tolist() == [True, True, False, False]
    assert distances(few)[0] == pytest.approx(3)
    assert not distances(few[(few.site != 1) | (few.groupby("site").cumcount() < 6)]).any()


def test_the_likelihood_does_not_count_the_few_patients_with_several_events():
    frame = cohort("binomial")
    frame.loc[:2, "y"] = 2
    found = files("poisson", frame)
    assert "fit" not in found
    assert "likelihood-ratio" in found["tests"].index
    assert "AIC" in files("poisson", frame, {"privacy.min_cell": 1})["fit"].index


@pytest.mark.parametrize("family", ["binomial", "cox"])
def test_an_effect_in_a_subgroup_is_that_of_a_model_with_a_term_for_each(family):
    frame = cohort(family, rows=900).assign(treated=lambda f: f.index % 2 * 1.0)
    keys = {"columns": ["treated", "ward"], "interactions": [["treated", "ward"]]}
    found = files(family, frame, keys, {"treated": {"range": [0, 1]}})
    within = {f"in {w}": frame.treated * (frame.ward == w) for w in ("east", "north", "west")}
    expected = pooled(family, frame, design(frame)[WARD].assign(**within))
    assert list(found["subgroups"].subgroup) == ["ward=east", *WARD]
    for name, row in zip(within, found["subgroups"].itertuples(), strict=True):
        value, error = expected[name]
        assert [row.estimate, row.standard_error] == pytest.approx([value, error], abs=0.01 * error)
        assert row.p_interaction == pytest.approx(found["tests"].p["wald: treated:ward"])


def restricted(age):
    cubes = [np.clip(age - knot, 0, None) ** 3 for knot in (40, 55, 70)]
    return pd.DataFrame({"age": age, "bend": (cubes[0] - 2 * cubes[1] + cubes[2]) / 900})


@pytest.mark.parametrize(
    "spline", ["rcs(age, c(40, 55, 70))", "ns(age, knots=55, Boundary.knots=c(40, 70))"]
)
def test_a_splines_curve_and_band_do_not_depend_on_its_basis(spline):
    frame = cohort("gaussian").assign(y=lambda f: f.y + np.abs(f.age - 55) / 20)
    plan, rows = prepared("gaussian", frame, {"formula": f"y ~ {spline}"})
    results = unmasked.run(plan, rows)[0]
    curve, fitted = (
        unmasked.file_in(results, "splines.csv"),
        pooled_fit("gaussian", frame, restricted(frame.age)),
    )
    _, _, at, reference, values, errors, *_ = map(np.array, zip(*curve, strict=True))
    assert abs(reference[0] - frame.age.mean()) <= 1
    changes, names = restricted(at) - restricted(reference), ["age", "bend"]
    expected = np.sqrt((changes @ fitted.covariance.loc[names, names] * changes).sum(axis=1))
    assert np.all(np.abs(values - changes @ fitted.params[names]) <= 0.01 * expected + 1e-9)
    assert errors == pytest.approx(expected.to_numpy(), rel=0.01, abs=1e-9)
    (bent,) = (t for t in unmasked.file_in(results, "tests.csv") if t[0].startswith("non-linear"))
    assert bent[1:3] == (pytest.approx(wald(fitted, ["bend"]), rel=0.01), 1)
    assert sum(isinstance(part, EffectCurves) for part in results) == 1


def test_under_dp_wald_tests_are_given_and_the_rest_is_named():
    plan, rows = prepared("cox", cohort("cox", 6000), {"privacy.epsilon": 5, "curves": ["ward"]})
    results = unmasked.run(plan, rows)[0]
    tests = {name: numbers for name, *numbers in unmasked.file_in(results, "tests.csv")}
    assert set(tests) == {"wald", "wald: age", "wald: platelets", "wald: ward"}
    assert tests["wald: ward"][2] == pytest.approx(stats.chi2.sf(tests["wald: ward"][0], 2))
    text = " ".join(p for part in results if isinstance(part, Section) for p in part.paragraphs)
    assert "Under DP there is no log-likelihood" in text
    assert "log-rank test ties each row" in text
    assert [row[2:] for row in unmasked.file_in(results, "medians.csv")] == [[None, None]] * 4


def test_a_sites_report_has_its_own_estimates_and_says_where_it_has_none():
    frame = cohort("binomial", sites=5)
    frame.loc[(frame.site == 0) & (frame.ward == "north"), "y"] = 0
    frame = frame[(frame.site < 4) | (frame.groupby("site").cumcount() < 3)]
    plan, rows = prepared("binomial", frame)
    published = unmasked.run(plan, rows)[0]
    (table,) = (part for part in own_results(plan, rows[0], published) if isinstance(part, Table))
    here, own = {row[0]: row[1] for row in table.rows}, frame.query("site == 0 and ward != 'north'")
    expected = sm.Logit(own.y, sm.add_constant(design(own).drop(columns="ward=north"))).fit(disp=0)
    assert float(here["ward=west"]) == pytest.approx(np.exp(expected.params["ward=west"]), abs=0.01)
    assert here["ward=north"] == "not given"
    (section,) = own_results(plan, rows[4], published)
    assert "too few patients" in section.paragraphs[0]
