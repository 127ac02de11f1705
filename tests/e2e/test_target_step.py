"""What keeps training on the target from doing harm: rare outcomes, and collapse."""

import numpy as np
import pytest
import torch

from secure_fed import Study, load_model, simulate
from secure_fed.app.drafting.draft import draft_study
from secure_fed.learning.collapse import sign_of_collapse
from secure_fed.learning.losses import wanted_mix
from secure_fed.learning.weights import class_sums, memberships, similarity, unit_length
from secure_fed.methods import CoordinatorMethod
from tests import examples
from tests.simulation.recording import metrics_of
from tests.slow import slow_except


@pytest.fixture
def rare_study(tmp_path):
    """One row in twenty is ill."""
    rng, paths = np.random.default_rng(0), [tmp_path / f"{name}.csv" for name in "abcdt"]
    for shift, path in enumerate(paths):
        ill = np.arange(400) % 20 == 0
        x = rng.normal(1.5 * ill[:, None] + 0.05 * shift, 1, (400, 4)).round(2)
        examples.write_csv(path, [[*"wxyz", "ill"], *np.column_stack([x, ill]).tolist()])
    draft_study(paths[:-1], paths[-1], "ill", tmp_path / "study.toml")
    by_range = {
        f"data.columns.{name}.{key}": None for name in "wxyz" for key in ("centre", "scale")
    }
    return Study.load(tmp_path / "study.toml", by_range | {"rounds": 6, "data.prevalence": None})


def share_called_ill(run):
    model = load_model(run)
    return model(model.read(run.parent / "t.csv")).softmax(1)[:, 1].mean().item()


@pytest.mark.slow
def test_the_balance_term_spares_a_rare_outcome_unless_it_pulls_toward_even(rare_study, tmp_path):
    arms = {
        "off": {},
        "kept": {"gala.balance_weight": 1},
        "auto": {"gala.balance_weight": 1, "gala.balance": "auto"},
        "even": {"gala.balance_weight": 1, "gala.balance": "even"},
    }
    for name, keys in arms.items():
        examples.run(rare_study, tmp_path / name, keys | {"method": "gala"})
    off, kept, auto, even = (metrics_of(tmp_path / name) for name in arms)
    assert kept["auc"] > off["auc"] - 0.01
    assert kept["accuracy"] > off["accuracy"] - 0.01
    assert share_called_ill(tmp_path / "kept") == pytest.approx(0.05, abs=0.025)
    assert auto["confusion"] == kept["confusion"]
    assert even["calibration_error"] > 2 * kept["calibration_error"]


def test_only_nearly_even_predictions_are_pulled_toward_even():
    nearly, rare = torch.tensor([[0.4, 0.6]]), torch.tensor([[0.25, 0.75]])
    assert wanted_mix(nearly, "auto").tolist() == wanted_mix(rare, "even").tolist() == [0.5, 0.5]
    assert torch.equal(wanted_mix(rare, "auto"), rare[0])
    assert torch.equal(wanted_mix(nearly, "kept"), nearly[0])


def test_sharpening_makes_the_model_surer_on_the_target(table_study, tmp_path):
    def confidence(sharpen):
        keys = {"method": "gala", "gala.igd_weight": 1, "gala.sharpen": sharpen}
        keys |= {"rounds": 4, "training.target_batch_size": 8}
        examples.run(table_study, tmp_path / str(sharpen), keys)
        model = load_model(tmp_path / str(sharpen))
        return model(model.read(tmp_path / "target.csv")).softmax(1).amax(1).mean().item()

    assert confidence(4) > confidence(1) + 0.01


def test_copa_still_finds_a_rare_outcome(rare_study, tmp_path):
    examples.run(rare_study, tmp_path / "run", {"method": "copa"})
    metrics = metrics_of(tmp_path / "run")
    assert metrics["rounds"][-1]["notes"]["pseudo_labels"] > 200
    assert metrics["balanced_accuracy"] > 0.7


@pytest.mark.parametrize("method", slow_except(["copa", "gala"], "gala"))
def test_a_collapse_is_undone_and_reported(table_study, tmp_path, monkeypatch, capsys, method):
    study = table_study.replace(
        {"method": method, "training.target_learning_rate": 1000, "gala.igd_weight": 1}
        | {"training.target_batch_size": 8, "gala.warmup": 0.5, "rounds": 8}
    )
    guarded = simulate(study, tmp_path / "run").metrics
    assert "target_step_undone" in guarded["rounds"][-1]["notes"]
    assert "the target step was undone" in capsys.readouterr().err
    assert "Target steps that were undone" in (tmp_path / "run/report.html").read_text()
    monkeypatch.setattr(CoordinatorMethod, "_sign_of_ruin", lambda *_: None)
    examples.run(study, tmp_path / "control", {"rounds": 2, "aggregation.max_target_step": 1e9})
    assert guarded["accuracy"] > 0.7 > 0.65 > metrics_of(tmp_path / "control")["accuracy"]


def test_each_sign_of_collapse():
    logits = 3 * torch.randn(300, 5, generator=torch.Generator().manual_seed(0))
    before, favourite = logits.softmax(1), torch.tensor([9.0, 0, 0, 0, 0])
    assert sign_of_collapse(before, (2 * logits).softmax(1)) is None
    assert "few classes" in sign_of_collapse(before, (logits + favourite).softmax(1))
    assert "depend little" in sign_of_collapse(before, (logits / 10).softmax(1))
    assert "not finite" in sign_of_collapse(before, before / 0)


def test_labelled_centroids_show_shuffled_labels_and_stand_in_for_an_absent_class():
    generator = torch.Generator().manual_seed(0)
    y = torch.arange(300) % 3
    features = torch.eye(3)[y] + 0.2 * torch.rand(300, 3, generator=generator)
    p = (8 * features).softmax(1)
    target = unit_length(class_sums(features, p))

    def cosines(labels):
        return similarity(unit_length(class_sums(features, memberships(p, labels))), target)

    assert cosines(y).min() > 0.99
    assert cosines(y[torch.randperm(300, generator=generator)]).max() < 0.85
    assert cosines(y.clamp(max=1))[2] > 0.99
