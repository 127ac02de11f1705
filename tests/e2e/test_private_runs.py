"""Whole runs under DP."""

import json
import subprocess
import sys
from itertools import product

import numpy as np
import pytest
import torch

from benchmarks.studies import DATA, HOSPITALS, heart_study
from secure_fed import InputError, load_model, simulate
from secure_fed.app.export import export
from secure_fed.privacy.accounting import compose
from tests import examples
from tests.simulation.recording import entries_of, metrics_of
from tests.slow import slow_except

CASES = [*({"method": method} for method in examples.METHODS), {"target.share": True}]


@pytest.mark.parametrize(
    ("study", "keys"),
    slow_except(
        product(["table_study", "image_study"], CASES),
        *product(["table_study"], CASES),
        ("image_study", {"method": "copa-dg"}),
    ),
    ids=str,
)
def test_the_ledger_adds_up_to_the_reported_epsilon(request, tmp_path, study, keys):
    keys = keys | {
        "privacy.epsilon": 3,
        "evaluation.holdout": 0.25,
        "rounds": 4,
        "privacy.refreshes": 1,
    }
    examples.run(request.getfixturevalue(study), tmp_path / "run", keys)
    metrics = metrics_of(tmp_path / "run")
    assert not any(step["failure"] or step["dropouts"] for step in metrics["steps"])
    uploads = [
        e for e in entries_of(tmp_path / "run/sites/a/ledger.sqlite", "a") if e.kind == "Receipt"
    ]
    last = json.loads(uploads[-1].dp_mechanism)
    uses = [
        (r["noise_multiplier"], r["sampling_rate"], r["count"]) for r in last if r["sensitivity"]
    ]
    assert compose(uses, 1e-5) == metrics["privacy"]["a"]["epsilon"] <= metrics["epsilon"] <= 3
    # Every sum is one that the account knows of, and the rare ones are rare.
    carried = {
        release["step"]: release["rounds"] for release in metrics["privacy"]["a"]["releases"]
    }
    sums = [step["name"] for step in metrics["steps"] if step["is_sum"]]
    assert {name: sums.count(name) for name in sums} == carried
    assert not any("running" in name for name in load_model(tmp_path / "run").state_dict())


def test_one_seed_repeats_a_run_without_dp_and_not_with_it(table_study, tmp_path):
    for epsilon, same in [(float("inf"), True), (3, False)]:
        models = {
            examples.run(table_study, tmp_path / f"{epsilon}{n}", {"privacy.epsilon": epsilon})
            for n in "ab"
        }
        assert (len(models) == 1) == same


def test_bounds_allow_for_the_noise(table_study, tmp_path):
    examples.run(
        table_study, tmp_path / "run", {"privacy.epsilon": 0.05, "aggregation.update_bound": 0.01}
    )
    assert not any(step["dropouts"] for step in metrics_of(tmp_path / "run")["steps"])


def test_the_report_shows_the_budget_and_a_large_delta_is_warned_of(table_study, tmp_path, caplog):
    study = table_study.replace({"privacy.epsilon": 3, "privacy.delta": 0.02, "method": "gala"})
    page = (simulate(study, tmp_path / "run", progress=False).path / "report.html").read_text()
    assert all(text in page for text in ("DP-SGD on the head alone", "throwaway", "outside ε"))
    assert "not below 1/rows for a" in caplog.text


def test_pixels_whose_scale_would_be_fitted_are_refused(image_study, tmp_path):
    arrays = examples.bars(0, (8, 8), False)
    np.savez(tmp_path / "a.npz", x=arrays["x"] / 127.5 - 1, y=arrays["y"])
    with pytest.raises(InputError, match="save the pixels as uint8"):
        examples.run(image_study, tmp_path / "run", {"privacy.epsilon": 3})


@pytest.mark.slow
@pytest.mark.skipif(not (DATA / "heart").is_dir(), reason=f"no heart data in {DATA}")
@pytest.mark.parametrize(("epsilon", "auc"), [(3, 0.77), (1, 0.75)])
@pytest.mark.parametrize("method", ["copa", "gala"])
def test_the_heart_hospitals(tmp_path, method, epsilon, auc):
    found = []
    for target in HOSPITALS:
        study = heart_study(tmp_path / target, target)
        for seed in range(3):
            out = tmp_path / target / str(seed)
            examples.run(study, out, {"method": method, "privacy.epsilon": epsilon, "seed": seed})
            found.append(metrics_of(out)["auc"])
    assert np.mean(found) >= auc


def test_loading_opacus_leaves_the_users_logging_alone():
    script = "import logging, secure_fed.privacy.preflight; print(logging.root.handlers)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_a_model_trained_under_dp_exports_for_any_batch(image_study, tmp_path):
    examples.run(image_study, tmp_path / "run", {"privacy.epsilon": 8, "rounds": 1})
    export(tmp_path / "run", tmp_path / "model.pt2", force=False)
    exported = torch.export.load(tmp_path / "model.pt2").module()
    for rows in (1, 5):
        x = torch.rand(rows, 3, 16, 16)
        torch.testing.assert_close(exported(x), load_model(tmp_path / "run")(x))
