"""Shared noise: what opened sums carry, what is refused, and what `plan` and `audit` say."""

import json
import math
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats

from secure_fed import InputError, Study, simulate
from secure_fed.audit.verify import audit
from secure_fed.clients.policy import Policy
from secure_fed.data.rows import Rows
from secure_fed.plan.declaration import DeclarationError
from secure_fed.privacy.accounting import plan_privacy
from secure_fed.protocols.errors import AttemptFailedError
from secure_fed.reports.plan_summary import as_text, make_plan
from secure_fed.runtime.withheld import Withheld
from secure_fed.threat_models.federation import federation
from secure_fed.threat_models.shared_noise import canaries_under_shared_noise

WIDTH, SITES = 4000, "abcdefg"
SHARED = {"method": "fedsgd", "privacy.epsilon": 1, "privacy.noise": "shared"}


def study(keys=None, rows=100):
    document = {
        "rounds": 3,
        "data": {"kind": "tensors", "shape": [WIDTH], "classes": ["no", "yes"]},
        "sites": {site: {"rows": rows} for site in SITES},
        "evaluation": {"holdout": 0.0},
        "aggregation": {"threshold": 5},
    }
    return Study(document).replace(SHARED | (keys or {}))


def test_every_sum_that_opens_has_its_variance_without_the_colluders_shares():
    plan = study({"privacy.colluders": 2}).compiled.plan
    release, model = plan_privacy(plan, "a")["gradient"], {"head": torch.zeros(2, WIDTH + 1)}
    needed = (release.noise_multiplier * release.sensitivity) ** 2
    blank = Rows(torch.zeros(2, WIDTH), torch.tensor([0, 1]))  # their gradients cancel
    with federation(plan, dict.fromkeys(SITES, blank)) as made:
        for round_, survivors in enumerate((7, 6, 5), 1):
            view = made.secure_sum(model, "gradient", round_, absent=SITES[survivors:])
            left = view.total["gradient"] - sum(made.truth[site]["gradient"] for site in "ab")
            assert left.var() / needed == pytest.approx((survivors - 2) / 3, rel=0.08)
        assert (made.sites["c"]._memory.draft, made.sites["c"]._memory.kept_vector()) == ({}, None)
    with federation(plan, dict.fromkeys(SITES, blank)) as made, pytest.raises(AttemptFailedError):
        made.secure_sum(model, "gradient", absent=SITES[4:])


def test_a_site_far_past_the_bound_still_answers_and_only_the_total_matters():
    plan = study(rows=1).compiled.plan
    (summand,) = plan.main_step.sums
    far = 1000.25 * len(SITES) * summand.bound
    with federation(plan, {}) as made:
        for site, value in zip(SITES, (far, 5 - far, 0, 0, 0, 0, 0), strict=True):
            values = {"gradient": torch.full(summand.shape, value, dtype=torch.float64)}
            rows = Rows(torch.zeros(1, WIDTH), torch.zeros(1).long())
            made.seat(site, rows, instead=lambda *_, values=values: values)
        total = made.secure_sum({"head": torch.zeros(2, WIDTH + 1)}, "gradient").total
    assert total["gradient"].tolist() == pytest.approx([5] * summand.size, abs=1e-3)


@pytest.mark.parametrize(("steps", "low", "high"), [(0.2, 0.3, 1), (4, 0, 1e-13)])
def test_rounding_hides_how_a_total_is_split_once_the_noise_spans_four_steps(steps, low, high):
    edges = np.arange(-60.5, 61)

    def distribution(parts):
        found = np.ones(1)
        for part in parts:
            found = np.convolve(found, np.diff(stats.norm.cdf(edges, part, steps)))
        return found

    apart = np.abs(distribution([2, 0, 0, 0]) - distribution([0.5] * 4)).sum() / 2
    assert low <= apart < high


