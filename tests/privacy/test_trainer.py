"""The whole trainer, with its slots, padding and layout, against a loop over rows."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from secure_fed.data.rows import Rows
from secure_fed.learning.extractor import Extractor
from secure_fed.learning.objective import Objective
from secure_fed.learning.trainer import TrainingJob
from secure_fed.privacy import samplers
from secure_fed.privacy.trainer import PrivateTrainer
from tests.privacy.sites import UnlimitedAccount, model_settings

PATIENTS = torch.tensor([7, 3, 7, 7, 1, 3, 9])
JOB, CLIP_NORM, NOISE = TrainingJob("train", 1, 1), 0.5, 0.25


class OddConvolutions(nn.Module):
    """A user's network, with options that no built-in one has."""

    def __init__(self):
        super().__init__()
        self.along = nn.Conv1d(1, 4, 3, padding=2, dilation=2, padding_mode="circular")
        self.across = nn.Conv2d(2, 4, 2, (1, 2), 1, groups=2, padding_mode="reflect")
        self.gain = nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        return self.gain * self.across(self.along(x[:, None]).tanh().view(-1, 2, 2, 4)).flatten(1)


MODELS = {
    "mlp": {"name": "mlp", "width": 8},
    "cnn": {"name": "cnn", "width": 8, "norm": "group-hbin"},
    "cnn, layer norm": {"name": "cnn", "width": 8, "norm": "layer"},
    "cnn1d": {"name": "cnn1d", "width": 8},
    "a user's": {"extractor": OddConvolutions},
}


def setting(model, views):
    torch.manual_seed(0)
    keys = {"training.momentum": 0, "training.weight_decay": 0, "training.learning_rate": 1}
    plan = model_settings(model, keys | {"privacy.clip_norm": CLIP_NORM})
    extractor = Extractor(plan)
    extractor.strong_view = lambda x, generator: -x.flip(-1)
    head = extractor.trainable(extractor.initial_head)
    frozen = [(0.5, torch.randn_like(head))] if views == "both" else []
    x, y = torch.randn(len(PATIENTS), *plan.data.input_shape), PATIENTS % 3 % 2
    return plan, Objective(extractor, head, views, frozen), Rows(x, y, patients=PATIENTS)


def by_a_loop(objective, rows):
    """Return the sum over patients of the mean of their rows' clipped gradients."""
    module, total = objective.extractor.module, 0
    for x, y, patient in zip(rows.x[:, None], rows.y[:, None], rows.patients, strict=True):
        terms = [(1, x, objective.head), *((w, -x.flip(-1), h) for w, h in objective.frozen)]
        loss = sum(w * F.cross_entropy(module(v) @ h[:, :-1].T + h[:, -1], y) for w, v, h in terms)
        own = torch.cat([g.flatten() for g in torch.autograd.grad(loss, objective.parameters())])
        total += own * min(1, CLIP_NORM / own.norm()) / (rows.patients == patient).sum()
    return total


def flat(objective):
    return torch.cat([parameter.detach().flatten() for parameter in objective.parameters()])


@pytest.mark.parametrize("views", ["plain", "both"])
@pytest.mark.parametrize("name", MODELS)
def test_a_step_and_a_whole_gradient_match_a_loop_over_the_patients_rows(name, views):
    plan, objective, rows = setting(MODELS[name], views)
    account, expected, before = UnlimitedAccount(plan), by_a_loop(objective, rows), flat(objective)
    account.spend = lambda name, round_: account.plan[name]
    account.random.add_noise = lambda values, deviation: values.add_(NOISE * deviation)
    trainer = PrivateTrainer(plan, 10, account)
    found = trainer.gradient(JOB, objective, rows)
    torch.testing.assert_close(found.float(), expected, rtol=1e-3, atol=1e-5)

    trainer.fit(JOB, objective, rows)  # one step on all rows, with the same "noise" on each value
    step = 10 * (before - flat(objective))
    torch.testing.assert_close(step, expected + NOISE * CLIP_NORM, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_a_row_that_is_not_finite_is_left_out_with_one_warning(name, caplog):
    plan, objective, rows = setting(MODELS[name], "both")
    rows.x[-1] = torch.nan
    found = PrivateTrainer(plan, 10, UnlimitedAccount(plan)).gradient(JOB, objective, rows)
    expected = by_a_loop(objective, rows.take(torch.arange(len(rows) - 1)))
    torch.testing.assert_close(found.float(), expected, rtol=1e-3, atol=1e-5)
    assert sum("not finite" in record.getMessage() for record in caplog.records) == 1


@pytest.mark.parametrize("name", ["cnn", "cnn1d"])
def test_the_samplers_that_a_gpu_takes_match_the_loop_too(name, monkeypatch):
    monkeypatch.setattr(samplers, "_goes_row_by_row", lambda layer, inputs: False)
    plan, objective, rows = setting(MODELS[name], "both")
    found = PrivateTrainer(plan, 10, UnlimitedAccount(plan)).gradient(JOB, objective, rows)
    torch.testing.assert_close(found.float(), by_a_loop(objective, rows), rtol=1e-3, atol=1e-5)
