"""The shortcuts that a site takes on many rows give what the plain computation does."""

from fractions import Fraction

import numpy as np
import pytest
import statsmodels.api as sm
from scipy.special import expit
from threadpoolctl import threadpool_info, threadpool_limits

from secure_fed import Study
from secure_fed.analyses.glm.families import family_of
from secure_fed.analyses.inference.cells import ranked
from secure_fed.analyses.inference.census import Census
from secure_fed.analyses.inference.cross_products import cross_products, weighted_centre
from secure_fed.analyses.inference.likelihood import ModelRows
from secure_fed.analyses.inference.limbs import moments
from secure_fed.analyses.inference.own_fit import own_fit
from secure_fed.analyses.inference.patient_sets import PatientSets
from secure_fed.analyses.inference.threads import threads_for
from secure_fed.data.rows import Rows


@pytest.fixture(scope="module")
def logistic():
    columns = {name: {"range": [0, 1]} for name in "ab"}
    data = {"kind": "table", "label": "y", "classes": ["0", "1"], "columns": columns}
    sites = {name: {"rows": 1000} for name in "pqr"}
    return family_of(Study({"method": "glm", "data": data, "sites": sites}).compiled.plan)


@pytest.mark.parametrize("patients", [0, 1, 30, 10**4])
def test_the_patients_in_two_sets_of_rows_are_counted_once(patients):
    rng = np.random.default_rng(0)
    of_row = rng.integers(patients, size=200) if patients else np.arange(200)
    sets = PatientSets(of_row)
    for share in (0, 0.1, 0.7, 1):
        one, other = rng.random((2, 200)) < share
        assert sets.among(one) == len(set(of_row[one]))
        assert sets.count(sets.of(one) & sets.of(other)) == len(set(of_row[one & other]))


@pytest.mark.parametrize("kinds", [2, 50, 10**9])
def test_a_rank_among_many_values_is_exact(kinds):
    values = np.random.default_rng(0).integers(kinds, size=9001) * 1.0
    places = [0, 1, *range(4400, 4600, 7), 8999, 9000]
    assert [ranked(values, place) for place in places] == list(np.sort(values)[places])


def test_the_moments_of_repeated_values_are_exact():
    values, counts = [0.1, -7.3, 1e9 + 0.1, 2.5], [70_001, 3, 9999, 1]
    expected = [
        sum(n * Fraction(v) ** p for v, n in zip(values, counts, strict=True)) for p in range(3)
    ]
    assert moments(np.repeat(values, counts)) == expected


def test_products_are_summed_over_all_pieces_and_a_constant_term_gives_exactly_0():
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.normal(5, 1, 20_001), np.full(20_001, 0.1)])
    residuals, weights = rng.random((2, len(x)))
    gradient, hessian = cross_products(x, weighted_centre(x, weights), residuals, weights)
    plain = np.insert(x - np.average(x, 0, weights), 0, 1, axis=1)
    assert gradient == pytest.approx(residuals @ plain, abs=1e-7)
    assert hessian == pytest.approx(plain.T * weights @ plain, abs=1e-7)
    assert not hessian[2].any()


@pytest.mark.parametrize("spread", [0, 1, 30, 1e4])
def test_a_sites_intercept_is_found_however_far_apart_its_rows_are(logistic, spread):
    rng = np.random.default_rng(0)
    effect, y, w = spread * rng.normal(size=300) + 40, rng.random(300) < 0.02, rng.random(300)
    found = logistic.own_intercept(effect, y * 1.0, w)
    assert w @ expit(found + effect) == pytest.approx(w @ y, rel=1e-8)


@pytest.mark.parametrize("share", [0.5, 0.0005])
def test_a_large_sites_own_fit_is_that_of_all_its_rows(logistic, share):
    rng, rows = np.random.default_rng(0), 51_000
    x = np.column_stack([rng.normal(size=rows), rng.random(rows) < share])
    y = (rng.random(rows) < expit(x @ [1, 0.5] - 1)) * 1.0
    found = own_fit(logistic, ModelRows(x, np.zeros(rows), y, np.ones(rows)), np.arange(rows))
    expected = sm.Logit(y, sm.add_constant(x)).fit(disp=False)
    assert found.values == pytest.approx(expected.params[1:], abs=1e-4)
    assert found.errors == pytest.approx(expected.bse[1:], rel=1e-3)


@pytest.mark.parametrize(("rows", "expected"), [([0, 2999], 2), (range(2900, 3000), 10)])
def test_columns_that_differ_only_in_late_rows_are_counted(logistic, rows, expected):
    x = np.tile(np.arange(3000) % 2, (2, 1)).T * 1.0
    x[rows, 1] = 1 - x[rows, 1]
    answers = Census(logistic, Rows(x, np.arange(3000) // 7 % 2)).first_answers()
    assert answers["twins_patients"] == [expected]


@pytest.mark.parametrize(("terms", "expected"), [(14, 1), (500, 2)])
def test_only_a_narrow_model_is_held_to_one_thread_and_only_for_its_step(terms, expected):
    def threads():
        return min(each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas")

    with threadpool_limits(2, "blas"):
        with threads_for(terms):
            assert threads() == expected
        assert threads() == 2