def test_the_canary_audit_breaks_only_sites_that_add_too_little():
    lab = SimpleNamespace(study=study().compiled.plan, generator=torch.Generator().manual_seed(0))
    (finding,) = canaries_under_shared_noise(lab)
    assert finding.control.score > finding.needed
    assert finding.defended.more["right_guesses"] < 150  # 110 ± 7, and ε = 1 allows 146


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"method": "fedavg"}, "unsound for fedavg.*set privacy.noise to own"),
        ({"method": "copa-dg"}, "unsound for copa-dg"),
        ({"aggregation.backend": "ckks"}, "set aggregation.backend to masked"),
        ({"aggregation.backend": "plain"}, "set aggregation.backend to masked"),
        ({"privacy.colluders": 3}, "give at most 2, or raise aggregation.threshold"),
        ({"sites.a.rows": 10**8}, "too coarse a grid"),
    ],
)
def test_what_would_void_it_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        study(keys).digest  # noqa: B018


def test_a_policy_must_allow_it_and_may_ask_for_more_colluders():
    lenient = partial(Policy, min_threshold=3)
    with pytest.raises(InputError, match="shared_noise = true"):
        lenient().check(study().compiled.plan)
    for policy, keys in (({"min_colluders": 2}, {}), ({}, {"privacy.colluders": 0})):
        with pytest.raises(InputError, match="min_colluders"):
            lenient(shared_noise=True, **policy).check(study(keys).compiled.plan)
    lenient(shared_noise=True, min_colluders=2).check(study({"privacy.colluders": 2}).compiled.plan)
    lenient().check(study({"privacy.noise": "own"}).compiled.plan)


def test_all_sites_use_the_smallest_epsilon_that_any_asks_for():
    plan = study({"sites.c.epsilon": 0.5, "sites.d.rows": 900}).compiled.plan
    assert len({plan_privacy(plan, site) for site in SITES}) == 1
    assert plan_privacy(plan, "a").epsilon == pytest.approx(0.5, rel=0.02)


@pytest.mark.parametrize(
    "send",
    [lambda t: 2 * t, lambda t: t + 0.5, lambda t: t.clamp(max=2), torch.zeros_like],
)
def test_a_method_that_works_on_its_share_is_stopped(send):
    step = study().compiled.plan.main_step
    withheld, total = Withheld("mine"), torch.tensor([[7.5, -1], [3, 9]], dtype=torch.float64)
    withheld.keep("gradient", total)
    assert withheld.fill(step, {"gradient": withheld.stand_in("gradient").T})["gradient"].equal(
        total.T
    )
    withheld.keep("gradient", total)
    with pytest.raises(DeclarationError, match=r"mine.*send it unchanged"):
        withheld.fill(step, {"gradient": send(withheld.stand_in("gradient"))})


def test_plan_audit_and_the_report_give_both_epsilons(table_study, tmp_path):
    shared = table_study.replace(SHARED | {"aggregation.threshold": 4, "evaluation.holdout": 0.2})
    made = make_plan(shared.compiled.plan)
    claimed, alone = made.sites["a"].epsilon, made.sites["a"].epsilon_if_all_collude
    assert claimed == pytest.approx(1, rel=0.02)
    # Three shares make the noise, so one alone is that of a Gaussian mechanism √3 times weaker.
    releases = made.sites["a"].releases
    mu = math.sqrt(3 * sum(r["count"] / r["noise_multiplier"] ** 2 for r in releases))
    delta = stats.norm.cdf(mu / 2 - alone / mu) - math.exp(alone) * stats.norm.cdf(
        -mu / 2 - alone / mu
    )
    assert 0.7e-5 < delta <= 1e-5
    assert f"ε = {alone:.3g} if all other sites collude" in as_text(made)
    simulate(shared, tmp_path / "run")
    left = audit(tmp_path / "run").sites["b"]
    assert (left.epsilon, left.epsilon_if_all_collude) == pytest.approx((claimed, alone), 1e-3)
    assert json.loads((tmp_path / "run/metrics.json").read_text())["noise"] == "shared"
    assert f"collude, <b>ε = {alone:.3g}" in (tmp_path / "run/report.html").read_text()


def test_plan_warns_only_when_the_noise_swamps_the_rows():
    def is_swamped(keys, rows):
        return "swamp" in make_plan(study(keys, rows).compiled.plan).warnings[0]

    assert is_swamped({"privacy.noise": "own"}, 100)
    assert not is_swamped({}, 100)
    assert not is_swamped({"privacy.noise": "own"}, 1000)
