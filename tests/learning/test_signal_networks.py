"""`cnn1d`, `spectra`, and the strong views of signals."""

import pytest
import torch

from secure_fed.learning.descriptors import Descriptors
from secure_fed.learning.networks import build_network, measure
from secure_fed.learning.signal_views import signal_view
from secure_fed.plan.network import shapes_of
from secure_fed.study.keys.data_keys import Data
from secure_fed.study.keys.settings import ModelKeys

SHAPES = [(1, 8), (12, 125), (1, 5000), (70, 33)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("norm", ["hbin", "group-hbin", "batch", "layer", None])
def test_any_window_gives_finite_features_of_the_planned_shapes(shape, norm):
    data = Data(kind="signals", shape=list(shape))
    model = ModelKeys(name="cnn1d", norm=norm, width=16) if norm else ModelKeys(name="spectra")
    assert shapes_of(data, model) == measure(data, model)
    network = build_network(data, model)
    x = torch.stack([torch.zeros(shape), torch.randn(shape), 1000 * torch.randn(shape).sign()])
    features = network.trained(network.front(signal_view(x, torch.Generator())))
    assert features.shape == (3, network.width)
    assert features.isfinite().all()


def test_hbin_takes_its_statistics_along_time():
    data, model = Data(kind="signals", shape=[2, 40]), ModelKeys(name="cnn1d", norm="hbin", width=4)
    norm, h = build_network(data, model).trained.norm1, 3 * torch.randn(5, 32, 20) + 1
    mean = (h.mean((0, 2), keepdim=True) + h.mean(2, keepdim=True)) / 2
    variance = (h.var((0, 2), False, True) + h.var(2, False, True)) / 2
    torch.testing.assert_close(norm(h[:, :, None])[:, :, 0], (h - mean) / (variance + 1e-5).sqrt())


def test_descriptors_follow_the_frequency_and_not_the_phase():
    time = torch.arange(256.0)
    waves = torch.stack([(0.5 * time).sin(), (0.5 * time + 2).sin(), (0.7 * time).sin()])
    first, shifted, faster = Descriptors(1, 256)(waves[:, None])
    assert torch.dist(first, faster) > 4 * torch.dist(first, shifted)


def test_a_strong_view_differs_by_row_but_keeps_the_rhythm_and_the_direction_of_time():
    time, generator = torch.arange(200.0), torch.Generator().manual_seed(0)
    views = signal_view((time * torch.pi / 5).sin().expand(50, 2, -1), generator)
    peaks = torch.fft.rfft(views)[..., 1:].abs().argmax(2) + 1
    assert 17 <= peaks.min() < peaks.max() <= 23
    ramps = signal_view(time.expand(50, 1, -1), generator)
    assert (ramps[..., 150] > ramps[..., 50]).all()
