import numpy as np
import pytest

from benchmarks.studies import DATA, HOSPITALS, digits_study, heart_study
from tests import examples
from tests.simulation.recording import metrics_of


def needs(name):
    return pytest.mark.skipif(not (DATA / name).is_dir(), reason=f"no {name} data in {DATA}")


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
