"""Under DP, `fedsgd` standardises a table's columns from one noised sum."""

import pytest
import torch

from benchmarks import wide_table
from secure_fed import Study
from secure_fed.learning.heads import logits
from secure_fed.methods.fedsgd.columns import Moments
from tests import examples
from tests.simulation.recording import metrics_of

COLUMNS = {
    "age": {"range": [0, 120]},
    "dose": {"range": [0, 900], "centre": 2, "scale": 1},
    "smoker": {"categories": ["no", "yes"]},
    "ward": {"categories": ["a", "b", "c"]},
}


def plan_of(keys=None):
    data = {"kind": "table", "label": "y", "classes": [0, 1], "columns": COLUMNS}
    sites = {name: {"rows": 1000} for name in "abc"}
    study = Study({"method": "fedsgd", "data": data, "sites": sites, "privacy": {"epsilon": 1}})
    return study.replace(keys or {}).compiled.plan


def features(rows=4000):
    age, dose = 0.4 + 0.1 * torch.randn(rows), 0.3 * torch.randn(rows)
    smokes, ward = (torch.rand(rows) < 0.1).long(), torch.randint(3, (rows,))
    return torch.column_stack([age, dose, torch.eye(2)[smokes], torch.eye(3)[ward]])


def test_the_largest_row_just_reaches_the_declared_sensitivity():
    plan = plan_of()
    largest = Moments(plan.data).of_rows(torch.tensor([[-1.0, 898, 0, 1, 0, 0, 1]]))
    (release,), (total,) = plan.steps[0].releases, plan.steps[0].sums
    assert largest[0].shape == total.shape
    assert float(largest.norm()) == pytest.approx(release.sensitivity)


@pytest.mark.parametrize("declared", [2000, 4400])
def test_features_are_centred_and_numbers_made_alike_whatever_rows_are_declared(declared):
    moments, x = Moments(plan_of().data), features()
    standard = moments.estimated(moments.of_rows(x).sum(0), 1.0, declared)
    z, head = standard.features(x), torch.randn(2, 8)
    assert z.mean(0).abs().max() < 0.02
    assert float(z[:, 0].std() / z[:, 1].std()) == pytest.approx(0.5 / 0.3, rel=0.05)
    torch.testing.assert_close(logits(z, standard.standard_head(head)), logits(x, head))
    torch.testing.assert_close(standard.plain_head(standard.standard_head(head)), head)


@pytest.mark.parametrize("noise", [1e2, 1e4, 1e8])
def test_any_noised_sum_gives_a_broadcast_that_sites_accept(noise):
    plan = plan_of()
    moments, fields = Moments(plan.data), plan.main_step.fields[-2:]
    for _ in range(50):
        standard = moments.estimated(noise * torch.randn(10), noise, 100)
        for field, value in zip(fields, (standard.centre, standard.scale), strict=True):
            assert field.low <= value.min() <= value.max() <= field.high
    if noise > 1e4:
        torch.testing.assert_close(standard.centre, moments.assumed().centre)


@pytest.mark.parametrize("keys", [{"privacy.epsilon": float("inf")}, {"model.name": "mlp"}])
def test_no_other_study_releases_the_moments(keys):
    assert "moments" not in [step.name for step in plan_of(keys).steps]


def test_a_run_learns_though_the_sum_of_moments_fails(table_study, tmp_path):
    dropout = {"site": "a", "round": 1, "step": "moments"}
    keys = {"method": "fedsgd", "privacy.epsilon": 8, "simulation.dropouts": [dropout]}
    examples.run(table_study, tmp_path / "run", keys | {"rounds": 6})
    assert metrics_of(tmp_path / "run")["auc"] > 0.85


@pytest.mark.slow
def test_a_wide_table_with_a_rare_outcome_comes_near_pooled_rows(tmp_path):
    pooled, _, ours = wide_table.aucs(tmp_path, seed=1, epsilon=1, rows=4500, sites=3)
    assert ours > pooled - 0.035
