"""A study that starts from an earlier run's model."""

import hashlib
import shutil

import pytest
import tomlkit
import torch

from secure_fed import InputError, Study, load_model
from secure_fed.app.deployment.enrolment import enrol
from secure_fed.audit.verify import audit
from tests import examples
from tests.simulation.test_adaptation import clouds

STILL = {"rounds": 1, "training.learning_rate": 1e-9}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    study = examples.table_study(folder)
    examples.run(study, folder / "run")
    return study, folder / "run"


def predictions(run, data):
    model = load_model(run)
    return model.predict(model.read(data))


@pytest.mark.parametrize("method", [*examples.METHODS, "fedsgd"])
def test_one_round_at_a_rate_near_zero_gives_the_earlier_predictions(first, tmp_path, method):
    study, run = first
    keys = STILL | {"method": method, "training.target_learning_rate": 1e-9, "model.name": "mlp"}
    examples.run(study, tmp_path / "next", keys | {"model.start_from": str(run), "seed": 5})
    before, after = (predictions(r, run.parent / "target.csv") for r in (run, tmp_path / "next"))
    assert before[:, 1].std() > 0.1  # an untrained model would not pass
    torch.testing.assert_close(after, before, atol=1e-4, rtol=0)
    assert audit(tmp_path / "next").ok


def test_the_digest_pins_the_file_and_not_its_path(first, tmp_path):
    study, run = first
    shutil.copytree(run, tmp_path / "moved")
    here, moved = (study.replace({"model.start_from": str(r)}) for r in (run, tmp_path / "moved"))
    assert here.digest == moved.digest != study.digest
    content = (run / "model.safetensors").read_bytes()
    assert here["model.start.sha256"] == hashlib.sha256(content).hexdigest()
    (tmp_path / "moved/model.safetensors").write_bytes(content[:-1] + b"\0")
    with pytest.raises(InputError, match=r"but model\.start pins"):
        examples.run(moved, tmp_path / "next", {"model.start": {"sha256": "0" * 64}})
    assert not (tmp_path / "next").exists()
    assert moved.replace({}).digest != here.digest


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data.classes": ["yes", "no"]}, r"classes is \['no', 'yes'\] in the model and \['yes'"),
        ({"data.columns.bmi": {"range": [0, 1]}}, "only this study has the column 'bmi'"),
        ({"data.columns.age": {"range": [0, 999]}}, r"age.range is .* and \[0.0, 999.0\] here"),
        ({"model.width": 9}, "model.width is 64 in the model and 9 here"),
        ({"method": "centroids"}, "cannot start from another"),
    ],
)
def test_another_kind_of_model_is_refused_with_the_difference(first, keys, message):
    study, run = first
    with pytest.raises(InputError, match=message):
        study.replace(keys | {"model.start_from": str(run)})


@pytest.mark.parametrize("name", ["absent", "a.csv", "run/coordinator/checkpoint.safetensors", "."])
def test_what_is_no_model_is_refused(first, name):
    study, run = first
    with pytest.raises(InputError):
        study.replace({"model.start_from": str(run.parent / name)})


def test_the_privacy_of_a_line_of_models_adds_up(first, tmp_path):
    study, run = first

    def after(earlier):
        return study.replace({"model.start_from": str(earlier), "privacy.epsilon": 2.0})

    keys = {"method": "fedsgd", "model.name": "mlp", "rounds": 1}
    examples.run(study, tmp_path / "1", keys | {"privacy.epsilon": 8.0})
    examples.run(after(tmp_path / "1"), tmp_path / "2", keys)
    start = after(tmp_path / "2").compiled.plan.model.start
    assert (start.privacy, start.epsilon, start.delta, start.unit) == ("dp", 10, 2e-5, "row")
    assert "The start model had no DP" in " ".join(after(run).compiled.plan.warnings())


def test_a_model_is_labelled_by_its_own_plan_and_not_by_its_folder(first, tmp_path):
    study, without_dp = first
    keys = {"method": "fedsgd", "model.name": "mlp", "rounds": 1, "privacy.epsilon": 1.0}
    examples.run(study, private := tmp_path / "private", keys)
    bare = shutil.copy(private / "model.safetensors", tmp_path)
    pin = study.replace({"model.start_from": str(bare)})["model.start"]
    assert (pin["privacy"], pin["epsilon"], pin["study"]) == ("dp", 1, study.replace(keys).digest)
    shutil.copy(without_dp / "model.safetensors", private)
    planted = study.replace({"model.start_from": str(private)})
    assert (planted["model.start.privacy"], planted["model.start.study"]) == ("none", study.digest)
    for run, lie in (
        (private, {"privacy": "dp", "epsilon": 1.0, "delta": 1e-5, "unit": "row"}),
        (private, {"saw_target": False}),
        (bare, {"epsilon": 0.5}),
        (bare, {"unit": "patient"}),
    ):
        honest = study.replace({"model.start_from": str(run)})
        with pytest.raises(InputError, match="claims more privacy"):
            honest.replace({"model.start": honest["model.start"] | lie})


def test_a_model_adapted_to_a_private_target_is_never_sent_out(tmp_path):
    study, private = clouds({"method": "fedavg", "rounds": 2}), {"target.private": True}
    examples.run(study, tmp_path / "1", private | {"target.adapt": True})
    adapted, signed = tmp_path / "1/model.safetensors", tmp_path / "1/signed-model.safetensors"
    for given in (adapted.parent, adapted, shutil.copy(adapted, tmp_path / "moved.safetensors")):
        for keys in ({}, private):
            with pytest.raises(InputError, match=r"signed-model\.safetensors"):
                study.replace(keys | {"model.start_from": str(given)})
    assert study.replace(private | {"model.start_from": str(signed)})["model.start.study"]


@pytest.mark.parametrize("keys", [{"method": "copa"}, {"method": "fedavg", "target.adapt": True}])
def test_a_private_target_takes_no_model_that_has_learnt_from_a_target(tmp_path, keys):
    study = clouds({"method": "fedavg", "rounds": 1})
    examples.run(study, tmp_path / "1", keys)
    examples.run(study, tmp_path / "2", {"model.start_from": str(tmp_path / "1")})
    for run in "12":  # the second run never read the target, but its start model did
        private = {"target.private": True, "model.start_from": str(tmp_path / run)}
        with pytest.raises(InputError, match="may have learnt from a target"):
            study.replace(private)
        assert study.replace(private | {"target.unseen": True})["model.start.saw_target"]


@pytest.mark.parametrize("spelling", ["[model]\nstart_from = 'run'", "model.start_from = 'run'"])
def test_once_enrolled_a_site_needs_no_copy_of_the_model(first, tmp_path, spelling):
    _, run = first
    keys = tomlkit.parse((run.parent / "study.toml").read_text()).unwrap()
    keys.pop("model", None)
    keys["privacy"]["epsilon"] = 8
    parts = [tomlkit.dumps(keys), spelling][:: 1 if "[" in spelling else -1]
    (path := tmp_path / "study.toml").write_text("\n".join(parts))
    shutil.copytree(run, tmp_path / "run")
    digest = Study.load(path).digest
    assert "Pinned the start model" in enrol(path, [], replace=False)[0]
    shutil.rmtree(tmp_path / "run")
    assert Study.load(path).digest == digest
