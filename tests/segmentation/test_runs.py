"""Whole runs on masks, from `init` to `export`."""

import csv
import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import secure_fed
from secure_fed.clients.dataset import load_site_data
from secure_fed.learning.scores import score_rows
from secure_fed.reports.site import write_site_pages
from tests import examples
from tests.browser import check_page
from tests.e2e.test_examples import shell
from tests.segmentation.folders import PALETTE, drafted, with_palette, write_parties
from tests.simulation.recording import metrics_of

SMALL = {"rounds": 2, "training.epochs": 1, "model.width": 4}
EXAMPLE = Path(__file__).parents[2] / "examples/segmentation.py"


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """The example's variables, after it has run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [EXAMPLE.name, str(tmp_path_factory.mktemp("example") / "run")])
        return runpy.run_path(str(EXAMPLE))


def test_the_example_learns(example):
    assert example["run"].metrics["dice"] > 0.8
    assert (example["predicted"].numpy() == example["masks"]).mean() > 0.93
    assert example["run"].metrics["by_label"].keys() == {"1", "2"}


def test_the_commands(command, tmp_path):
    write_parties(tmp_path, save=with_palette, classes=3)
    sites = [word for name in "abc" for word in ("--site", name)]
    status, out, _ = command("init", *sites, "--target", "target", "--method", "gala")
    assert (status, "'1' (1 or #800000)" in out) == (0, True)
    keys = "rounds=3", "training.epochs=2", "model.width=8"
    assert command("simulate", "study.toml", "--out", "run", *(f"--set={k}" for k in keys))[0] == 0
    assert command("audit", "run")[0] == 0
    assert (tmp_path / "run/report.html").read_text().count('alt="Predicted"') == 4
    assert (tmp_path / "run/report.html").stat().st_mode & 0o077 == 0

    assert command("predict", "run", "target", "--out", "masks")[0] == 0
    dice = []
    for number in range(12):
        ours, true = (Image.open(f"{each}/{number}.png") for each in ("masks", "target/masks"))
        assert (ours.size, ours.getpalette()[:9]) == ((28, 20), PALETTE)
        pairs = [(np.array(ours) == c, np.array(true) == c) for c in (1, 2)]
        dice += [2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs]
    assert command("evaluate", "run", "target", "--out", "scores")[0] == 0
    assert json.loads(Path("scores/metrics.json").read_text())["dice"] == pytest.approx(
        np.mean(dice)
    )
    assert np.mean(dice) > 0.5

    assert "already exists" in command("predict", "run", "target", "--out", "masks")[2]
    assert "among the images" in command("predict", "run", "a", "--out", "a/images", "--force")[2]
    Path("target/images/9.png").write_text("no image")
    status, _, error = command("predict", "run", "target", "--out", "more")
    assert (status, "9.png is damaged" in error, Path("more").exists()) == (2, True, False)


@pytest.mark.slow
def test_the_exports_give_the_models_masks(example, tmp_path):
    import onnxruntime

    images, model = example["images"], secure_fed.load_model(example["run"])
    for name in ("model.onnx", "model.pt2"):
        secure_fed.export(example["run"], tmp_path / name)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    masks, _ = session.run(None, {"images": images.transpose(0, 3, 1, 2)})
    assert (masks == example["predicted"].numpy()).mean() > 0.9999
    logits = torch.export.load(tmp_path / "model.pt2").module()(model.read(images))
    assert logits.argmax(1).equal(example["predicted"].long())
    check_page(example["run"].path / "report.html")


@pytest.mark.slow
@pytest.mark.parametrize("epsilon", [None, 8])
@pytest.mark.parametrize("method", ["fedavg", "fedsgd", "copa-dg", "copa", "gala"])
def test_every_method_with_patients_and_held_out_images(tmp_path, method, epsilon):
    write_parties(tmp_path, count=30, name=lambda n: f"p{n // 2}/{n}")
    keys = {"method": method, "privacy.epsilon": epsilon, "evaluation.holdout": 0.5}
    keys |= SMALL | {"training.crop": 16, "target.path": str(tmp_path / "target/images")}
    examples.run(study := drafted(tmp_path).replace(keys), run := tmp_path / "run")
    metrics = metrics_of(run)
    assert (metrics["scored_on"], study.compiled.plan.unit) == ("held-out rows", "patient")
    if not epsilon:
        parts = [load_site_data(study.compiled.plan, s, tmp_path / s).held_out for s in "abc"]
        model = secure_fed.load_model(run)
        x, y = (torch.cat([getattr(part.as_tensors(), name) for part in parts]) for name in "xy")
        called = model._predict(x)
        dice = 2 * (called * y).sum((1, 2)) / (called.sum((1, 2)) + y.sum((1, 2)))
        assert metrics["dice"] == pytest.approx(float(dice.mean()), abs=1e-3)
        assert metrics["scored_rows"] == len(y)
        patients = np.concatenate([part.patients + n for n, part in enumerate(parts)])
        exact = score_rows(study.compiled.plan.data, called, y, patients).intervals["dice"]
        assert np.ptp(metrics["intervals"]["dice"]) == pytest.approx(np.ptp(exact), rel=0.25)


@pytest.mark.slow
def test_a_sites_page_shows_its_own_images_and_no_target_label_steers_the_run(tmp_path):
    write_parties(tmp_path, count=20)
    study = drafted(tmp_path).replace(SMALL | {"evaluation.holdout": 0.3, "copa.confidence": 0.6})
    blind = {"target.path": str(tmp_path / "target/images")}
    assert examples.run(study, tmp_path / "run") == examples.run(study, tmp_path / "blind", blind)
    plan, site = study.compiled.plan, tmp_path / "run/sites/a"
    (site / "model.safetensors").write_bytes((tmp_path / "run/model.safetensors").read_bytes())
    write_site_pages(plan, "a", site, load_site_data(plan, "a", tmp_path / "a"))
    page = (site / "report.html").read_text()
    assert ('alt="True"' in page, "What joining gained" in page) == (True, True)
    check_page(site / "report.html")


def own_network():
    return nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU())


@pytest.mark.slow
@pytest.mark.parametrize("epsilon", [None, 10])
def test_a_users_own_network_and_view(tmp_path, epsilon):
    write_parties(tmp_path, count=40)
    keys = {"model.extractor": own_network, "privacy.epsilon": epsilon, "rounds": 3}
    keys |= {"training.strong_view": lambda image, mask: (image.flip(-1), mask.flip(-1))}
    examples.run(drafted(tmp_path), tmp_path / "run", keys | {"training.learning_rate": 0.05})
    assert metrics_of(tmp_path / "run")["dice"] > 0.6


@pytest.mark.slow
def test_plan_and_sweep(command, tmp_path):
    write_parties(tmp_path)
    drafted(tmp_path, epsilon=8)
    status, out, _ = command("plan", "study.toml", "--html", "plan.html")
    assert (status, "Images and their masks" in out + Path("plan.html").read_text()) == (0, True)
    keys = [f"--set={key}={value}" for key, value in SMALL.items()]
    options = "--epsilon", "8,inf", "--seeds", 1, "--workers", 1, "--out", "sweep"
    assert command("sweep", "study.toml", *options, *keys)[0] == 0
    rows = list(csv.DictReader(Path("sweep/results.csv").read_text().splitlines()))
    assert [0 <= float(row["dice"]) <= 1 for row in rows] == [True] * 4
    assert "Dice" in Path("sweep/report.html").read_text()


@pytest.mark.slow
def test_the_script_for_retinal_photographs(tmp_path):
    write_parties(tmp_path)
    folders = (tmp_path / name for name in ("a", "b", "c", "target"))
    shell("retina.sh", *folders, tmp_path / "out", "--set", "rounds=2", "--set=training.epochs=3")
    assert metrics_of(tmp_path / "out/run")["dice"] > 0.8
    assert np.unique(Image.open(tmp_path / "out/masks/0.png")).tolist() == [0, 1]
