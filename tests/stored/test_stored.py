"""Files as earlier releases wrote them must keep opening. Add a folder; never rewrite one.

The data is made up, and the keys protect nothing.
"""

import csv
import hashlib
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import secure_fed
from secure_fed import InputError, Study
from secure_fed.app.deployment.enrolment import enrol
from secure_fed.app.status.reading import read_status
from secure_fed.audit.verify import audit
from secure_fed.clients.budget import Budget
from secure_fed.clients.identity_store import IdentityStore
from secure_fed.clients.policy import load_policy
from secure_fed.learning.tensor_files import pack, read_tensors
from secure_fed.plan import stored as stored_plan
from secure_fed.plan.steps import Step
from secure_fed.reports.audit import as_text
from secure_fed.study.identities import load_card, load_identity
from secure_fed.upgrade.plans import plan_of_any_format
from tests import examples
from tests.simulation.test_adaptation import clouds

HERE = Path(__file__).parent
RUNS_OF_07914B3 = ("copa", "fedavg-ckks", "fedsgd", "glm", "cox", "statistics", "private-target")
FINISHED = (
    "format-1/finished",
    "5b35fa4/finished-deployment/run",
    "07914b3/deployed/run",
    *(f"07914b3/{name}" for name in RUNS_OF_07914B3),
)


