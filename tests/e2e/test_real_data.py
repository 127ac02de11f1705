import csv
import shutil
import tarfile

import numpy as np
import pytest

from benchmarks.studies import DATA, HOSPITALS, digits_study, heart_study, photographs
from tests import examples
from tests.e2e.test_examples import papers_study, shell
from tests.simulation.recording import metrics_of


def needs(name):
    return pytest.mark.skipif(not (DATA / name).exists(), reason=f"no {name} in {DATA}")


@needs("heart")
@pytest.mark.parametrize("method", examples.METHODS)
@pytest.mark.slow
def test_four_hospitals_each_the_target_in_turn(tmp_path, method):
    for target in HOSPITALS:
        study = heart_study(tmp_path / target, target)
        examples.run(study, tmp_path / target / "run", {"method": method})
    assert np.mean([metrics_of(tmp_path / name / "run")["auc"] for name in HOSPITALS]) >= 0.78


@needs("digits")
@pytest.mark.slow
def test_adaptation_beats_fedavg_on_mnistm(tmp_path):
    study, accuracy = digits_study(tmp_path, "mnistm"), {}
    for method in ("fedavg", "gala", "copa"):
        examples.run(study, tmp_path / method, {"method": method})
        accuracy[method] = metrics_of(tmp_path / method)["accuracy"]
    assert accuracy["fedavg"] >= 0.55
    assert accuracy["gala"] >= accuracy["fedavg"] + 0.03
    assert accuracy["copa"] >= accuracy["fedavg"] + 0.08


@needs("office_caltech10.tar")
@pytest.mark.slow
@pytest.mark.parametrize(("epsilon", "least"), [("inf", 0.86), ("3", 0.7)])
def test_office_caltech_from_folders_to_predictions(tmp_path, epsilon, least):
    with tarfile.open(DATA / "office_caltech10.tar") as archive:
        archive.extractall(tmp_path, filter="data")
    folders = [tmp_path / name for name in ("amazon", "dslr", "webcam", "caltech")]
    shell("photographs.sh", *folders, tmp_path / "out", "--set", f"privacy.epsilon={epsilon}")
    with (tmp_path / "out/predictions.csv").open() as file:
        right = [row["id"].startswith(row["prediction"] + "/") for row in csv.DictReader(file)]
    assert len(right) == 1123
    assert np.mean(right) == pytest.approx(metrics_of(tmp_path / "out/run")["accuracy"], abs=0.002)
    assert np.mean(right) >= least


@needs("pacs.tar")
@needs("office_caltech10.tar")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "domains"),
    [
        ("pacs", ("cartoon", "photo", "cartoon", "art_painting")),
        ("office-caltech10", ("amazon", "dslr", "webcam", "caltech")),
        ("office-home", ("amazon", "dslr", "webcam", "caltech")),
    ],
)
def test_a_papers_study_learns_on_real_images(tmp_path, name, domains):
    """Cartoons stand in for sketches, Office for Office-Home, and ResNet-18 for ResNet-101."""
    keys = {"rounds": 4, "data.image_size": 96, "model.name": "resnet18"}
    study = papers_study(name, tmp_path, keys)
    plan = study.compiled.plan
    folders = [*(site.path for site in plan.sites.values()), (plan.target or plan.evaluation).path]
    for number, (folder, domain) in enumerate(zip(folders, domains, strict=True)):
        real = sorted(photographs(tmp_path / "real", domain)[1].iterdir())
        for label, source in zip(plan.data.classes, real, strict=False):
            (folder / label).mkdir(parents=True)
            for image in sorted(source.iterdir())[:: -1 if number == 2 else 1][:20]:
                shutil.copy(image, folder / label)
    examples.run(study, tmp_path / "run", {f"sites.{site}.rows": 160 for site in plan.sites})
    assert metrics_of(tmp_path / "run")["accuracy"] > 2 / len(real)
