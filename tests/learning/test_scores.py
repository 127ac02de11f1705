"""Each score against an independent oracle, from rows and from sums; and their intervals."""

import numpy as np
import pytest
import torch
from scipy import special, stats
from sklearn import metrics

from benchmarks.coverage import CASES, coverage
from secure_fed.learning.scores import score_rows
from secure_fed.plan.evaluation import score_table_of
from tests.outcomes import KEYS, entries_of, plan_for, summed_scores

T = torch.from_numpy
DP = {"privacy.epsilon": 1.0}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def two_classes(rng, rows):
    risk = special.expit(rng.normal(-2.5, 1.3, rows)).round(3)
    return T(np.stack([1 - risk, risk], 1)), T(rng.random(rows) < risk).long()


def follow_up(rng, rows):
    score = rng.normal(size=rows)
    times, ends = rng.exponential(np.exp(-score)), rng.uniform(0, 3, rows)
    y = np.stack([np.minimum(times, ends).round(2), times < ends], 1)
    return T(special.expit(score - 1).round(2))[:, None], T(y)


def made_up(task, rng, rows):
    if task == "regression":
        p = rng.normal(size=(rows, 1))
        return T(p), T(p[:, 0] + rng.normal(0.3, 0.8, rows))
    if task == "multilabel":
        (p, y), (q, z) = two_classes(rng, rows), two_classes(rng, rows)
        labels = torch.stack([y, z], 1).double()
        labels[::3, 1] = torch.nan
        return torch.stack([p[:, 1], q[:, 1]], 1), labels
    return two_classes(rng, rows) if task == "classification" else follow_up(rng, rows)


def harrell(risk, y):
    (time, event), risk = y.numpy().T, risk.numpy()[:, 0]
    later = (time[:, None] < time) | ((time[:, None] == time) & (event == 0))
    pairs = later & (event == 1)[:, None]
    return (np.sign(risk[:, None] - risk)[pairs].mean() + 1) / 2


def test_two_classes_match_scikit_learn(rng):
    p, y = two_classes(rng, 3000)
    found, risk = score_rows(plan_for("classification").data, p, y, threshold=0.1), p[:, 1]
    called = risk >= 0.1
    wanted = {
        "auc": metrics.roc_auc_score(y, risk),
        "auprc": metrics.average_precision_score(y, risk),
        "brier": metrics.brier_score_loss(y, risk),
        "sensitivity": metrics.recall_score(y, called),
        "specificity": metrics.recall_score(y, called, pos_label=0),
        "ppv": metrics.precision_score(y, called),
        "npv": metrics.precision_score(y, called, pos_label=0),
        "accuracy": metrics.accuracy_score(y, p.argmax(1)),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, p.argmax(1)),
    }
    assert {name: getattr(found, name) for name in wanted} == pytest.approx(wanted)
    assert all(low < wanted[name] < high for name, (low, high) in found.intervals.items())
    assert found.intervals.keys() == wanted.keys()


def test_the_aucs_variance_is_delongs(rng):
    p, y = two_classes(rng, 3000)
    found = score_rows(plan_for("classification").data, p, y)
    wins = (np.sign((p[y == 1, 1, None] - p[y == 0, 1]).numpy()) + 1) / 2
    variance = sum(side.var(ddof=1) / len(side) for side in (wins.mean(0), wins.mean(1)))
    low, high = special.logit(found.intervals["auc"])
    deviation = (high - low) / (2 * stats.norm.ppf(0.975)) * found.auc * (1 - found.auc)
    assert deviation == pytest.approx(variance**0.5, rel=0.005)


def test_calibration_shows_a_model_that_doubles_the_risk(rng):
    risk = rng.beta(1, 8, 20_000)
    p, y = T(np.stack([1 - risk, risk], 1)), T(rng.random(20_000) < risk / 2).long()
    plan = plan_for("classification")
    for scores in (score_rows(plan.data, p, y), summed_scores(plan, p, y)):
        assert scores.calibration_error == pytest.approx(risk.mean() / 2, abs=0.006)


def test_regression_matches_scikit_learn_even_far_from_zero(rng):
    p, y = (values + 1e9 for values in made_up("regression", rng, 500))
    found = score_rows(plan_for("regression").data, p, y)
    assert found.rmse == pytest.approx(metrics.root_mean_squared_error(y, p))
    assert found.mae == pytest.approx(metrics.mean_absolute_error(y, p))
    assert found.r2 == pytest.approx(metrics.r2_score(y, p))


