"""Under DP: intervals that include the noise, or none. The noise is seeded here alone."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks import coefficient_coverage, unmasked
from secure_fed.privacy import randomness
from secure_fed.privacy.account import account_for
from secure_fed.runtime.assembly import site_half
from secure_fed.runtime.broadcasts import StepInput, fill_fields
from tests.inference.cohorts import FAMILIES, WARDS, cohort, fit, pooled, prepared
from tests.inference.test_statistics import statistics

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
def test_intervals_cover_the_truth_where_noise_outweighs_the_rows(family):
    rows = 3000 if family == "cox" else 2000  # with fewer events, most intervals are withheld
    given, covered, widths = coefficient_coverage.measure(family, rows, 1.5, studies=60)
    plain = coefficient_coverage.measure(family, rows, np.inf, studies=2)[2]
    assert given.mean() > 0.5
    assert np.average(covered, weights=given) >= 0.93
    assert (widths > 1.25 * plain).all()


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_intervals_cover_the_truth_without_dp(family):
    covered = coefficient_coverage.measure(family, 1200, np.inf, studies=150)[1]
    assert 0.93 <= covered.mean() <= 0.97


def test_what_cannot_be_told_from_noise_gets_no_interval(caplog):
    frame = cohort("binomial", rows=6000)
    frame["twin"] = frame.age
    columns = {"twin": {"range": [20, 90]}, "ward": {"categories": [*WARDS, "attic"]}}
    found = fit("binomial", frame, DP, columns)
    withheld = {term for term, numbers in found.items() if numbers == [None] * 5}
    assert {"age", "twin", "ward=attic"} <= withheld
    assert "ward=west" not in withheld
    assert "No interval is given for 'age'" in caplog.text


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
    site = site_half(plan, "site0", (rows, rows), account_for(tmp_path, plan, "site0"), None)
    for number, value in enumerate([0, 1e300, -1e300, 1e-300], 1):
        for step in (step for step in plan.steps if step.is_due(number)):
            values = {f.name: torch.full(f.shape, value, dtype=torch.float64) for f in step.fields}
            given = StepInput.of(fill_fields(step.fields, values), number, b"", {}, None)
            sent = site.contribute(step.name, given, {})
            assert all(sent[each.name].abs().max() <= each.bound for each in step.sums)


def test_a_fit_survives_noise_that_drowns_it():
    for family in FAMILIES:
        plan, rows = prepared(family, cohort(family, rows=60), {"privacy.epsilon": 0.2})
        found = unmasked.coefficients(plan, rows)[0]
        assert all(error is None for _, error, *_ in found.values())
