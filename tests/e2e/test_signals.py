"""Signals through the commands, from `init` to `export`."""

import csv
import json
import re
import runpy
import sys

import numpy as np
import pytest
import torch

from benchmarks.parties import Deployment
from benchmarks.studies import DATA
from secure_fed import load_model
from tests import examples
from tests.e2e.test_examples import EXAMPLES, shell
from tests.signals import drafted, windows, write_parties
from tests.simulation.recording import metrics_of


def test_the_short_example(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["signals.py", str(tmp_path / "run")])
    runpy.run_path(str(EXAMPLES / "signals.py"))
    assert metrics_of(tmp_path / "run")["accuracy"] > 0.9


def test_the_commands_with_patients_under_dp(tmp_path, command):
    more = {"patient": np.arange(200) // 2, "id": np.arange(200) + 1000}
    *sites, target = write_parties(tmp_path, lambda own, _: own | more, count=200)
    options = [word for site in sites for word in ("--site", site)]
    assert command("init", *options, "--target", target, "--epsilon", 8)[0] == 0
    assert command("plan", "study.toml", "--html", "plan.html")[0] == 0
    assert "The inputs&#39; scales are 0.7, 0.7, 0.7" in (tmp_path / "plan.html").read_text()
    assert command("simulate", "study.toml", "--out", "run")[0] == 0
    metrics = metrics_of(tmp_path / "run")
    assert (metrics["unit"], metrics["accuracy"] > 0.9) == ("patient", True)
    assert command("audit", "run")[0] == 0
    assert command("predict", "run", target, "--out", "predictions.csv")[0] == 0
    with (tmp_path / "predictions.csv").open() as file:
        assert [row["id"] for row in csv.DictReader(file)] == list(map(str, more["id"]))
    assert command("evaluate", "run", target, "--out", "scored")[0] == 0
    assert metrics_of(tmp_path / "scored")["accuracy"] == metrics["accuracy"]
    for page in (tmp_path / "run/report.html", tmp_path / "scored/report.html"):
        assert "signals from your own data" in page.read_text()
        assert page.stat().st_mode & 0o077 == 0


def test_a_coordinator_without_windows_of_its_own_draws_none(tmp_path, command):
    options = [word for site in write_parties(tmp_path) for word in ("--site", site)]
    assert command("init", *options, "--method", "centroids")[0] == 0
    assert command("simulate", "study.toml", "--out", "run")[0] == 0
    assert "Windows with their predictions" not in (tmp_path / "run/report.html").read_text()


@pytest.mark.slow
def test_gala_and_the_exported_program(tmp_path, command):
    study, _ = drafted(write_parties(tmp_path))
    examples.run(study, tmp_path / "run", {"method": "gala", "rounds": 3, "training.epochs": 2})
    assert metrics_of(tmp_path / "run")["accuracy"] > 0.9
    assert command("export", "run", "--out", "model.pt2")[0] == 0
    notes = {"secure-fed.json": ""}
    program = torch.export.load(tmp_path / "model.pt2", extra_files=notes).module()
    given, x = json.loads(notes["secure-fed.json"]), windows(7)["x"]
    centres, scales = (torch.tensor(given[key])[:, None] for key in ("centres", "scales"))
    found = program((torch.tensor(x) - centres) / scales).softmax(1).double()
    expected = torch.as_tensor(load_model(tmp_path / "run").predict(x))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["signals", "embeddings"])
def test_a_number_is_predicted(tmp_path, command, kind):
    def with_number(own, seed):
        level = np.random.default_rng(seed).uniform(-2, 2, len(own["x"]))
        x = own["x"] + level[:, None, None] * np.array([1, 0, -1])[:, None]
        return {"x": x if kind == "signals" else x.reshape(len(x), -1), "y": 10 * level}

    drafted(write_parties(tmp_path, with_number, count=150), task="regression", kind=kind)
    assert command("simulate", "study.toml", "--out", "run", "--set", "rounds=4")[0] == 0
    assert metrics_of(tmp_path / "run")["r2"] > 0.7


@pytest.mark.slow
def test_a_sweep(tmp_path, command):
    drafted(write_parties(tmp_path))
    options = "--epsilon", 8, "--seeds", 1, "--workers", 1, "--set", "rounds=2"
    keys = "--set", "training.epochs=1"
    assert command("sweep", "study.toml", "--out", "sweep", *options, *keys)[0] == 0
    with (tmp_path / "sweep/results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert {row["method"] for row in rows if row["accuracy"]} == {"copa", "fedavg"}


@pytest.mark.slow
def test_in_a_deployment_each_report_draws_that_partys_windows(tmp_path):
    drafted(write_parties(tmp_path))
    keys = {"rounds": 2, "training.epochs": 2, "evaluation.holdout": 0.3}
    deployment = Deployment(tmp_path / "study.toml", keys)
    assert set(deployment.run(seconds=500).values()) == {0}
    assert deployment.faults() == []
    pages = [(deployment.out(party) / "report.html").read_text() for party in deployment.parties]
    pictures = [re.findall(r'src="([^"]+)" alt="Windows with', page) for page in pages]
    assert [len(own) for own in pictures] == [1] * 4


@pytest.mark.slow
@pytest.mark.skipif(not (DATA / "activity").is_dir(), reason="the activity data is absent")
def test_the_activity_example(tmp_path):
    shell("activity.sh", DATA / "activity", tmp_path)
    assert metrics_of(tmp_path / "run")["accuracy"] > 0.82
    assert len((tmp_path / "predictions.csv").read_text().splitlines()) == 571
