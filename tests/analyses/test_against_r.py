"""The comparisons with R's `survival` and `lme4`, and the attack on random intercepts."""

import shutil

import numpy as np
import pytest

from benchmarks import against_r, site_intercepts

pytestmark = pytest.mark.slow
needs_r = pytest.mark.skipif(not shutil.which("Rscript"), reason="R is not installed")


@needs_r
@pytest.mark.parametrize("delayed", [False, True])
def test_coxs_tests_are_those_of_r(delayed):
    gaps = against_r.survival_gaps(delayed=delayed)
    exact = ["estimates", "standard errors", "likelihood-ratio", "wald", "log-rank"]
    assert max(gaps[name] for name in exact) < 0.015
    assert gaps["proportional hazards, on R's own scale of time"] < 0.1


@needs_r
def test_random_intercepts_are_those_of_lme4():
    gaps = against_r.random_gaps("binomial", *against_r.herds())
    assert max(gaps["estimates"], gaps["standard errors"], gaps["variance between sites"]) < 0.05


def test_three_sites_own_intercepts_can_be_solved_for_but_not_those_of_six():
    three, six = (np.median(site_intercepts.attack(sites, 5)[0]) for sites in (3, 6))
    assert three < site_intercepts.CLOSE < six
