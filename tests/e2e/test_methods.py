"""Whole runs of each method."""

from itertools import product

import numpy as np
import pytest
import torch

from secure_fed import load_model
from tests import examples
from tests.simulation.recording import metrics_of
from tests.slow import slow_except

CASES = [
    *({"method": method} for method in examples.METHODS),
    {"method": "copa", "target.share": True},
    {"method": "gala", "gala.igd": "paper"},
]


@pytest.mark.parametrize(
    ("study", "keys"),
    slow_except(
        product(["table_study", "image_study"], CASES),
        *product(["table_study"], [{"method": "copa"}, {"method": "gala"}]),
    ),
    ids=str,
)
def test_every_back_end_gives_the_same_model_file(request, tmp_path, study, keys):
    study = request.getfixturevalue(study).replace(keys)
    masked = examples.run(study, tmp_path / "masked")
    assert masked == examples.run(study, tmp_path / "plain", {"aggregation.backend": "plain"})
    assert masked == examples.run(study, tmp_path / "ckks", {"aggregation.backend": "ckks"})
    assert masked != examples.run(study, tmp_path / "other", {"seed": 1})
    assert not any(s["failure"] or s["dropouts"] for s in metrics_of(tmp_path / "masked")["steps"])


@pytest.mark.parametrize("method", slow_except(examples.METHODS, "copa", "gala"))
def test_each_method_learns_images_that_differ_between_sites(image_study, tmp_path, method):
    examples.run(image_study, tmp_path / "run", {"method": method, "rounds": 10})
    model, accuracy = load_model(tmp_path / "run"), metrics_of(tmp_path / "run")["accuracy"]
    predicted = model(model.read(tmp_path / "target.npz")).argmax(1).numpy()
    assert np.mean(predicted == np.load(tmp_path / "target.npz")["y"]) == pytest.approx(accuracy)
    assert accuracy > 0.8
    assert all(v.min() > 0 for k, v in model.state_dict().items() if k.endswith("running_var"))


@pytest.mark.parametrize("keys", CASES[2:5], ids=str)
def test_the_targets_labels_do_not_change_the_model(table_study, tmp_path, keys):
    labelled = examples.run(table_study, tmp_path / "labelled", keys)
    examples.write_csv(tmp_path / "target.csv", [row[:-1] for row in examples.table_rows(9)])
    assert examples.run(table_study, tmp_path / "unlabelled", keys) == labelled
    assert metrics_of(tmp_path / "unlabelled")["scored_on"] == "none"
    examples.write_csv(tmp_path / "target.csv", examples.table_rows(8))
    assert examples.run(table_study, tmp_path / "other target", keys) != labelled


def test_scores_come_from_the_best_source_at_hand(table_study, tmp_path):
    examples.write_csv(tmp_path / "test.csv", examples.table_rows(7, count=33))
    for source, rows, keys in [
        ("evaluation set", 33, {"evaluation.path": tmp_path / "test.csv"}),
        ("target labels", 80, {}),
        (
            "held-out rows",
            pytest.approx(80, abs=20),
            {"method": "copa-dg", "target": {}, "evaluation.holdout": 0.25},
        ),
    ]:
        examples.run(table_study, tmp_path / source, keys)
        metrics = metrics_of(tmp_path / source)
        assert (metrics["scored_on"], metrics["scored_rows"]) == (source, rows)
        assert metrics["auc"] > 0.8


def test_a_run_leaves_the_callers_random_state_alone(table_study, tmp_path):
    before = torch.get_rng_state()
    examples.run(table_study, tmp_path / "run")
    load_model(tmp_path / "run")
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("method", examples.METHODS)
def test_cuda(image_study, tmp_path, method):
    examples.run(image_study, tmp_path / "run", {"method": method, "rounds": 6, "device": "cuda"})
    assert metrics_of(tmp_path / "run")["accuracy"] > 0.8
