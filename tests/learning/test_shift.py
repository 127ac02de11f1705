"""A shift of all features, uneven classes, and the figures that need no labels."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from secure_fed.learning import adaptation, criteria
from secure_fed.learning.adaptation import adapted_head
from secure_fed.learning.collapse import measures_of, sign_of_collapse
from secure_fed.learning.heads import logits
from secure_fed.learning.shift import centred, shift_of

CLASSES, WIDTH = 4, 64
CENTRES = torch.eye(CLASSES, WIDTH)
HEAD, SITES_MEAN = F.pad(4 * CENTRES, (0, 1)), CENTRES.mean(0)
STAIN = 1.5 * CENTRES[0] + 0.5 * (torch.arange(WIDTH) >= CLASSES)  # it favours the first class


def rows(counts, spread):
    y = torch.arange(CLASSES).repeat_interleave(torch.tensor(counts))
    noise = torch.randn(len(y), WIDTH, generator=torch.Generator().manual_seed(0))
    return CENTRES[y] + spread * noise, y


def accuracy(head, x, y):
    return float((logits(x, head).argmax(1) == y).float().mean())


@pytest.mark.parametrize("spread", [0.25, 0.5])
def test_a_shift_that_makes_every_row_one_class_is_taken_out(spread):
    x, y = rows([30, 60, 50, 160], spread)
    assert accuracy(HEAD, x + STAIN, y) < 0.4
    head = adapted_head(x + STAIN, HEAD, sites_mean=SITES_MEAN)
    assert accuracy(head, x + STAIN, y) > accuracy(HEAD, x, y) - 0.07


def test_a_dominant_class_is_not_taken_for_a_shift():
    x, y = rows([360, 10, 10, 10], 0.5)
    shift = shift_of(x, HEAD, SITES_MEAN)
    assert shift < 0.01 < 0.5 < shift_of(x + STAIN, HEAD, SITES_MEAN)
    for known in (shift, None):
        assert accuracy(centred(x, HEAD, known), x, y) > accuracy(HEAD, x, y) - 0.02
    assert accuracy(centred(x, HEAD, 100.0), x, y) < accuracy(HEAD, x, y) - 0.15  # the control


def test_an_adapted_head_that_looks_worse_is_not_kept(monkeypatch):
    x, _ = rows([50] * 4, 0.2)
    random = torch.randn(HEAD.shape, generator=torch.Generator().manual_seed(1))
    random[0, -1] += 2
    assert isinstance(adapted_head(x, HEAD), torch.Tensor)
    monkeypatch.setattr(adaptation, "_self_trained", lambda *_: random)
    assert "unadapted model looks better" in adapted_head(x, HEAD)


def test_the_estimate_follows_the_accuracy_and_ignores_unfounded_confidence():
    def estimate(spread):
        x, y = rows([100] * 4, spread)
        p = logits(x, HEAD / (4 * spread**2)).softmax(1)  # Bayes' rule
        return criteria.estimated_accuracy(p, criteria.nearest(x[:, :8])), accuracy(HEAD, x, y)

    for found, true in map(estimate, (0.15, 0.4, 0.8)):
        assert found == pytest.approx(true, abs=0.16)
    x, y = rows([100] * 4, 0.2)
    guesses = F.one_hot(y[torch.randperm(400, generator=torch.Generator().manual_seed(0))]).float()
    assert criteria.estimated_accuracy(guesses, criteria.nearest(x)) < 0.35
    assert criteria.consistency(guesses, criteria.nearest(x)) < 0.05
    assert criteria.consistency(F.one_hot(0 * y, 4).float(), criteria.nearest(x)) == 0


def test_a_slow_drift_is_seen_against_the_best_of_the_run():
    scores = 3 * torch.randn(600, 5, generator=torch.Generator().manual_seed(0))
    drift = [(scores + torch.tensor([0.5 * n, 0, 0, 0, 0])).softmax(1) for n in range(14)]
    steps, best = list(pairwise(drift)), measures_of(drift[0])
    assert not any(sign_of_collapse(before, after) for before, after in steps)
    assert "few classes" in sign_of_collapse(*steps[-1], best)
    assert sign_of_collapse(*steps[0], best) is None
    assert sign_of_collapse(*steps[-1][::-1], best) is None  # a step back is welcome
