"""Cohorts and derived cells obey `min_cell`. Each attack wins where the tests are off."""

import numpy as np
import pytest

from benchmarks.unmasked import file_in
from secure_fed import InputError
from tests.expressions.registry import estimates, plan_of, registry, saved, solved


@pytest.fixture(scope="module")
def frame():
    """One patient is 97, and one is 96. Three have a `w` of 0."""
    own = registry()
    own.loc[own.age > 90, "age"] = 90
    own.loc[[5, 6], "age"] = 97, 96
    own.loc[[1, 2, 3], "w"] = 0
    return own


@pytest.fixture(scope="module")
def paths(frame, tmp_path_factory):
    return saved(frame, tmp_path_factory.mktemp("registry"))


def totals(solver):
    table = {tuple(row[:3]): row[3] for row in file_in(solver.results(), "statistics.csv")}
    means = {name: value for (name, key, _), value in table.items() if key == "mean"}
    return [mean * table[name, "count", ""] for name, mean in means.items()]


@pytest.mark.parametrize(
    ("formula", "recover", "message"),
    [
        (
            "~ I(round(w) + 1e-3 * (age == 97) * crp)",
            lambda total: total % 1 * 1e3,
            "a part of 'I.round.* sets apart fewer than 10 patients",
        ),
        (
            "~ I(round(w) + 1e-3 * exp(-40 * (age - 97)^2) * crp)",
            lambda total: total % 1 * 1e3,
            "a part of 'I.round.* fewer than 10 patients",
        ),
        (
            "~ crp + I(crp * pmin(97 - age, 1))",
            lambda first, second: first - second,
            "fewer than 10 patients",
        ),
    ],
)
def test_a_column_that_hides_one_patients_value(frame, paths, formula, recover, message):
    control = solved(plan_of("statistics", formula=formula, privacy={"min_cell": 1}), paths)
    assert recover(*totals(control)) == pytest.approx(frame.crp[5], abs=0.01)
    defended = solved(plan_of("statistics", formula=formula), paths)
    with pytest.raises(InputError, match=message):
        defended.results()
    assert {key.split("/")[0] for key in defended.model} == {"derived"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"where": "age > 100"}, r"the cohort is empty: no patients meet where \(age > 100\)"),
        ({"where": "age > 95"}, "fewer than 10 patients meet where"),
        ({"formula": "status ~ I(age > 95)"}, "fewer than 10 patients have.*out of formula"),
        ({"formula": "status ~ cut(age, [0, 50, 95, 100])"}, r"the category '\(95,100\]'"),
        ({"formula": "status ~ cut(age, [0, 50, 95])"}, "has no level for some patients"),
        ({"formula": "status ~ log(w)"}, r"'log\(w\)' is undefined or infinite"),
        ({"formula": "status ~ exp(age * 5 - 450)"}, "has a value too large beside the rest"),
        ({"formula": "status ~ age + pmin(age, 95)"}, "differ for fewer than 10 patients"),
        ({"formula": "Surv(start - end, status) ~ age", "method": "cox"}, "is a negative time"),
    ],
)
def test_what_is_refused_before_any_exact_sum(paths, keys, message):
    solver = solved(plan_of(**{"formula": "status ~ age"} | keys), paths)
    with pytest.raises(InputError, match=message):
        solver.results()
    assert not solver.opened("cohort")


def test_a_cell_whose_weight_is_one_patients(paths):
    weights = "ifelse(stage == 'III', 1e-9 + exp(age - 97), 1)"
    solver = solved(plan_of(formula="status ~ stage", weights=weights), paths)
    with pytest.raises(InputError, match="fewer than 10 patients"):
        solver.results()
    assert not solver.opened("cohort")


def test_a_table_of_derived_columns_by_another_column(frame, paths):
    formula = "~ I((end - start) / 30) + cut(crp, [0, 7, Inf], labels=['low', 'high']) | sex"
    solver = solved(plan_of("statistics", formula=formula, where="age < 70"), paths)
    table = {tuple(row[:3]): row[3] for row in file_in(solver.results(), "statistics.csv")}
    women = frame.query("age < 70 and sex == 'F'")
    assert table["I((end - start) / 30)", "mean", "sex=F"] == pytest.approx(women.days.mean() / 30)
    name = "cut(crp, [0, 7, Inf], labels=['low', 'high'])"
    assert table[name, "count", "high | sex=F"] == (women.crp > 7).sum()


@pytest.mark.parametrize("method", ["glm", "cox", "statistics"])
@pytest.mark.parametrize("keys", [{}, {"privacy": {"epsilon": 8.0}}, {"weights": "w"}])
def test_a_site_with_nobody_in_the_cohort_adds_nothing(tmp_path, method, keys):
    frame = registry(2000).assign(site=np.arange(2000) % 4)
    frame.loc[frame.site == 3, "sex"] = "M"
    outcome = "Surv(days, status)" if method == "cox" else "status"
    plan = plan_of(
        method,
        formula=f"{outcome} ~ treated + log(crp)",
        where="sex == 'F'",
        sites={f"s{number}": {"rows": 500} for number in range(4)},
        **keys,
    )
    solver = solved(plan, saved(frame, tmp_path))
    if method == "statistics":
        table = {tuple(row[:3]): row[3] for row in file_in(solver.results(), "statistics.csv")}
        expected = np.log(frame.crp[frame.sex == "F"]).mean()
        assert table["log(crp)", "mean", ""] == pytest.approx(expected, abs=0.1)
    else:
        value, error = estimates(solver)["treated"]
        assert value == pytest.approx(-0.3, abs=4 * error)


def test_derived_terms_under_dp_cover_the_exact_fit(tmp_path):
    paths, formula = saved(registry(9000), tmp_path), "status ~ sex / treated + sex:age + log(crp)"
    keys = {"formula": formula, "where": "stage != 'II'", "rows": 3000}
    exact = estimates(solved(plan_of(**keys), paths))
    noised = estimates(solved(plan_of(**keys, privacy={"epsilon": 8.0}), paths))
    for term, (value, error) in noised.items():
        assert value == pytest.approx(exact[term][0], abs=3 * error), term
        assert error < 3 * exact[term][1]
