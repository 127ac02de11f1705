"""Each site's own intercept: the fit of a dummy for each site, from sums that hide the sites."""

import numpy as np
import pytest
import statsmodels.api as sm

from benchmarks import site_counts, unmasked
from secure_fed import InputError
from secure_fed.analyses.inference import blur
from tests.analyses.cohorts import (
    FAMILIES,
    TREATED,
    assert_same,
    cohort,
    confounded,
    design,
    fit,
    pooled,
    prepared,
)

GLMS = FAMILIES[:3]


@pytest.mark.parametrize("family", GLMS)
def test_the_default_keeps_the_sign_that_one_intercept_reverses(family):
    frame = confounded(family)
    found = fit(family, frame, {}, TREATED)
    assert_same(found, pooled(family, frame, frame[["age", "treated"]]))
    assert found["treated"][3] < 0 < fit(family, frame, {"sites": "ignored"}, TREATED)["treated"][2]


@pytest.mark.parametrize(
    ("family", "same"), [("binomial", 0), ("binomial", 1), ("poisson", 0), ("cox", 0)]
)
def test_a_site_whose_outcomes_are_all_the_same_adds_nothing(family, same, caplog):
    frame = cohort(family, sites=4)
    frame.loc[frame.site == 2, "y"] = same
    assert_same(fit(family, frame), pooled(family, frame[frame.site != 2]))
    assert "At 1 of the sites every outcome is the same" in caplog.text


def test_an_outcome_that_the_site_decides_is_refused():
    with pytest.raises(InputError, match="the same in all rows of each site"):
        fit("binomial", cohort("binomial").assign(y=lambda f: f.site % 2))


@pytest.mark.parametrize("family", GLMS)
def test_many_small_sites_and_a_term_that_varies_at_only_some(family):
    frame = cohort(family, rows=1000, sites=25)
    frame.loc[frame.site % 2 == 0, "ward"] = "east"
    assert_same(fit(family, frame), pooled(family, frame))


@pytest.mark.parametrize("family", GLMS)
def test_the_models_one_intercept_fits_all_rows_with_the_coefficients_held(family):
    frame = cohort(family).assign(y=lambda f: f.y.where((f.site > 0) | (f.index % 2 == 0), 0))
    found, x = fit(family, frame), design(frame)
    kind, held = getattr(sm.families, family.title())(), x @ [found[term][0] for term in x]
    (expected,) = sm.GLM(frame.y, np.ones(len(x)), kind, offset=held).fit().params
    assert found["intercept"][0] == pytest.approx(expected, abs=1e-3)
    error = pooled(family, frame, sites="ignored")["intercept"][1]
    assert found["intercept"][1] == pytest.approx(error, rel=0.15)


def test_a_close_linear_fit_with_many_terms_takes_at_most_12_sums():
    frame, rng = cohort("gaussian", rows=2000), np.random.default_rng(0)
    more = {f"x{number:02}": rng.normal(size=len(frame)) for number in range(60)}
    frame = frame.assign(**more, y=1e-4 * frame.y + frame.age + sum(more.values()))
    found = fit("gaussian", frame, {}, {name: {"range": [-4, 4]} for name in more})
    assert_same(found, pooled("gaussian", frame, design(frame).assign(**more)))


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_the_sites_own_counts_cannot_be_solved_from_the_sums(family, monkeypatch):
    defended = site_counts.attack(family, trials=6)
    assert np.median(defended.candidates) >= 20
    assert defended.solved.sum() <= 1
    for level in ("FINE", "COARSE"):
        monkeypatch.setattr(blur, level, blur.NO_BLUR)
    assert site_counts.attack(family, trials=6).solved.sum() >= 5


def test_no_summand_holds_a_sites_intercept():
    """Two linear studies that differ only in how the outcome's total is spread over the sites."""
    frame = cohort("gaussian")
    frame["age"] -= frame.groupby("site").age.transform("mean")
    shifts = np.array([5, -5, 0]) / frame.site.value_counts().sort_index().to_numpy() * 200
    sums, keys = [], {"columns": ["age"], "privacy.min_cell": 1}
    for rows in (frame, frame.assign(y=frame.y + shifts[frame.site])):
        coordinator = unmasked.coordinated(*prepared("gaussian", rows, keys))[0]
        sums.append(site_counts.joined(coordinator.opened("newton")[0]))
    for name, values in sums[0].items():
        spread = 0.5 * sums[0]["hessian"] ** 0.5 if name == "gradient" else 1e-6
        assert sums[1][name] == pytest.approx(values, rel=0.1, abs=float(np.max(spread))), name
