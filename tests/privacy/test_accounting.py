import math
import warnings

import pytest
from opacus.accountants import PRVAccountant
from scipy.stats import norm

from secure_fed import InputError
from secure_fed.privacy.accounting import compose, plan_privacy
from tests import examples


def opacus_epsilon(uses, delta, error):
    """An upper bound, by another method, that is at most twice `error` above the truth."""
    accountant = PRVAccountant()
    accountant.history = uses
    with warnings.catch_warnings(action="ignore"):  # of log(0) at a sampling rate of 1
        return accountant.get_epsilon(delta, eps_error=error)


def test_published_figures():
    assert compose([(1, 0.02, 1000)], 1e-5) == pytest.approx(3.90, rel=0.01)
    assert compose([(1, 0.02, 10)] * 100 + [(5, 1, 1)], 1e-5) == pytest.approx(4.00, rel=0.01)


@pytest.mark.parametrize(("multiplier", "delta"), [(0.5, 1e-5), (4, 1e-5), (200, 1e-6), (4, 1e-14)])
def test_one_gaussian_release_never_costs_more_than_is_reported(multiplier, delta):
    """Its exact δ at any ε is known (Balle and Wang, 2018)."""

    def exact_delta(epsilon):
        half, shift = 1 / (2 * multiplier), epsilon * multiplier
        return norm.cdf(half - shift) - math.exp(epsilon) * norm.cdf(-half - shift)

    epsilon = compose([(multiplier, 1, 1)], delta)
    assert exact_delta(epsilon) <= delta * (1 + 1e-6) < exact_delta(0.9 * epsilon)


def test_a_huge_or_a_tiny_noise_has_a_bound():
    assert 40 < compose([(0.8, 0.125, 1000)], 1e-5) < 80
    assert compose([(1e-3, 0.5, 10**9)], 1e-5) > 10**9
    assert compose([(1e4, 1e-3, 10)], 1e-5) < 1e-3


@pytest.mark.parametrize(
    ("method", "epsilon", "rows"),
    [
        ("gala", 0.1, 300),
        ("copa", 1, 130),
        ("gala", 3, 2000),
        ("fedavg", 8, 40),
        ("copa-dg", 50, 300),
    ],
)
def test_the_plan_meets_its_epsilon_and_agrees_with_opacus(table_study, method, epsilon, rows):
    keys = {"method": method, "privacy.epsilon": epsilon, "sites.a.rows": rows}
    plan = plan_privacy(
        table_study.replace(keys | {"rounds": 20, "evaluation.holdout": 0.2}).compiled.plan, "a"
    )
    assert 0.98 * epsilon <= plan.epsilon <= epsilon
    uses = [(r.noise_multiplier, r.sampling_rate, r.count) for r in plan.releases]
    assert 0.985 <= plan.epsilon / opacus_epsilon(uses, 1e-5, 0.006 * epsilon) <= 1
    assert math.fsum(release.share for release in plan.releases) == pytest.approx(1)


def test_a_site_may_ask_for_less(table_study):
    settings = table_study.replace({"privacy.epsilon": 3, "sites.a.epsilon": 1}).compiled.plan
    assert plan_privacy(settings, "a").epsilon <= 1 < plan_privacy(settings, "b").epsilon


def test_what_dp_cannot_cover_is_refused_before_any_data_is_read(image_study, tmp_path):
    (tmp_path / "a.npz").unlink()
    with pytest.raises(InputError, match=r"^no amount of noise.*raise privacy\.epsilon"):
        examples.run(image_study, tmp_path / "run", {"privacy.epsilon": 1e-5})
    with pytest.raises(InputError, match=r"batch statistics.*use group-hbin"):
        image_study.replace({"privacy.epsilon": 1, "model.norm": "batch"})
