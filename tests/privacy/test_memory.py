"""A machine that is out of memory under DP stops, and never sends pure noise."""

import pytest
import torch

from benchmarks.parties import Deployment
from secure_fed.clients.budget import Budget
from secure_fed.privacy import trainer


@pytest.fixture(autouse=True)
def full_device(monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(trainer, "gradients_of_batch", fail)


@pytest.mark.parametrize("method", ["fedavg", "fedsgd"])
def test_a_simulation_stops_with_the_fix(command, table_study, tmp_path, method):
    keys = "--set", "privacy.epsilon=3", "--set", f"method={method}"
    status, _, error = command("simulate", "study.toml", "--out", "run", *keys)
    assert (status, "privacy.physical_batch_size" in error.splitlines()[-1]) == (2, True)
    assert not (tmp_path / "run/model.safetensors").exists()


def test_a_site_stops_before_its_budget_is_charged(command, table_study, tmp_path):
    keys = {"privacy.epsilon": 3.0, "rounds": 2, "deployment.join_seconds": 0.2}
    deployment = Deployment(tmp_path / "study.toml", keys)
    status, _, error = command(*deployment.arguments("a"), "--approve", deployment.loaded.digest)
    assert (status, "no memory" in error) == (2, True)
    assert not Budget(tmp_path / "a/identity/budget.sqlite").charges()
