"""Under DP: intervals that include the noise, or none. The noise is seeded here alone."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import coefficient_coverage
from secure_fed import InputError
from secure_fed.privacy import randomness
from secure_fed.privacy.account import account_for
from secure_fed.privacy.accounting import plan_privacy
from secure_fed.runtime.assembly import site_half
from secure_fed.runtime.broadcasts import StepInput, fill_fields
from tests.analyses.cohorts import (
    FAMILIES,
    TREATED,
    WARDS,
    cohort,
    confounded,
    fit,
    pooled,
    prepared,
)
from tests.analyses.test_statistics import statistics

DP = {"privacy.epsilon": 3}


@pytest.fixture(autouse=True)
def _seeded_noise(monkeypatch):
    monkeypatch.setattr(randomness, "os", SimpleNamespace(urandom=random.Random(0).randbytes))


@pytest.mark.parametrize("family", FAMILIES)
def test_estimates_are_near_the_pooled_ones_and_errors_a_little_larger(family):
    frame = cohort(family, rows=3000)
    if family == "cox":  # rounding times up would bias a model of their hazards
        frame["months"] -= np.random.default_rng(0).random(len(frame))
    found = fit(family, frame, DP)
    for term, (estimate, error) in pooled(family, frame).items():
        assert error < found[term][1] < 3 * error
        assert found[term][0] == pytest.approx(estimate, abs=3 * found[term][1])


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("epsilon", [np.inf, 3])
def test_intervals_cover_the_truth_where_the_site_confounds_the_treatment(family, epsilon):
    """So few studies catch only a gross fault. `benchmarks.coefficient_coverage` runs more."""
    rows = 12_000 if family == "cox" else 4000  # with fewer, most of its estimates are withheld
    given, covered, _ = coefficient_coverage.measure(family, rows, epsilon, studies=25)
    assert given.mean() > 0.7
    assert np.nansum(covered * given) / given.sum() >= 0.88


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("noise", ["own", "shared"])
def test_each_site_keeps_its_baseline(family, noise):
    frame = confounded(family, rows=3000)
    estimate, error = pooled(family, frame, frame[["age", "treated"]])["treated"]
    found = fit(family, frame, {"privacy.epsilon": 8, "privacy.noise": noise}, TREATED)["treated"]
    assert found[2] < estimate < found[3] < 0
    assert found[1] < 1.6 * error


def test_a_site_with_no_events_does_not_stop_the_fit():
    frame = confounded("binomial", rows=4500).assign(y=lambda f: f.y * (f.site > 0))
    rest = frame[frame.site > 0]
    estimate, error = pooled("binomial", rest, rest[["age", "treated"]])["treated"]
    found = fit("binomial", frame, DP, TREATED)["treated"]
    assert found[:2] == pytest.approx([estimate, error], abs=2 * error)


def test_a_sites_baseline_is_charged_at_its_own_noise_and_is_not_sent():
    keys = DP | {"privacy.noise": "shared"}
    plan, _ = prepared("cox", cohort("cox", sites=5), keys)
    releases = {each.name: each for each in plan_privacy(plan, "site0").releases}
    assert (releases["baseline"].shares, releases["gradient"].shares) == (1, 4)
    assert releases["baseline"].count == plan.rounds
    assert "baseline" not in {each.name for step in plan.steps for each in step.sums}


def test_with_an_interaction_and_rare_categories_intervals_narrow_as_epsilon_grows():
    rng, frame = np.random.default_rng(0), cohort("binomial", rows=39_000)
    frame["ward"] = rng.choice(WARDS, len(frame), p=[0.96, 0.03, 0.01])
    effect = 0.05 * (frame.age - 54) + frame.ward.map({"east": 0, "north": 1.2, "west": 2.5})
    frame["y"] = (rng.logistic(effect - 2.8) > 0) * 1
    keys = {"interactions": [["age", "ward"]]}
    exact = np.array(list(fit("binomial", frame, keys).values()))[1:, :2]
    fits = [fit("binomial", frame, keys | {"privacy.epsilon": each}) for each in (1, 8, 50)]
    estimates, errors = np.array([list(each.values()) for each in fits])[:, 1:, :2].T
    assert (np.abs(estimates - exact[:, :1]) < 3 * errors).all()
    assert (np.diff(errors) < 0).all()
    assert (errors[:, 1] < 1.5 * exact[:, 1]).all()
    assert errors[:, 2] == pytest.approx(exact[:, 1], rel=0.1)


def test_a_fit_that_has_not_converged_gives_no_table():
    frame = cohort("binomial", rows=6000)
    frame["y"] = (np.random.default_rng(0).logistic(0.4 * (frame.age - 54)) > 0) * 1
    with pytest.raises(InputError, match="did not converge in 3 noisy Newton steps"):
        fit("binomial", frame, DP | {"rounds": 3})
    assert fit("binomial", frame, DP)["age"][0] == pytest.approx(0.4, abs=0.05)


def test_what_cannot_be_told_from_noise_gets_no_estimate(caplog):
    frame = cohort("binomial", rows=6000)
    frame["twin"] = frame.age
    columns = {"twin": {"range": [20, 90]}, "ward": {"categories": [*WARDS, "attic"]}}
    found = fit("binomial", frame, DP, columns)
    withheld = {term for term, numbers in found.items() if numbers == [None] * 5}
    assert withheld - {"intercept"} == {"age", "twin", "ward=attic"}
    assert "No estimate is given for 'age'" in caplog.text


def test_what_differs_only_between_sites_gets_no_estimate():
    frame = cohort("binomial", rows=6000).assign(beds=lambda f: 200.0 + 300 * f.site)
    found = fit("binomial", frame, DP, {"beds": {"range": [100, 900]}})
    assert (found["beds"][0], found["age"][0] is None) == (None, False)


def test_copies_of_a_patients_row_add_no_precision():
    once = cohort("gaussian", rows=2000).rename_axis("patient").reset_index()
    copied = once.loc[once.index.repeat(4)]
    errors = [fit("gaussian", frame, {"privacy.epsilon": 10})["age"][1] for frame in (once, copied)]
    assert errors[1] == pytest.approx(errors[0], rel=0.15)


def test_statistics_are_within_their_noise():
    frame = cohort("binomial", rows=6000)
    frame.loc[::10, "age"] = np.nan
    found = statistics("binomial", frame, DP)
    for level, part in {"": frame, "y=1": frame[frame.y == 1]}.items():
        noise = found["age", "mean_noise", level]
        assert 0 < abs(found["age", "mean", level] - part.age.mean()) < 4 * noise < 1
        assert found["age", "sd", level] == pytest.approx(part.age.std(), rel=0.05)
        assert found["age", "median", level] == pytest.approx(part.age.median(), abs=1)
        assert found["age", "missing", level] == pytest.approx(part.age.isna().sum(), abs=90)


def test_statistics_narrow_a_range_that_is_far_too_wide():
    frame = cohort("binomial", rows=3000)
    found = statistics("binomial", frame, DP, {"age": {"range": [0, 1000]}})
    assert 0 <= found["age", "range_low", ""] < 35 < 75 < found["age", "range_high", ""] < 120


@pytest.mark.parametrize(
    ("family", "method"), [("poisson", None), ("cox", None), ("cox", "statistics")]
)
def test_no_broadcast_and_no_row_makes_a_site_fail_or_pass_its_bound(family, method, tmp_path):
    frame = cohort(family, rows=90)
    frame.loc[::7, "age"], frame.loc[::5, "platelets"] = 1e300, np.nan
    plan, (rows, *_) = prepared(family, frame, DP | {"rounds": 4}, method=method)
    site = site_half(plan, "site0", (rows, rows), account_for(plan, "site0"), None)
    memory = {}
    for number, value in enumerate([0, 1e300, -1e300, 1e-300], 1):
        for step in (step for step in plan.steps if step.is_due(number)):
            values = {f.name: np.full(f.shape, value, np.float64) for f in step.fields}
            given = StepInput.of(fill_fields(step.fields, values), number, b"", {}, None)
            sent = site.contribute(step.name, given, memory)
            assert all(abs(sent[each.name]).max() <= each.bound for each in step.sums)


@pytest.mark.parametrize("family", FAMILIES)
def test_noise_that_drowns_a_fit_leaves_no_table(family):
    with pytest.raises(InputError, match=r"larger privacy\.epsilon"):
        fit(family, cohort(family, rows=60), {"privacy.epsilon": 0.2})
