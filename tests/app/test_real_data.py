import csv
import tarfile

import numpy as np
import pytest

from benchmarks.studies import DATA, HOSPITALS, digits_study, heart_study
from tests import examples
from tests.app.test_examples import shell
from tests.simulation.recording import metrics_of


def needs(name):
    return pytest.mark.skipif(not (DATA / name).exists(), reason=f"no {name} in {DATA}")


@needs("heart")
@pytest.mark.parametrize("method", examples.METHODS)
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