def digest_of_folder(folder):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return [(path, hashlib.sha256(path.read_bytes()).digest()) for path in files]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A copy of all stored files. Reading them must leave every one as it was."""
    folder = shutil.copytree(HERE, tmp_path_factory.mktemp("stored") / "stored")
    for key in folder.rglob("private-key.json"):
        key.chmod(0o600)
    before = digest_of_folder(folder)
    yield folder
    assert set(before) <= set(digest_of_folder(folder))


@pytest.mark.parametrize(
    ("model", "data", "predictions"),
    [
        ("format-1/finished", "format-1/target.csv", "format-1/target"),
        ("format-1/cnn.safetensors", "format-1/images.npz", "format-1/images"),
        ("07914b3/deployed/run", "07914b3/target.csv", "07914b3/deployed"),
        *((f"07914b3/{n}", "07914b3/target.csv", f"07914b3/{n}") for n in RUNS_OF_07914B3[:5]),
    ],
)
def test_a_model_gives_the_same_predictions(stored, model, data, predictions):
    loaded = secure_fed.load_model(stored / model)
    found = loaded.predict(loaded.read(stored / data))
    with (stored / f"{predictions}-predictions.csv").open(newline="") as file:
        expected = [list(map(float, row[-found.shape[1] :])) for row in list(csv.reader(file))[1:]]
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_resnet_that_named_no_pretraining_keeps_its_batch_statistics(tmp_path):
    """Its file is too large to keep, so this one has the notes that such a release wrote."""
    data = {"kind": "images", "classes": ["a", "b"], "image_size": 32, "channels": 3}
    network = {"name": "resnet18", "norm": "hbin", "freeze": "stage3", "hbin_stages": ["stage4"]}
    sites = {name: {"rows": 9} for name in "abc"}
    plan = Study(
        {"data": data, "sites": sites, "model": network | {"statistics": "batch"}}
    ).compiled.plan
    built = secure_fed.learning.model.Model(plan.data, plan.model).eval()
    tensors = {name: value for name, value in built.state_dict().items() if value.ndim}
    notes = {"format": 1, "data": data, "model": network | {"sha256": "0" * 64}}
    (tmp_path / "model.safetensors").write_bytes(pack(tensors, notes))
    loaded, x = secure_fed.load_model(tmp_path), torch.randn(2, 3, 32, 32)
    assert (loaded._network.statistics, loaded._network.pretraining) == ("batch", "timm")
    torch.testing.assert_close(loaded(x), built(x))


@pytest.mark.parametrize("run", FINISHED)
def test_logs_pass_their_own_checks_and_are_never_called_verified(stored, run):
    site = next((stored / run / "sites").iterdir())
    for folder in (stored / run, site):
        result = audit(folder)
        assert (result.problem, result.finished, result.complete) == (None, True, False)
        assert "Verified" not in as_text(result)
        assert "An earlier release wrote this log" in as_text(result)
        assert bool(result.model.signed_by) == run.startswith("07914b3")
    if (site / "state.safetensors").exists():
        assert {read_status(folder).state for folder in (stored / run, site)} == {"finished"}


@pytest.mark.parametrize(
    ("run", "epsilon"),
    [("format-1/finished", 3), ("07914b3/deployed/run", 8), ("07914b3/fedsgd", 4)],
)
def test_a_ledger_gives_the_epsilon_that_it_spent(stored, run, epsilon):
    assert audit(stored / run).sites["a"].epsilon == pytest.approx(epsilon, rel=0.02)


@pytest.mark.parametrize("name", ["5b35fa4/finished-deployment", "07914b3/deployed"])
def test_a_deployment_is_checked_against_the_reviewers_study(stored, name):
    run, study = stored / name / "run", Study.load(stored / name / "study.toml")
    result = audit(run, study=study)
    assert (result.problem, result.verdict[0]) == (None, "Partly checked")
    sites = study.as_written["sites"]
    for keys, key in (
        ({"rounds": 7}, "rounds"),
        ({"privacy.epsilon": 0.5}, "privacy.epsilon"),
        ({"sites.a.card": sites["b"]["card"]}, "sites.a.card"),
        ({"sites.e": {"rows": 5}}, "sites.e.rows"),
        ({"coordinator": {}}, "coordinator.card"),
        ({"format": 2}, "format"),
    ):
        assert key in audit(run, study=study.replace(keys)).problem.partition("differ in")[2]


def what_an_audit_reads(step):
    sums = [[(each.name, each.shape) for each in own] for own in (step.sums, step.group_sums)]
    fields = {(field.name, field.from_target) for field in step.fields}
    releases = [
        (r.name, r.epochs, r.sensitivity and round(r.sensitivity, 9), r.share)
        for r in step.releases
    ]
    return step.name, step.rounds, sums, fields, releases


def test_the_steps_that_no_plan_stored_are_those_that_its_release_ran():
    cases = json.loads((HERE / "07914b3/steps.json").read_text())
    assert {case["study"]["method"] for case in cases} == set(examples.METHODS)
    for case in cases:
        ran, found = stored_plan.read_steps(case, {}), plan_of_any_format(case["study"]).steps
        assert all(isinstance(step, Step) for step in found)
        assert list(map(what_an_audit_reads, found)) == list(map(what_an_audit_reads, ran))


def test_studies_open_with_their_keys_renamed_and_todays_defaults(stored):
    study = Study.load(stored / "07914b3/study.toml")
    assert (study["deployment.phase_seconds"], study["privacy.min_cell"]) == (300, 7)
    assert study["simulation.dropouts"][0]["phase"] == "masked input"
    assert (study["format"], study["aggregation.threshold"]) == (2, 4)
    assert Study.load(stored / "format-1/study.toml")["privacy.epsilon"] == 3
    for case in json.loads((HERE / "5b35fa4/digests.json").read_text()):
        assert Study(case["study"])["aggregation.threshold"] == len(case["study"]["sites"])


def test_todays_format_has_no_earlier_names(stored, tmp_path):
    for name, load in (("study.toml", Study.load), ("policy.toml", load_policy)):
        text = (stored / "07914b3" / name).read_text().replace("format = 1", "format = 2")
        (tmp_path / name).write_text(text)
        with pytest.raises(InputError, match=r"(leg_seconds|releases) is not a key"):
            load(tmp_path / name)


def test_enrolling_brings_a_study_to_todays_format(stored, tmp_path):
    path = Path(shutil.copy(stored / "07914b3/deployed/study.toml", tmp_path))
    digest = Study.load(path).digest
    assert enrol(path, [], replace=False)[-1].endswith(digest)
    assert re.search(r"(?m)^format = 2$", path.read_text())
    assert "phase_seconds = 300" in path.read_text()


@pytest.mark.parametrize(
    ("folder", "caps", "charges"),
    [("format-1/identity", {"ward": (8, 1e-4)}, [3]), ("07914b3/deployed/identity", {}, [8])],
)
def test_an_identity_and_its_budget_open_whole(stored, tmp_path, folder, caps, charges):
    home = shutil.copytree(stored / folder, tmp_path / "identity")
    assert load_identity(home).card.der == load_card(home / "a.card").der
    budget = Budget(home / "budget.sqlite")
    assert (budget.caps(), [charge.epsilon for charge in budget.charges()]) == (caps, charges)
    before = IdentityStore(home / "budget.sqlite").read()
    budget.set_cap("another", 1, 1e-5, may_raise=False)  # which writes today's format
    after = IdentityStore(home / "budget.sqlite").read()
    assert (after.charges, after.runs) == (before.charges, before.runs)
    assert after.caps == caps | {"another": (1, 1e-5)}


def test_an_earlier_record_of_a_run_still_shows_that_its_budget_is_lost(stored, tmp_path):
    home = shutil.copytree(stored / "07914b3/deployed/identity", tmp_path / "identity")
    for path in home.glob("budget*"):
        path.unlink()
    with pytest.raises(InputError, match=r"budget\.sqlite is missing"):
        Budget(home / "budget.sqlite").caps()
    Budget(tmp_path / "other.sqlite").set_cap("heart", 4, 1e-4, may_raise=False)
    shutil.copy(tmp_path / "other.sqlite", home / "budget.sqlite")
    with pytest.raises(InputError, match="lacks the charge"):
        Budget(home / "budget.sqlite").caps()


@pytest.mark.parametrize(("folder", "step"), [("format-1", "agreement"), ("07914b3", "centroids")])
def test_a_policy_opens_and_takes_todays_defaults(stored, folder, step):
    policy = load_policy(stored / folder / "policy.toml")
    assert (policy.steps[0], policy.min_threshold) == (step, 3)
    assert (policy.training_without_dp, policy.backends) == (False, ["masked"])


def test_an_earlier_model_is_pinned_by_the_log_that_records_it(stored, tmp_path):
    study, run = Study.load(stored / "07914b3/study.toml"), stored / "07914b3/deployed/run"

    def pin(given):
        return study.replace({"model.start_from": str(given)})["model.start"]

    for folder in (run, run / "sites/b"):
        assert (pin(folder)["privacy"], pin(folder)["epsilon"]) == ("dp", 8)
    planted = shutil.copytree(run, tmp_path / "planted")
    shutil.copy(stored / "07914b3/copa/model.safetensors", planted)
    assert (pin(planted)["privacy"], pin(planted)["study"]) == ("unknown", None)
    assert (pin(run)["saw_target"], pin(stored / "07914b3/fedavg-ckks")["saw_target"]) == (
        True,
        False,
    )
    shared = study.replace(
        {"model": {"name": "linear", "start_from": str(stored / "07914b3/fedsgd")}}
    )
    metrics = json.loads((stored / "07914b3/fedsgd/metrics.json").read_text())
    assert shared["model.start.epsilon_if_all_collude"] == pytest.approx(
        metrics["epsilon_if_all_collude"], abs=0.011
    )


def test_an_earlier_model_of_a_private_target_is_not_sent_out(stored):
    study, run = (
        clouds({"method": "fedavg", "target.private": True}),
        stored / "07914b3/private-target",
    )
    with pytest.raises(InputError, match="adapted to a private target"):
        study.replace({"model.start_from": str(run)})
    signed = study.replace({"model.start_from": str(run / "signed-model.safetensors")})
    assert signed["model.start.saw_target"] is False


def test_a_later_format_is_refused_by_name(stored, tmp_path):
    card = tmp_path / "a.card"
    text = (stored / "format-1/identity/a.card").read_text()
    card.write_text(text.replace('"format": 1', '"format": 99'))
    tensors, notes = read_tensors(stored / "07914b3/copa/model.safetensors", 1)
    (tmp_path / "model.safetensors").write_bytes(pack(tensors, notes | {"format": 99}))
    for read in (lambda: load_card(card), lambda: secure_fed.load_model(tmp_path)):
        with pytest.raises(InputError, match=r"format 99.*upgrade"):
            read()
