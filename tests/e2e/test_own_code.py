"""A user's own network, Dataset and augmentation."""

import sys

import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

from benchmarks.parties import Deployment
from secure_fed import InputError, Study, load_model, plugins
from secure_fed.data.read import read
from tests import examples
from tests.simulation.recording import metrics_of
from tests.slow import slow_except


class Awkward(nn.Module):
    """With dropout, a frozen layer, a buffer that is not saved, and a call of `view`."""

    def __init__(self):
        super().__init__()
        self.fixed, self.dense = nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, 9)
        self.drop = nn.Dropout(0.1)
        self.register_buffer("gain", torch.ones(6), persistent=False)

    def forward(self, x):
        x = x.view(len(x), -1)
        return self.drop(self.dense(x * self.gain + self.fixed(x)).relu())


class RowsSecond(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(3, 4)

    def forward(self, x):
        return self.dense(x.transpose(0, 1)).mean(0)


class Mixing(nn.Module):
    def forward(self, x):
        return x.flatten(1) - x.flatten(1).mean(0)


def points(seed, count=60):
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(2, (count,), generator=generator)
    return TensorDataset(
        torch.randn(count, 2, 3, generator=generator) + 2 * y[:, None, None] - 1, y
    )


def jitter(row):
    assert row.shape == (2, 3)
    return row.add_(0.1 * torch.randn_like(row))


@pytest.fixture
def study():
    return Study(
        {
            "rounds": 3,
            "data": {"kind": "tensors", "shape": [2, 3], "classes": ["low", "high"]},
            "sites": {name: {"dataset": points(n), "rows": 60} for n, name in enumerate("abc")},
            "target": {"dataset": points(9)},
            "model": {"extractor": Awkward},
            "training": {"strong_view": jitter, "batch_size": 12},
        }
    )


CASES = [
    *({"method": method} for method in examples.METHODS),
    {"model.freeze": "all", "training": {"batch_size": 6}, "target.share": True, "target.rows": 60},
    {"model": {}},
]


@pytest.mark.parametrize("keys", slow_except(CASES, {"method": "copa"}, {"method": "gala"}))
def test_it_learns_and_repeats_whatever_torchs_own_seed(study, tmp_path, keys):
    first = examples.run(study, tmp_path / "run", keys)
    torch.rand(3)
    assert examples.run(study, tmp_path / "again", keys) == first
    assert metrics_of(tmp_path / "run")["accuracy"] > 0.8


def test_under_dp_a_frozen_layer_gets_no_noise(study, tmp_path):
    given = Awkward()
    examples.run(study, tmp_path / "run", {"model.extractor": given, "privacy.epsilon": 8})
    trained = load_model(tmp_path / "run").extractor
    assert torch.equal(trained.fixed.weight, given.fixed.weight)
    assert not torch.equal(trained.dense.weight, given.dense.weight)


def test_another_process_must_be_given_the_extractor(study, tmp_path, monkeypatch):
    examples.run(study, tmp_path / "run")
    monkeypatch.setattr(plugins, "_given", {})
    with pytest.raises(InputError, match=r"python:Awkward.*extractor="):
        load_model(tmp_path / "run")
    with pytest.raises(InputError, match="does not fit this extractor"):
        load_model(tmp_path / "run", extractor=RowsSecond)
    model = load_model(tmp_path / "run", extractor=Awkward)
    assert (model(model.read(points(9))).argmax(1) == points(9).tensors[1]).float().mean() > 0.8


def flat(*layers):
    return nn.Sequential(nn.Flatten(), nn.Linear(6, 4), *layers)


DP = {"privacy.epsilon": 3}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model.extractor": nn.Linear(5, 4)}, r"fails on a batch of shape \(2, 2, 3\)"),
        ({"model.extractor": nn.Linear(3, 4)}, "one vector for each row"),
        ({"model.extractor": nn.Flatten()}, "nothing to train"),
        ({"model.extractor": "os:system"}, "no installed packages offer"),
        ({"model.extractor": flat(nn.BatchNorm1d(4))} | DP, "batch statistics"),
        ({"model.extractor": flat(Mixing())} | DP, "other features in a batch"),
        ({"training.strong_view": lambda row: row[0]}, r"of shape \(3,\)"),
        ({"sites.b.dataset": [(torch.zeros(6), 0)]}, r"site b: .* item 0 has shape \[6\]"),
        ({"sites.b.dataset": [(torch.zeros(2, 3), 2)]}, "item 0 has the label 2"),
        ({"sites.b.dataset": [torch.zeros(2, 3)]}, "item 0 has the label None"),
        ({"sites.b.dataset": [(torch.zeros(2, 3) / 0, 0)]}, "not finite"),
        ({"sites.b.dataset": [{"x": 1}]}, "item 0 has the label None"),
        ({"sites.b.dataset": []}, "is empty"),
    ],
)
def test_what_is_wrong_is_named_before_anything_is_written(study, tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        examples.run(study, tmp_path / "run", keys)
    assert not (tmp_path / "run").exists()


def test_a_datasets_images_read_as_a_files_do(image_study, tmp_path):
    arrays, data = examples.bars(4, (14, 14), True), image_study.compiled.plan.data
    tensors = torch.from_numpy(arrays["x"]).permute(0, 3, 1, 2)

    class Stream(IterableDataset):
        def __iter__(self):
            return zip(map(Image.fromarray, arrays["x"]), map(str, arrays["y"]), strict=True)

    expected = read(tmp_path / "target.npz", data, "required").as_tensors()
    y = torch.from_numpy(arrays["y"])
    for dataset in (Stream(), TensorDataset(tensors, y), TensorDataset(tensors / 255, y)):
        found = read(plugins.name_of(dataset), data, "required").as_tensors()
        assert (found.x.int() - expected.x).abs().max() <= 1
        assert torch.equal(found.y, expected.y)


LAB = """
import pathlib, torch
pathlib.Path(__file__).with_name("imported").touch()

def network():
    return torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.ReLU())
"""


def test_a_site_runs_an_installed_entry_point_only_if_its_policy_allows(
    command, table_study, tmp_path, monkeypatch
):
    installed = tmp_path / "installed"
    (installed / "lab-1.dist-info").mkdir(parents=True)
    (installed / "lab-1.dist-info/METADATA").write_text("Name: lab\nVersion: 1\n")
    points_at = "[secure_fed.plugins]\nlab-net = lab_networks:network\n"
    (installed / "lab-1.dist-info/entry_points.txt").write_text(points_at)
    (installed / "lab_networks.py").write_text(LAB)
    monkeypatch.syspath_prepend(installed)
    deployment = Deployment(tmp_path / "study.toml", {"model.extractor": "lab-net", "rounds": 1})
    digest = deployment.loaded.digest  # the study's author builds the network, to list its tensors
    del sys.modules["lab_networks"]
    (installed / "imported").unlink()

    status, _, err = command(*deployment.arguments("a"), "--approve", digest)
    assert (status, "does not allow model.extractor 'lab-net'" in err) == (2, True)
    status, _, err = command("doctor", "study.toml", "--identity", "a/identity", "--data", "a.csv")
    assert (status, "list it under plugins" in err) == (2, True)
    assert not (installed / "imported").exists()

    (tmp_path / "policy.toml").write_text('plugins = ["lab-net"]\ntraining_without_dp = true')
    for site in deployment.sites:
        deployment.start(site, "--policy", tmp_path / "policy.toml")
    assert set(deployment.run().values()) == {0}
    assert (installed / "imported").exists()
    predict = "predict", deployment.out("a"), "target.csv", "--out", "p.csv"
    assert command(*predict, "--plugin", "lab-net")[0] == 0
    del sys.modules["lab_networks"]
