"""Whole runs on frozen features, with uneven classes, a shifted target and no target labels."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from secure_fed import InputError, Study, load_model, simulate
from secure_fed.coordinator.diagnosis import not_learnt
from secure_fed.coordinator.metrics import RunMetrics
from secure_fed.learning.tensor_files import pack
from secure_fed.plan.scores import Scores
from secure_fed.reports.run import summary
from tests import examples
from tests.simulation.recording import metrics_of

WIDTH, CLASSES = 48, ["common", "<b>rare</b>", "rarest"]
COMMON_PART = torch.randn(WIDTH, generator=torch.Generator().manual_seed(0))
STAIN = 3 * torch.eye(WIDTH)[1] + 0.7 * COMMON_PART.roll(1) * (torch.arange(WIDTH) > 2)


def cells(seed, counts=(160, 25, 15), shift=0.0, scale=1.0):
    y = torch.arange(3).repeat_interleave(torch.tensor(counts))
    noise = torch.randn(len(y), WIDTH, generator=torch.Generator().manual_seed(seed))
    x = COMMON_PART + 2 * torch.eye(WIDTH)[y] + 0.7 * noise + shift * STAIN
    return TensorDataset(scale * x, y)


def study_of(keys, scale=1.0):
    document = {
        "method": "fedavg",
        "rounds": 4,
        "data": {"kind": "tensors", "shape": [WIDTH], "classes": CLASSES},
        "sites": {s: {"dataset": cells(n, scale=scale), "rows": 200} for n, s in enumerate("xyz")},
        "target": {"dataset": cells(9, scale=scale)},
        "model": {"extractor": nn.Identity(), "freeze": "all"},
    }
    return Study(document).replace(keys)


def test_rare_classes_are_found_whatever_the_scale_of_the_features(tmp_path):
    studies = {
        "default": study_of({"evaluation.holdout": 0.0}),
        "large": study_of({"evaluation.holdout": 0.0}, 1000),
        "plain": study_of({"training.balance_classes": False}),
    }
    for name, study in studies.items():
        examples.run(study, tmp_path / name)
    default, large, plain = (metrics_of(tmp_path / name) for name in studies)
    assert default["confusion"] == large["confusion"]
    assert default["balanced_accuracy"] > max(0.85, plain["balanced_accuracy"] + 0.08)
    assert summary(RunMetrics.read(tmp_path / "default/metrics.json"))[0].startswith(
        "Balanced accuracy"
    )


def test_the_loss_is_balanced_by_default_only_where_no_risk_is_predicted(table_study):
    assert study_of({})["training.balance_classes"]
    assert not table_study["training.balance_classes"]
    assert not study_of({"privacy.epsilon": 3})["training.balance_classes"]
    with pytest.raises(InputError, match="which DP does not cover"):
        study_of({"privacy.epsilon": 3, "training.balance_classes": True})


@pytest.mark.slow
@pytest.mark.parametrize("method", ["copa", "gala"])
def test_a_shifted_target_gains_and_the_mean_is_summed_only_without_dp(tmp_path, method):
    study = study_of({"method": method, "target.dataset": cells(9, shift=1)})
    examples.run(study, tmp_path)
    metrics = metrics_of(tmp_path)
    before = metrics["rounds"][-1]["notes"]["balanced_accuracy_before_adaptation"]
    assert metrics["balanced_accuracy"] > 0.7 > before + 0.2
    assert [step["name"] for step in metrics["steps"] if step["is_sum"]].count("feature_mean") == 1
    for keys in ({"privacy.epsilon": 3}, {"target.adapt": False}):
        assert "feature_mean" not in [step.name for step in study.replace(keys).compiled.plan.steps]


def test_the_report_shows_a_target_that_has_no_labels(tmp_path):
    x, y = cells(9, shift=1).tensors
    keys = {"target.dataset": TensorDataset(x), "privacy.min_cell": 1}  # for the rarest class
    run = simulate(study_of(keys), tmp_path, progress=False)
    called = load_model(tmp_path)(x).argmax(1)
    notes = [entry["notes"] for entry in run.metrics["rounds"]]
    assert notes[-1]["target_mix"] == pytest.approx(
        (called.bincount(minlength=3) / len(y)).tolist()
    )
    assert notes[-1]["sites_mix"] == pytest.approx([0.8, 0.125, 0.075], abs=0.08)
    assert all(0 < each["estimated_accuracy"] <= 1 for each in notes)
    lines = summary(RunMetrics.read(tmp_path / "metrics.json"))
    assert "Estimated accuracy on the target" in lines[-1]
    page = (tmp_path / "report.html").read_text()
    assert "of the target's rows <b>&lt;b&gt;rare&lt;/b&gt;</b>" in page
    assert page.index("balanced accuracy</div>") < page.index("</b>accuracy</div>")


@pytest.mark.parametrize(
    ("scores", "is_said"),
    [
        (Scores(99, auc=0.48), False),
        (Scores(99, auc=0.48, intervals={"auc": [0.1, 0.95]}), False),
        (Scores(99, auc=0.48, intervals={"auc": [0.4, 0.56]}), True),
        (Scores(99, balanced_accuracy=0.5, confusion=[[95, 0], [4, 0]]), False),
        (Scores(99, r2=-0.2), False),
        (Scores(9, balanced_accuracy=0.3, confusion=[[1] * 3] * 3), False),
        (
            Scores(
                900,
                balanced_accuracy=0.3,
                confusion=[[100] * 3] * 3,
                intervals={"accuracy": [0.25, 0.4]},
            ),
            True,
        ),
    ],
)
def test_noised_scores_must_rule_out_a_good_model(scores, is_said):
    assert bool(not_learnt(study_of({}).compiled.plan, scores, noised=True)) == is_said


def test_a_stored_model_with_a_trained_layer_norm_keeps_its_predictions(tmp_path):
    plan, norm, head = study_of({}).compiled.plan, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    tensors = norm.state_dict(prefix="extractor.norm.") | head.state_dict(prefix="head.")
    data = {"kind": "tensors", "shape": [WIDTH], "classes": CLASSES}
    notes = {"format": 1, "data": data, "model": plan.agreed["model"]}
    (tmp_path / "model.safetensors").write_bytes(pack(tensors, notes))
    x = cells(0).tensors[0]
    found = load_model(tmp_path, extractor=nn.Identity())(x)
    torch.testing.assert_close(found, head(norm(x)), atol=1e-4, rtol=0)
