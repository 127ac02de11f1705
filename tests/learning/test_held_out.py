"""No sum over held-out rows rests on a small cell, and the scores are still near the true ones."""

import numpy as np
import pytest
import torch

from benchmarks.held_out import Case, draw, errors
from secure_fed import InputError
from secure_fed.clients.policy import Policy
from secure_fed.learning.held_out import Released
from secure_fed.learning.scores import score_rows
from secure_fed.plan.evaluation import RegionTest
from secure_fed.threat_models.held_out import from_metrics, from_sums
from tests.learning.test_scores import made_up
from tests.outcomes import KEYS, HeldOut, entries_of, plan_for

T = torch.from_numpy
FOUR = {"data.classes": list("abcd"), "data.prevalence": None}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def four_classes(rng, rows, gap=1.5, shares=(0.5, 0.3, 0.17, 0.03)):
    y = rng.choice(4, rows, p=shares)
    return T(rng.normal(size=(rows, 4)) + gap * np.eye(4)[y]).softmax(1), T(y)


def entries(plan, p, y):
    """What each row adds to the flat table."""
    line, values = entries_of(plan, p, y)
    return (line[:, :, None] * values[:, None]).flatten(1).double()


@pytest.mark.parametrize("task", ["classification", "four", "multilabel", "survival"])
@pytest.mark.parametrize("least", [4, 10, 25])
def test_every_released_cell_has_enough_patients_from_three_sites(rng, task, least):
    keys = {"privacy.min_cell": least, "data.patient": "who", "sites.d.rows": 1000}
    plan = plan_for("classification", keys | FOUR) if task == "four" else plan_for(task, keys)
    p, y = four_classes(rng, 1500) if task == "four" else made_up(task, rng, 1500)
    patients = T(rng.zipf(1.1, 1500) % 5000)  # some have a hundred rows
    sites = T(rng.choice(4, 5000, p=[0.6, 0.25, 0.1, 0.05]))[patients]
    run = HeldOut(plan, p, y, patients, sites)
    first, added = Released(plan, run.half.carry).merging.first, entries(plan, p, y)
    (sent,) = (total.flatten() for total in run.opened["evaluation_table"].values())
    assert len(sent.nonzero()) > 2
    for cell in sent.nonzero()[:, 0].tolist():
        inside = added[:, first == cell].any(1)
        assert sent[cell] == inside.sum()
        assert len(patients[inside].unique()) >= least
        assert len(sites[inside].unique()) >= 3


@pytest.mark.parametrize("classes", [2, 4])
def test_no_small_count_follows_by_subtraction(rng, classes):
    rebuilt = {1: 0, 10: 0}
    for least in rebuilt:
        plan = plan_for(
            "classification", {"privacy.min_cell": least} | (FOUR if classes > 2 else {})
        )
        for _ in range(2 if least == 1 else 25):
            rows, prevalence = int(rng.choice([60, 150, 400])), rng.uniform(0.1, 0.5)
            p, y, _ = draw(Case(rows=rows, prevalence=prevalence, auc=rng.uniform(0.6, 0.97)), rng)
            p, y = (p, y) if classes == 2 else four_classes(rng, rows, rng.uniform(1, 3))
            run, truth = HeldOut(plan, p, y), entries(plan, p, y).sum(0).view(classes, -1).numpy()
            rebuilt[least] += from_sums(plan, run.half, truth)
            rebuilt[least] += from_metrics(plan, run.scores.as_metrics(), truth)
    assert rebuilt[1] > 20
    assert rebuilt[10] == 0


def test_no_verdict_tells_where_one_row_lies(rng):
    plan, (p, y, sites) = plan_for("classification"), draw(Case(scale=0.3), rng)
    verdicts = []
    for risk in (0.97, 0.9995):
        p[0] = torch.tensor([1 - risk, risk])
        verdicts.append(HeldOut(plan, p, y, sites=sites).opened["evaluation_cells"])
    assert all(verdicts[0][name].equal(verdicts[1][name]) for name in verdicts[0])


