"""What makes training quicker must not change what it gives."""

import threading

import pytest
import torch

from secure_fed.coordinator.monitor import Monitor
from secure_fed.learning.extractor import Extractor
from secure_fed.learning.hbin import HybridNorm
from tests import examples
from tests.simulation.recording import Recording, metrics_of


@pytest.mark.parametrize("method", ["copa", "gala"])
def test_sites_side_by_side_give_the_model_that_they_give_in_turn(image_study, tmp_path, method):
    meeting, met = threading.Barrier(4, timeout=60), set()

    class Meet(Monitor):
        def trained(self, phase, rows):
            if phase.name == "train" and threading.get_ident() not in met:
                met.add(threading.get_ident())
                meeting.wait()

    study = image_study.replace({"method": method})
    together = examples.run(study, tmp_path / "a", {"simulation.workers": 4}, monitor=Meet())
    assert (len(met), meeting.broken) == (4, False)
    assert examples.run(study, tmp_path / "b", tap=Recording()) == together


@pytest.mark.slow
def test_mixed_precision_learns_and_is_local(image_study, tmp_path):
    study = image_study.replace({"rounds": 5, "method": "gala"})
    mixed = study.replace({"precision": "mixed"})
    assert examples.run(mixed, tmp_path / "mixed") != examples.run(study, tmp_path / "full")
    assert metrics_of(tmp_path / "mixed")["accuracy"] > 0.8
    assert mixed.digest == study.digest


def test_features_are_reused_only_for_the_same_rows_and_model(image_study):
    extractor = Extractor(image_study.compiled.plan)
    x, other = torch.randint(256, (2, 5, 3, 16, 16), dtype=torch.uint8)
    first = extractor.features(x)
    assert not extractor.features(other).equal(first)
    assert extractor.features(x) is first
    extractor.module.eval()
    assert torch.allclose(extractor(x / 127.5 - 1), first, atol=1e-5)  # by torch's own pooling
    extractor.module.norm1.running_mean += 1
    assert not extractor.features(x).equal(first)


def test_hbins_fused_statistics_have_the_right_gradients():
    h = torch.randn(3, 2, 3, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    assert torch.autograd.gradcheck(HybridNorm(2).double(), h.requires_grad_())
    assert torch.autograd.gradgradcheck(HybridNorm(2).double(), h)
