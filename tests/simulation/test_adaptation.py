"""The adaptation after the last sum, `centroids`, and a private target."""

import hashlib
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from secure_fed import InputError, Study, load_model
from secure_fed.audit.verify import audit
from secure_fed.coordinator.transcript import Transcript
from tests import examples
from tests.simulation.recording import Recording, metrics_of

CLASSES, WIDTH = 4, 400
CENTRES = 0.2 * np.random.default_rng(0).normal(size=(2, CLASSES, WIDTH))


def cloud(seed, counts=(30,) * CLASSES, shift=0.0):
    y = np.repeat(np.arange(CLASSES), counts)
    x = (CENTRES[0] + shift * CENTRES[1])[y] + np.random.default_rng(seed).normal(
        size=(len(y), WIDTH)
    )
    return torch.utils.data.TensorDataset(torch.tensor(x).float(), torch.tensor(y))


def clouds(keys=None, target=None):
    """Three sites, and a target whose classes lie well beside theirs."""
    document = {
        "method": "centroids",
        "data": {"kind": "tensors", "shape": [WIDTH], "classes": list("abcd")},
        "sites": {name: {"dataset": cloud(n), "rows": 120} for n, name in enumerate("xyz")},
        "target": {"dataset": target or cloud(9, shift=1.5)},
        "evaluation": {"holdout": 0.0},
        "model": {"name": "linear"},
    }
    return Study(document).replace(keys or {})


def ending(folder):
    return metrics_of(folder)["rounds"][-1]["notes"]


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"privacy.epsilon": 2, "privacy.noise": "shared"},
        {"method": "fedsgd", "rounds": 4},
        {"method": "copa", "rounds": 2},
        {"method": "gala", "rounds": 2},
        {"method": "fedavg", "rounds": 2, "target.adapt": True},
    ],
)
def test_the_model_that_a_run_leaves_is_adapted(tmp_path, keys):
    target = cloud(9, shift=1.5)
    examples.run(clouds(keys, target), tmp_path)
    accuracy = metrics_of(tmp_path)["accuracy"]
    assert 1 - accuracy <= 0.7 * (1 - ending(tmp_path)["accuracy_before_adaptation"])
    x, y = target.tensors
    assert (load_model(tmp_path)(x).argmax(1) == y).double().mean() == pytest.approx(accuracy)


def test_adaptation_is_on_only_where_it_is_safe_or_asked_for(table_study, tmp_path_factory):
    image_study = examples.image_study(tmp_path_factory.mktemp("images"))
    image_study = image_study.replace({"data.image_size": 32})

    def adapts(study, **keys):
        return study.replace(
            {key.replace("_", "."): v for key, v in keys.items()}
        ).compiled.plan.adapts

    assert not adapts(clouds(), target_adapt=False)
    assert not adapts(clouds(), method="fedavg", privacy_epsilon=1)  # it would leak the target
    assert not adapts(table_study, method="fedsgd")
    assert adapts(table_study, method="fedsgd", target_adapt=True)
    assert not adapts(image_study, method="copa", privacy_epsilon=1)
    assert adapts(image_study, method="copa", model_name="resnet18")
    assert any("leak the target" in w for w in clouds({"method": "gala"}).compiled.plan.warnings())
    assert not any("leak the target" in line for line in clouds().compiled.plan.warnings())


def test_a_tiny_target_is_left_alone_and_the_run_says_so(tmp_path):
    examples.run(clouds(target=cloud(9, (4,) * CLASSES)), tmp_path)
    assert ending(tmp_path)["not_adapted_since"] == "the target has under 20 rows"


def test_centroids_are_the_class_sums_of_unit_rows(tmp_path):
    examples.run(clouds({"target.adapt": False}), tmp_path)
    x, y = map(torch.cat, zip(*(cloud(n).tensors for n in range(3)), strict=True))
    sums = torch.zeros(CLASSES, WIDTH).index_add(0, y, x / x.norm(dim=1, keepdim=True))
    head = load_file(tmp_path / "model.safetensors")["head.weight"]
    torch.testing.assert_close(head / head[0].norm(), sums / sums.norm(dim=1, keepdim=True))


def test_centroids_learn_a_table_with_no_target(table_study, tmp_path):
    document = {key: value for key, value in table_study.as_written.items() if key != "target"}
    keys = {"rounds": 1, "evaluation.holdout": 0.3}
    examples.run(Study(document | {"method": "centroids"}), tmp_path / "run", keys)
    assert metrics_of(tmp_path / "run")["auc"] > 0.85
    assert metrics_of(tmp_path / "run")["accuracy"] > 0.75


def test_centroids_refuse_a_network_that_would_need_training(image_study):
    with pytest.raises(InputError, match="cnn is not frozen; remove"):
        image_study.replace({"method": "centroids", "model.name": "cnn"})


def test_a_run_that_is_resumed_after_adapting_does_not_adapt_twice(tmp_path):
    study = clouds()
    with (
        patch.object(Transcript, "end", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        examples.run(study, tmp_path / "a")
    assert examples.run(study, tmp_path / "a", resume=True) == examples.run(study, tmp_path / "b")


def test_the_transcript_vouches_for_the_adapted_model(tmp_path):
    examples.run(clouds(), tmp_path)
    assert audit(tmp_path).ok
    (tmp_path / "model.safetensors").write_bytes(
        (tmp_path / "signed-model.safetensors").read_bytes()
    )
    assert "model.safetensors is not the model" in audit(tmp_path).problem


def what_the_sites_get(study, folder):
    """Each broadcast's tensors, and the digest of the model that they are asked to sign."""
    tap = Recording()
    examples.run(study, folder, tap=tap)
    told = {
        (key, name): value.tolist()
        for key, given in tap.inputs.items()
        for name, value in (given.model | given.notes).items()
    }
    assert told
    assert all(given.target is None for given in tap.inputs.values())
    found = audit(folder)
    assert found.about_the_target == []
    return told, found.model.sha256


@pytest.mark.parametrize("method", ["centroids", "fedsgd", "copa-dg"])
@pytest.mark.parametrize("private", [True, False])
def test_two_targets_give_the_sites_the_same(tmp_path, method, private):
    keys = {"method": method, "rounds": 2, "evaluation.holdout": 0.2}
    keys |= {"target.private": private, "target.adapt": True}
    targets = {"a": cloud(9, shift=1.5), "b": cloud(8, (60, 5, 0, 20), shift=-1)}
    got = [what_the_sites_get(clouds(keys, t), tmp_path / name) for name, t in targets.items()]
    assert [first == second for first, second in zip(*got, strict=True)] == [True] * 2
    kept = [(tmp_path / name / "model.safetensors").read_bytes() for name in targets]
    assert kept[0] != kept[1]
    assert hashlib.sha256(kept[0]).hexdigest() != got[0][1]
    before = ending(tmp_path / "a")["accuracy_before_adaptation"]
    assert metrics_of(tmp_path / "a")["accuracy"] > before


def test_the_size_of_a_private_target_is_no_part_of_the_study():
    private = clouds({"target.private": True})
    assert private.replace({"target.rows": 70}).digest == private.digest


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"method": "copa"}, "copa broadcasts what it learns .*; use one of copa-dg, .*centroids"),
        ({"method": "gala"}, "gala broadcasts what it learns"),
        ({"target.share": True}, "but it is private; choose one"),
    ],
)
def test_what_would_tell_of_a_private_target_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        clouds({"target.private": True} | keys)