@pytest.mark.parametrize("least", [2, 3, 4, 5, 6, 10, 21, 1000])
def test_three_sites_can_pass_a_test_and_two_cannot(least):
    rule = RegionTest.of(plan_for("classification", {"privacy.min_cell": least}))
    assert 2 * rule.cap < rule.least <= 3 * rule.cap
    assert rule.least * rule.unit >= least


@pytest.mark.parametrize(
    "case", [Case(prevalence=0.05), Case(shares=(0.8, 0.15, 0.05)), Case(shift=2.0)], ids=str
)
def test_an_auc_from_500_rows_is_within_two_points(case):
    found = errors(case, 5)["auc"]
    assert len(found) == 5
    assert np.abs(found).max() < 0.02


@pytest.mark.parametrize("task", KEYS)
@pytest.mark.parametrize("lack", ["patients", "sites"])
def test_too_few_held_out_rows_send_nothing_but_tests(rng, task, lack):
    plan, (p, y) = plan_for(task, {"data.patient": "who"}), made_up(task, rng, 300)
    patients = torch.arange(300) % (9 if lack == "patients" else 300)
    run = HeldOut(plan, p, y, patients, patients % (2 if lack == "sites" else 3))
    assert run.opened.keys() <= {"evaluation_cells"}
    assert run.scores.rows == 0
    assert "privacy.min_cell" in run.scores.withheld


@pytest.mark.parametrize("positives", [range(9), range(0, 150, 3)], ids=["few", "at one site"])
def test_a_small_class_leaves_only_the_totals(rng, positives):
    p, y, _ = draw(Case(rows=150, prevalence=1e-9), rng)
    y[list(positives)] = 1
    run = HeldOut(plan := plan_for("classification"), p, y)
    assert "evaluation_table" not in run.opened
    assert (run.scores.auc, run.scores.events, run.scores.confusion) == (None, None, None)
    assert run.scores.accuracy == pytest.approx(score_rows(plan.data, p, y).accuracy)
    assert "one of the outcomes has fewer than 10" in run.scores.withheld


def test_a_label_that_few_rows_lack_is_withheld_and_the_others_are_scored(rng):
    p, y = made_up("multilabel", rng, 900)
    y[:, 1] = y[:, 1].nan_to_num()
    y[:4, 1] = torch.nan
    run = HeldOut(plan_for("multilabel"), p, y)
    assert list(run.scores.by_label) == ["a"]
    assert run.scores.auc == pytest.approx(run.scores.by_label["a"].auc)
    assert not run.opened["evaluation_table"]["score_histograms"].view(2, -1)[1].any()


def test_a_few_labels_that_differ_from_all_the_others_are_not_summed(rng):
    p, y = made_up("regression", rng, 300)
    y[3:] = 0
    assert not HeldOut(plan_for("regression"), p, y).opened


def test_the_known_cells_of_a_confusion_matrix_are_exact(rng):
    plan, (p, y) = (
        plan_for("classification", FOUR),
        four_classes(rng, 900, shares=[0.3] * 3 + [0.1]),
    )
    found, exact = HeldOut(plan, p, y).scores, score_rows(plan.data, p, y)
    cells = np.array(found.partial_confusion, float)
    assert 4 < np.isfinite(cells).sum() < 16
    assert (cells == exact.confusion)[np.isfinite(cells)].all()
    assert found.class_counts == exact.class_counts
    assert found.balanced_accuracy == pytest.approx(exact.balanced_accuracy)


def test_a_sites_policy_holds_for_held_out_rows():
    policy = Policy(steps=["update", "evaluation"])
    policy.check(plan_for("classification"))
    policy.check(plan_for("classification", {"privacy.min_cell": 9, "evaluation.holdout": 0}))
    policy.check(plan_for("classification", {"privacy.min_cell": 9, "privacy.epsilon": 1}))
    with pytest.raises(InputError, match="min_cell of 9, below its min_cell of 10"):
        policy.check(plan_for("classification", {"privacy.min_cell": 9}))
