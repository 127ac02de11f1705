"""Regressions from a formula, against statsmodels on the pooled rows."""

import numpy as np
import patsy
import pytest
import statsmodels.api as sm

from tests.expressions.registry import assert_equal, estimates, plan_of, registry, saved, solved


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return saved(registry(), tmp_path_factory.mktemp("registry"))


def columns(frame, *terms):
    """Patsy's columns of each term, in this order, under an intercept."""
    table = patsy.dmatrix(" + ".join(terms), frame, return_type="dataframe")
    spans = table.design_info.term_name_slices
    return np.hstack([table.iloc[:, spans[term]] for term in terms])


def glm(frame, y, x, family):
    sites = np.equal.outer(frame.site.to_numpy(), range(3))
    found = sm.GLM(np.asarray(y, float), np.hstack([x, sites]), family).fit()
    return found.params[:-3], found.bse[:-3]


def test_a_logistic_model_of_another_column_with_derived_terms(paths):
    plan = plan_of(
        formula="treated ~ age * C(stage, Treatment('II')) + log(crp) + I(age^2 / 100)",
        where='age >= 30 & (sex == "F" | ph.ecog %in% c(0, 1))',
    )
    frame = registry()
    frame = frame[(frame.age >= 30) & ((frame.sex == "F") | (frame["ph.ecog"] < 2))]
    stage = "C(stage, Treatment('II'))"
    x = columns(frame, "age", stage, "np.log(crp)", "I(age ** 2 / 100)", f"age:{stage}")
    found = estimates(solved(plan, paths))
    assert list(found)[:4] == ["age", "stage=I", "stage=III", "log(crp)"]
    assert_equal(found, *glm(frame, frame.treated, x, sm.families.Binomial()))


def test_a_linear_model_with_a_spline_and_cut_points(paths):
    plan = plan_of(formula="`blood pressure` ~ bs(age, knots=[50, 65]) + cut(crp, [0, 5, 10, Inf])")
    frame = registry().assign(band=lambda own: np.digitize(own.crp, [5, 10], right=True))
    x = columns(frame, "bs(age, knots=[50, 65], lower_bound=18, upper_bound=95)", "C(band)")
    found = estimates(solved(plan, paths))
    assert list(found)[-1] == "cut(crp, [0, 5, 10, Inf])=(10,Inf]"
    assert list(plan.formula.groups.values()) == [[0, 1, 2, 3, 4], [5, 6]]
    assert_equal(found, *glm(frame, frame["blood pressure"], x, sm.families.Gaussian()))


def test_delayed_entry_on_the_scale_of_age(paths):
    plan = plan_of("cox", formula="Surv(age, age + days / 30, status) ~ treated + log(crp)")
    frame = registry()
    leaving, dead = frame.age + frame.days / 30, frame.status == "dead"
    x, entry = columns(frame, "treated", "np.log(crp)"), frame.age + 1e-9
    fit = sm.PHReg(leaving, x, dead, entry, strata=frame.site, ties="efron").fit()
    assert_equal(estimates(solved(plan, paths)), fit.params, fit.bse)
    assert plan.formula.inputs == ["crp", "treated"]


@pytest.mark.parametrize("outcome", ["Surv(days, status)", 'Surv(end - start, status == "dead")'])
def test_a_cox_model_drops_the_category_that_where_rules_out(paths, outcome):
    plan = plan_of("cox", formula=f"{outcome} ~ stage + sex / treated", where='stage != "I"')
    frame = registry().query('stage != "I"')
    x = columns(frame, "stage", "sex", "sex:treated")
    fit = sm.PHReg(frame.days, x, frame.status == "dead", strata=frame.site, ties="efron").fit()
    found = estimates(solved(plan, paths))
    assert list(found) == ["stage=III", "sex=M", "sex=F:treated", "sex=M:treated"]
    assert_equal(found, fit.params, fit.bse)
