"""Runs that commit 5b35fa4 stopped in mid-round go on as that commit would have gone on."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import secure_fed
from benchmarks.parties import Deployment
from secure_fed.app.review.audit import audit
from secure_fed.clients.budget import Budget

STOPPED = Path(__file__).parent / "5b35fa4/stopped"


@pytest.mark.parametrize(
    "name",
    ["copa-after-agreement", "copa-after-update", "gala-after-centroids", "gala-after-update"],
)
def test_a_simulation_resumes_to_the_model_of_its_own_release(tmp_path, name):
    folder = shutil.copytree(STOPPED, tmp_path / "stored")
    study = secure_fed.Study.load(folder / "study.toml", {"method": name.split("-")[0]})
    run = secure_fed.simulate(study, folder / name, resume=True, progress=False)
    found, expected = (
        load_file(p) for p in (run.path / "model.safetensors", f"{run.path}.safetensors")
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert audit(run.path)["problem"] is None


@pytest.fixture
def deployment(tmp_path):
    folder = shutil.copytree(STOPPED, tmp_path / "stored") / "deployed"
    for key in folder.glob("*/identity/private-key.json"):
        key.chmod(0o600)
    return Deployment.existing(folder / "study.toml")


def test_a_deployment_under_dp_resumes_on_its_one_charge(deployment):
    assert set(deployment.run().values()) == {0}
    assert deployment.faults() == []
    assert [step["survivors"] for step in deployment.metrics()["steps"] if step["is_sum"]] == [
        3
    ] * 3
    assert audit(deployment.out("a"))["sites"]["a"]["epsilon"] == pytest.approx(8, rel=0.02)
    assert len(Budget(deployment.folder / "a/identity/budget.sqlite").charges()) == 1


@pytest.mark.parametrize(
    ("party", "file"),
    [
        ("a", "ledger.sqlite"),
        ("a", "state.safetensors"),
        ("a", "privacy-account.json"),
        ("coordinator", "coordinator/checkpoint.safetensors"),
        ("coordinator", "coordinator/transcript.sqlite"),
    ],
)
def test_a_party_that_lost_a_file_exits_before_it_connects(deployment, command, party, file):
    (deployment.out(party) / file).unlink()
    status, _, error = command(*deployment.arguments(party))
    assert (status, len(error.splitlines())) == (2, 1)
    assert f"{file} is missing" in error