def test_concordance_is_harrells_with_ties_in_time_and_in_risk(rng):
    risk, y = follow_up(rng, 700)
    found = score_rows(plan_for("survival").data, risk, y)
    assert found.concordance == pytest.approx(harrell(risk, y))
    low, middle, high = (curve[len(curve) // 4][1] for curve in found.risk_groups)
    assert low > middle > high


def test_a_label_is_scored_on_the_rows_that_have_it(rng):
    p, y = made_up("multilabel", rng, 900)
    found, known = score_rows(plan_for("multilabel").data, p, y), ~y[:, 1].isnan()
    each = [
        metrics.roc_auc_score(y[:, 0], p[:, 0]),
        metrics.roc_auc_score(y[known, 1], p[known, 1]),
    ]
    assert [own.auc for own in found.by_label.values()] == pytest.approx(each)
    assert (found.auc, found.by_label["b"].rows) == (pytest.approx(np.mean(each)), 600)


@pytest.mark.parametrize("task", KEYS)
@pytest.mark.parametrize("least", [1, 10])
def test_sums_give_nearly_the_scores_of_the_rows(rng, task, least):
    plan, (p, y) = plan_for(task, {"privacy.min_cell": least}), made_up(task, rng, 4000)
    exact, summed = score_rows(plan.data, p, y), summed_scores(plan, p, y)
    assert summed.intervals.keys() >= set(plan.task.headline)
    assert least > 1 or summed.intervals.keys() | {"brier"} >= exact.intervals.keys()
    for name in summed.intervals:
        low, high = exact.intervals[name]
        assert getattr(summed, name) == pytest.approx(getattr(exact, name), abs=0.01)
        assert np.ptp(summed.intervals[name]) == pytest.approx(high - low, rel=0.45)


@pytest.mark.parametrize("task", KEYS)
def test_copies_of_a_patients_row_do_not_narrow_an_interval(rng, task):
    plan, (p, y) = plan_for(task, {"data.patient": "who"}), made_up(task, rng, 600)
    name, whose = plan.task.headline[-1], T(rng.integers(-(2**63), 2**63, 600))
    copied = [values.repeat_interleave(9, 0) for values in (p, y, whose)]
    width = np.ptp(score_rows(plan.data, p, y).intervals[name])
    assert np.ptp(score_rows(plan.data, *copied).intervals[name]) == pytest.approx(width)
    assert np.ptp(summed_scores(plan, *copied).intervals[name]) == pytest.approx(width, rel=0.45)
    assert np.ptp(score_rows(plan.data, *copied[:2]).intervals[name]) < 0.4 * width


@pytest.mark.parametrize("task", KEYS)
def test_no_row_passes_the_sensitivity_so_dp_clips_none(rng, task):
    plan, (p, y) = plan_for(task, DP), made_up(task, rng, 500)
    wild = 100 if task == "regression" else 1
    left, right = entries_of(plan, -p if wild > 1 else p, y * wild)
    norms = left.double().norm(dim=1) * right.double().norm(dim=1)
    assert float(norms.max()) == pytest.approx(score_table_of(plan).sensitivity)


@pytest.mark.parametrize("task", KEYS)
def test_under_dp_a_score_is_near_with_many_rows_and_has_no_interval_with_few(rng, task):
    plan, (p, y) = plan_for(task, DP), made_up(task, rng, 20_000)
    name = plan.task.headline[-1]
    wanted = getattr(score_rows(plan.data, p, y), name)
    assert getattr(summed_scores(plan, p, y, None, 5, rng), name) == pytest.approx(wanted, abs=0.04)
    for _ in range(20):
        few = summed_scores(plan, p[:30], y[:30], None, 50, rng)
        assert few is None or name not in few.intervals


@pytest.mark.parametrize("task", KEYS)
@pytest.mark.parametrize("rows", [1, 40])
def test_labels_that_do_not_vary_give_no_score(rng, task, rows):
    plan, (p, y) = plan_for(task, {"privacy.min_cell": 1}), made_up(task, rng, rows)
    for scores in (score_rows(plan.data, p, y * 0), summed_scores(plan, p, y * 0)):
        assert (scores.rows, getattr(scores, plan.task.headline[-1])) == (rows, None)


def test_no_hits_still_have_an_interval(rng):
    p, y = two_classes(rng, 300)
    found = score_rows(plan_for("classification").data, p, y, threshold=0.999)
    wanted = stats.binomtest(0, int(y.sum())).proportion_ci()
    assert found.intervals["sensitivity"] == pytest.approx(list(wanted))


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [case for case in CASES if (case.rows, case.prevalence) == (1000, 0.3)],
    ids=str,
)
def test_the_aucs_interval_covers_the_truth(case):
    covered, _, given = coverage(case, 1000)
    assert given > 0.9
    assert 0.93 <= covered <= (1 if case.noise else 0.97)
