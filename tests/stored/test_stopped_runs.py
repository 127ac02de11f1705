"""Runs that an earlier release stopped half way: they open, and they do not go on."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import secure_fed
from benchmarks.parties import Deployment
from secure_fed import InputError, Study
from secure_fed.app.status.reading import read_status
from secure_fed.audit.verify import audit
from secure_fed.clients.budget import Budget
from tests import examples

HERE = Path(__file__).parent
STOPPED = {
    "format-1/stopped": "copa",
    "5b35fa4/stopped/copa-after-update": "copa",
    "5b35fa4/stopped/gala-after-centroids": "gala",
    "5b35fa4/stopped/gala-after-update": "gala",
    "07914b3/stopped": "gala",
}


@pytest.fixture(params=STOPPED)
def stopped(request, tmp_path):
    """The run's folder, and its study."""
    run = Path(request.param)
    folder = shutil.copytree(HERE / run.parent, tmp_path / "stored")
    return folder / run.name, Study.load(folder / "study.toml", {"method": STOPPED[request.param]})


def test_it_opens_for_status_and_audit_and_does_not_resume(stopped):
    run, study = stopped
    for folder in (run, run / "sites/a"):
        result = audit(folder)
        assert (result.problem, result.finished) == (None, False)
        assert (read_status(folder).state, read_status(folder).round > 0) == ("stopped", True)
    with pytest.raises(InputError, match="earlier release, which cannot go on; start a new run"):
        secure_fed.simulate(study, run, resume=True, progress=False)


def test_its_last_model_predicts_and_starts_a_new_run(stopped, tmp_path):
    run, study = stopped
    model, checkpoint = secure_fed.load_model(run), run / "coordinator/checkpoint.safetensors"
    stored = load_file(checkpoint)
    assert model.extractor.dense.weight.equal(stored["model/extractor.dense.weight"])
    if "model/target_head" not in stored:
        assert model.head.bias.equal(stored["model/head"][:, -1])
    keys = {"method": "fedavg", "rounds": 1, "training.learning_rate": 1e-9}
    examples.run(study, tmp_path / "next", keys | {"model.start_from": str(run)})
    x = model.read(run.parent / "target.csv")
    after = secure_fed.load_model(tmp_path / "next").predict(x)
    torch.testing.assert_close(after, model.predict(x), atol=1e-4, rtol=0)


def test_a_dropout_keeps_its_cause(tmp_path):
    run = shutil.copytree(HERE / "07914b3/stopped", tmp_path / "run")
    assert [(each.round, each.site) for each in read_status(run).dropouts] == [(1, "d")]


def test_no_party_of_a_deployment_goes_on_and_no_charge_is_lost(tmp_path, command):
    folder = shutil.copytree(HERE / "5b35fa4/stopped", tmp_path / "stored") / "deployed"
    for key in folder.glob("*/identity/private-key.json"):
        key.chmod(0o600)
    deployment = Deployment.existing(folder / "study.toml")
    withdraw = ["withdraw", deployment.out("a"), "--identity", folder / "a/identity"]
    for arguments in (*map(deployment.arguments, ("coordinator", "a")), withdraw):
        status, _, error = command(*arguments)
        assert (status, len(error.splitlines()), "earlier release" in error) == (2, 1, True)
    for party in deployment.parties:
        assert audit(deployment.out(party)).verdict[0] == "Partly checked so far"
        assert read_status(deployment.out(party)).state == "stopped"
    assert [charge.epsilon for charge in Budget(folder / "a/identity/budget.sqlite").charges()] == [
        8
    ]
