"""The examples, and the papers' studies on a few made-up images in the published layouts."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.io import savemat

from secure_fed import InputError, Study
from secure_fed.data.read import read
from secure_fed.learning.augment import strong_views_for
from secure_fed.learning.networks import blueprint
from secure_fed.learning.trainer import TrainingJob, new_optimiser
from tests import examples
from tests.simulation.recording import metrics_of

EXAMPLES = Path(__file__).parents[2] / "examples"


def shell(name, *arguments):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path}
    subprocess.run(["sh", EXAMPLES / name, *arguments], env=environment, check=True)


def write_images(folder, classes, count):
    arrays = examples.bars(len(folder.name), (70, 80), True, count=count)
    for number, (image, label) in enumerate(zip(arrays["x"], arrays["y"], strict=True)):
        (folder / classes[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / classes[label] / f"{number}.jpg")


@pytest.mark.slow
def test_hospitals(tmp_path):
    # Another process draws real noise, so the sites have enough rows for it not to decide the AUC.
    sizes = {"a": 600, "b": 600, "c": 600, "target": 80}
    tables = [
        examples.write_csv(tmp_path / f"{name}.csv", examples.table_rows(seed, rows))
        for seed, (name, rows) in enumerate(sizes.items())
    ]
    shell("hospitals.sh", *tables, "outcome", tmp_path / "out")
    assert metrics_of(tmp_path / "out/run")["auc"] > 0.9
    assert len((tmp_path / "out/predictions.csv").read_text().splitlines()) == 81


@pytest.mark.slow
def test_photographs_with_the_hubs_weights(tmp_path):
    folders = [tmp_path / ("x" * n) for n in range(1, 5)]
    for folder in folders:
        write_images(folder, ["flat", "upright", "block"], 20)
    shell("photographs.sh", *folders, tmp_path / "out", "--set", "data.image_size=64")
    assert metrics_of(tmp_path / "out/run")["accuracy"] > 0.9
    assert len((tmp_path / "out/predictions.csv").read_text().splitlines()) == 21


def test_own_model(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["own_model.py", str(tmp_path / "run")])
    with torch.random.fork_rng():
        runpy.run_path(str(EXAMPLES / "own_model.py"))
    assert metrics_of(tmp_path / "run")["accuracy"] > 0.9


def papers_study(name, folder, keys=None):
    return Study.load(shutil.copy(EXAMPLES / "papers" / f"{name}.toml", folder), keys)


@pytest.mark.parametrize(
    ("name", "classes", "features"),
    [
        ("digits-dg", 10, 256),
        ("office-caltech10", 10, 2048),
        ("pacs", 7, 512),
        ("office-home", 65, 512),
    ],
)
def test_a_papers_study_reads_its_folders(tmp_path, name, classes, features):
    keys = {"model.sha256": "0" * 64} if name == "office-caltech10" else {}
    settings = papers_study(name, tmp_path, keys).compiled.plan
    assert len(settings.data.classes) == classes
    assert blueprint(settings.data, settings.model).width == features
    for site in settings.sites.values():
        write_images(site.path, settings.data.classes[-3:], 3)
        assert read(site.path, settings.data, "required").y.min() >= classes - 3


def test_the_papers_step_schedule_and_cutout(tmp_path):
    settings = papers_study("digits-dg", tmp_path).compiled.plan
    rates = [
        new_optimiser(settings, TrainingJob("train", number, 1), [torch.zeros(1)]).defaults["lr"]
        for number in (1, 20, 21, 50)
    ]
    assert rates == pytest.approx([0.05, 0.05, 0.005, 0.0005])
    view = strong_views_for(papers_study("pacs", tmp_path).compiled.plan)
    grey = (view(torch.rand(20, 3, 32, 32), torch.Generator()) == 0).all(1).sum((1, 2))
    assert 64 <= grey.min() <= grey.max() <= 256


def test_digit_five_from_its_mat_files(tmp_path):
    (folder := tmp_path / "Digit-Five").mkdir()
    y = np.arange(12) % 10
    grey = np.broadcast_to((20 * y).astype(np.uint8)[:, None, None], (12, 32, 32))
    colour, hot, tens = np.stack([grey] * 3, -1), np.eye(10)[y], np.where(y, y, 10)[:, None]
    usps = np.empty((2, 2), object)
    for part in usps:
        part[0], part[1] = grey[:, None, :28, :28] / 255, y[:, None]
    labels = {"label_train": hot, "label_test": hot}
    files = {
        "mnist_data": {"train_32": grey, "test_32": grey} | labels,
        "mnistm_with_label": {"train": colour, "test": colour} | labels,
        "svhn_train_32x32": {"X": colour.transpose(1, 2, 3, 0), "y": tens},
        "syn_number": {"train_data": colour, "train_label": tens},
        "usps_28x28": {"dataset": usps},
    }
    study = papers_study("digit-five", tmp_path, {"rounds": 1, "model.width": 16})
    for name, arrays in files.items():
        savemat(folder / f"{name}.mat", arrays)
        rows = read(folder / f"{name}.mat", study.compiled.plan.data, "required")
        assert rows.y.tolist() == y.tolist()
        assert np.array_equal(rows.x, colour.transpose(0, 3, 1, 2))
    examples.run(study, tmp_path / "run")
    assert metrics_of(tmp_path / "run")["scored_rows"] == 12
    (folder / "syn_number.mat").write_text("not a MATLAB file")
    with pytest.raises(InputError, match=r"site syn: .*syn_number\.mat is not one of"):
        examples.run(study, tmp_path / "again")


@pytest.mark.slow
def test_the_tutorial_runs_as_it_is_written(tmp_path, monkeypatch):
    blocks = (EXAMPLES.parent / "docs/tutorial.md").read_text().split("```sh\n")[1:]
    (tmp_path / "tutorial.sh").write_text("set -e\n" + "".join(b.split("```")[0] for b in blocks))
    monkeypatch.chdir(tmp_path)
    shell(tmp_path / "tutorial.sh")
    assert metrics_of(tmp_path / "run")["auc"] == pytest.approx(0.88, abs=0.1)
    assert len((tmp_path / "predictions.csv").read_text().splitlines()) == 801
