"""The adaptation of a head to unlabelled rows, on made-up clusters."""

import pytest
import torch
import torch.nn.functional as F

from secure_fed.learning import adaptation
from secure_fed.learning.adaptation import MOST_ROWS, adapted_head, denoised, sample_of, steadied
from secure_fed.learning.heads import logits

CLASSES, WIDTH = 10, 96
MIXES = {
    "even": [40] * 10,
    "three absent": [0] * 3 + [40] * 7,
    "one dominant": [200] + [10] * 9,
}


class World:
    """The sites' classes lie a little beside the target's, and all share a common part."""

    def __init__(self, seed):
        self.generator = torch.Generator().manual_seed(seed)
        self.centres = self.draw(CLASSES) + 0.6 * self.draw(1)
        self.head = F.pad(F.normalize(self.centres + 2 * self.draw(CLASSES)), (0, 1))

    def draw(self, rows):
        return torch.randn(rows, WIDTH, generator=self.generator)

    def rows(self, mix):
        y = torch.arange(CLASSES).repeat_interleave(torch.tensor(mix))
        return self.centres[y] + 1.6 * self.draw(len(y)), y


def accuracy(head, x, y):
    return float((logits(x, head).argmax(1) == y).float().mean())


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("mix", MIXES)
def test_it_helps_on_new_rows_whatever_the_mix_of_classes(mix, seed):
    world = World(seed)
    head, later = adapted_head(world.rows(MIXES[mix])[0], world.head), world.rows(MIXES[mix])
    before = 1 - accuracy(world.head, *later)
    if (mix, seed) == ("one dominant", 3):  # this head is too poor to show the clusters
        assert before > 0.35
        assert "do not gather" in head
    else:
        assert 1 - accuracy(head, *later) <= 0.7 * before


def test_with_no_measured_shift_a_centring_that_loses_a_class_is_not_kept(monkeypatch):
    def loses_a_class(features, head, *_, **__):
        return head - F.pad(100 * torch.eye(CLASSES, 1), (WIDTH, 0))

    world = World(0)
    (x, _), later = world.rows(MIXES["even"]), world.rows([100] + [0] * 9)
    monkeypatch.setattr(adaptation, "centred", loses_a_class)
    monkeypatch.setattr(adaptation, "looks_worse", lambda *_: False)
    assert accuracy(adapted_head(x, world.head), *later) > 0.7


def test_a_class_that_the_target_lacks_is_not_forgotten():
    for world in map(World, range(4)):
        head = adapted_head(world.rows(MIXES["three absent"])[0], world.head)
        later = world.rows([100] * 3 + [0] * 7)
        assert accuracy(head, *later) > accuracy(world.head, *later) - 0.1


def test_the_scale_of_features_and_head_changes_no_prediction():
    world = World(0)
    x, _ = world.rows(MIXES["even"])
    plain, scaled = adapted_head(x, world.head), adapted_head(50 * x, world.head / 1000)
    torch.testing.assert_close(logits(x, plain), 20 * logits(50 * x, scaled), atol=0.01, rtol=0)


def test_there_is_nothing_to_adapt_with_equal_rows_or_a_head_that_says_nothing():
    world = World(0)
    x, _ = world.rows(MIXES["even"])
    assert "tells none" in adapted_head(x[:1].repeat(60, 1), world.head)
    assert "tells none" in adapted_head(x, torch.zeros_like(world.head))
    assert "tells none" in adapted_head(x.index_fill(0, torch.tensor(3), torch.nan), world.head)


@pytest.mark.parametrize("bias", [0.0, -1.5])
def test_classes_that_blend_are_not_traded_for_the_clusters_of_two_scanners(bias, monkeypatch):
    x = World(0).draw(600)
    x[:, 1] += 3 * torch.arange(600).remainder(2) - 1.5
    head, y = torch.zeros(2, WIDTH + 1), (x[:, 0] + 0.2 * x[:, 1] + bias > 0).long()
    head[1, [0, 1, -1]] = torch.tensor([1, 0.2, bias])
    assert "do not gather" in adapted_head(x, head)
    monkeypatch.setattr("secure_fed.learning.adaptation._gathering", lambda _: 1)
    monkeypatch.setattr("secure_fed.learning.adaptation.looks_worse", lambda *_: False)
    assert accuracy(adapted_head(x, head), x, y) < accuracy(head, x, y) - 0.03


def test_noisy_class_sums_come_nearer_to_the_true_ones_and_exact_ones_stay():
    world = World(0)
    x, _ = world.rows(MIXES["even"])
    noisy = world.centres + 2 * world.draw(CLASSES)
    error = (denoised(noisy, x, 2.0) - world.centres).norm()
    best_shrunk = min((k / 20 * noisy - world.centres).norm() for k in range(21))
    assert error < 0.9 * best_shrunk
    assert denoised(world.centres, x, 0.0).equal(world.centres)


@pytest.mark.parametrize("mix", MIXES)
def test_a_steadied_guide_harms_no_mix_of_classes_and_helps_a_noisy_head(mix):
    scores = []
    for seed in range(8):
        world = World(seed)
        x, y = world.rows(MIXES[mix])
        x, wide = F.pad(x, (0, 3 * WIDTH)), F.pad(world.centres, (0, 3 * WIDTH + 1))
        noisy = wide + 3 * torch.randn(wide.shape, generator=world.generator)
        heads = noisy, adapted_head(x, noisy), adapted_head(x, noisy, steadied(noisy, x))
        scores.append([accuracy(noisy if isinstance(h, str) else h, x, y) for h in heads])
    before, plain, guided = torch.tensor(scores).T
    assert (guided >= before - 0.01).all()
    assert mix == "one dominant" or guided.mean() > plain.mean() + 0.1
    assert steadied(world.head, x[:, :WIDTH]) is world.head  # too narrow to measure the noise


def test_a_large_target_is_sampled():
    assert sample_of(50, torch.Generator()).tolist() == list(range(50))
    chosen = sample_of(10 * MOST_ROWS, torch.Generator())
    assert len(chosen.unique()) == MOST_ROWS < chosen.max()
