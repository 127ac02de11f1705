import math

import dp_accounting
import pytest
from opacus.accountants import PRVAccountant

from secure_fed import InputError
from secure_fed.privacy.accounting import compose, plan_privacy
from tests import examples


def googles_epsilon(uses, delta):
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=2e-4)
    for multiplier, rate, count in uses:
        event = dp_accounting.GaussianDpEvent(multiplier)
        accountant.compose(
            event if rate == 1 else dp_accounting.PoissonSampledDpEvent(rate, event), count
        )
    return accountant.get_epsilon(delta)


def test_published_figures():
    assert compose([(1, 0.02, 1000)], 1e-5) == pytest.approx(3.90, rel=0.01)
    assert compose([(1, 0.02, 10)] * 100 + [(5, 1, 1)], 1e-5) == pytest.approx(4.00, rel=0.01)


def test_there_is_a_bound_even_when_prv_gives_none(monkeypatch):
    assert 40 < compose([(0.8, 0.125, 1000)], 1e-5) < 80

    def fail(*_, **__):
        raise RuntimeError

    monkeypatch.setattr(PRVAccountant, "get_epsilon", fail)
    assert 3.90 < compose([(1, 0.02, 1000)], 1e-5) < 4.5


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
def test_the_plan_meets_its_epsilon_and_agrees_with_googles_accountant(
    table_study, method, epsilon, rows
):
    keys = {"method": method, "privacy.epsilon": epsilon, "sites.a.rows": rows}
    plan = plan_privacy(
        table_study.replace(keys | {"rounds": 20, "evaluation.holdout": 0.2})._plan, "a"
    )
    assert 0.98 * epsilon <= plan.epsilon <= epsilon
    uses = [(r.noise_multiplier, r.sampling_rate, r.count) for r in plan.releases]
    assert 0.999 <= plan.epsilon / googles_epsilon(uses, 1e-5) <= 1.02
    assert math.fsum(release.share for release in plan.releases) == pytest.approx(1)


def test_a_site_may_ask_for_less(table_study):
    settings = table_study.replace({"privacy.epsilon": 3, "sites.a.epsilon": 1})._plan
    assert plan_privacy(settings, "a").epsilon <= 1 < plan_privacy(settings, "b").epsilon


def test_what_dp_cannot_cover_is_refused_before_any_data_is_read(image_study, tmp_path):
    (tmp_path / "a.npz").unlink()
    with pytest.raises(InputError, match=r"^no amount of noise.*raise privacy\.epsilon"):
        examples.run(image_study, tmp_path / "run", {"privacy.epsilon": 1e-5})
    with pytest.raises(InputError, match=r"batch statistics.*use group-hbin"):
        image_study.replace({"privacy.epsilon": 1, "model.norm": "batch"})
