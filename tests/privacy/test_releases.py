"""Each release, through the site's real code: its sensitivity and its noise."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from secure_fed.clients.dataset import _held_out
from secure_fed.data.rows import Rows
from secure_fed.learning.extractor import Extractor
from secure_fed.learning.objective import Objective
from secure_fed.learning.trainer import TrainingJob
from secure_fed.privacy.account import Account, BudgetSpentError
from secure_fed.privacy.accounting import PrivacyPlan
from secure_fed.privacy.extractor import PrivateExtractor
from secure_fed.privacy.randomness import SecureRandom
from secure_fed.privacy.trainer import PrivateTrainer
from secure_fed.runtime.broadcasts import StepInput
from secure_fed.runtime.rows import SiteRows
from tests import examples
from tests.privacy.test_clipping import clipped_sum

KEYS = {"privacy.epsilon": 1, "evaluation.holdout": 0.2, "copa.confidence": 0.5}
EXTREME = st.floats(width=32) | st.floats(-2, 2, width=32)
EXTRA_ROW = st.tuples(st.lists(EXTREME, min_size=5, max_size=5), st.integers(0, 1))


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return examples.table_study(tmp_path_factory.mktemp("study")).replace(KEYS)


def neighbours(extra):
    generator = torch.Generator().manual_seed(0)
    rows = Rows(
        torch.randn(20, 5, generator=generator), torch.randint(2, (20,), generator=generator)
    )
    return rows, Rows.join([Rows(torch.tensor([extra[0]]), torch.tensor([extra[1]])), rows])


class Untrained:
    def fit(self, job, objective, rows):
        pass


class Peek:
    """Stands in for the account, and keeps what would have been noised."""

    def __init__(self, config):
        self.plan = PrivacyPlan(1, 1e-5, config.mechanisms("a"))

    def noised(self, name, round_, exact):
        self.value = exact()
        return self.value


def contribution(config, step, rows):
    peek, extractor = Peek(config), PrivateExtractor(config)
    guarded = SiteRows(config, "a", (rows, rows), extractor, Untrained(), peek)
    method = config.declaration.half("site")(config, "a", extractor, guarded)
    head = 20 * method.extractor.initial_head
    model = method.extractor.state() | {"head": head, "initial_head": head}
    notes, target = {"pseudo_labels": torch.tensor([0, 1, 1])}, torch.eye(5)[:3]
    values = method.contribute(step, StepInput(2, model, b"", notes, target), {})
    return getattr(peek, "value", values.get(step))


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("agreement", {}),
        ("centroids", {"method": "gala"}),
        ("evaluation", {}),
        ("evaluation", {"data.prevalence": None}),
        ("evaluation", {"data.classes": ["no", "yes", "maybe"], "data.prevalence": None}),
        ("scores", {"target.share": True}),
        ("agreement", {"target.share": True}),
    ],
    ids=str,
)
@given(extra=EXTRA_ROW)
def test_one_row_moves_a_statistic_by_at_most_its_sensitivity(study, name, keys, extra):
    config = study.replace(keys).compiled.plan
    release = next(r for r in config.mechanisms("a") if r.name == name)
    without, with_ = (contribution(config, name, rows) for rows in neighbours(extra))
    assert (with_ - without).norm() <= release.sensitivity * (1 + 1e-5)


@pytest.mark.parametrize("name", ["train", "head"])
@given(extra=EXTRA_ROW)
def test_one_row_moves_a_step_by_at_most_the_clip_norm(study, name, extra):
    config = study.replace(
        {"method": "gala", "privacy.clip_norm": 0.3, "model.width": 5}
    ).compiled.plan
    release, extractor = (
        next(r for r in config.mechanisms("a") if r.name == name),
        Extractor(config),
    )
    head = extractor.trainable(extractor.initial_head)
    objective = Objective(
        extractor if name == "train" else None, head, "both", [(1.0, -head.detach())]
    )
    without, with_ = (
        clipped_sum(objective, [rows.x, -rows.x], rows.y, release.sensitivity)
        for rows in neighbours(extra)
    )
    assert (with_ - without).norm() <= 0.3 * (1 + 1e-4)


@settings(max_examples=20)
@given(st.lists(st.integers(0, 5), min_size=1, max_size=40), st.integers(0, 5))
def test_one_row_moves_no_other_across_the_holdout(values, extra):
    def split(numbers):
        rows = Rows(torch.tensor(numbers).float()[:, None], torch.zeros(len(numbers)).long())
        held = torch.from_numpy(_held_out(rows.as_arrays(), 0.5))
        return torch.cat([rows.x[part, 0].long().bincount(minlength=6) for part in (held, ~held)])

    assert (split([extra, *values]) - split(values)).abs().sum() == 1


def account_with(config, multiplier):
    releases = tuple(replace(r, noise_multiplier=multiplier) for r in config.mechanisms("a"))
    return Account(PrivacyPlan(1, 1e-5, releases))


@pytest.mark.parametrize(
    ("method", "name", "sensitivity"),
    [("copa", "agreement", 1), ("gala", "centroids", 1), ("copa", "evaluation", 1)],
)
def test_a_statistics_noise_has_its_stated_variance(study, tmp_path, method, name, sensitivity):
    account = account_with(study.replace({"method": method}).compiled.plan, 3)
    noised = account.noised(name, 3, lambda: torch.full((200_000,), 7.0))
    assert noised.std() == pytest.approx(3 * sensitivity, rel=0.015)
    assert noised.mean() == pytest.approx(7, abs=0.1)


@pytest.mark.parametrize("name", ["train", "head"])
def test_empty_batches_still_take_steps_of_the_stated_noise(study, tmp_path, name):
    keys = {"method": "gala", "training.momentum": 0, "training.weight_decay": 0}
    keys |= {"training.batch_size": 16, "training.learning_rate": 0.5, "privacy.clip_norm": 2}
    config = study.replace(keys).compiled.plan
    head = torch.zeros(2, 100_000, requires_grad=True)
    trainer = PrivateTrainer(config, config.training_rows("a"), account_with(config, 3))
    no_rows = Rows(torch.zeros(0, head.shape[1] - 1), torch.zeros(0, dtype=torch.int64))
    trainer.fit(TrainingJob(name, 1, 1), Objective(None, head), no_rows)
    steps = 4  # 64 declared training rows, 16 at a time
    assert head.detach().std() == pytest.approx(0.5 * 3 * 2 / 16 * steps**0.5, rel=0.015)


def test_the_generator_is_normal_and_samples_each_row_by_itself():
    torch.manual_seed(0)
    first = SecureRandom().normal(100_001, tensor=True)
    torch.manual_seed(0)
    assert not torch.equal(first, SecureRandom().normal(100_001, tensor=True))
    assert stats.kstest(first.numpy(), "norm").pvalue > 1e-9
    assert abs(np.corrcoef(first[:50_000], first[50_001:])[0, 1]) < 0.03
    sizes = [len(SecureRandom().poisson_sample(100, 0.2)) for _ in range(4000)]
    assert (np.mean(sizes), np.var(sizes)) == (
        pytest.approx(20, abs=0.4),
        pytest.approx(16, abs=2.5),
    )


def test_the_counter_moves_before_computing_and_survives_a_restart(study):
    plan, spent = account_with(study.compiled.plan, 1).plan, {}
    with pytest.raises(ZeroDivisionError):
        Account(plan, spent).noised("agreement", 2, lambda: 1 / 0)
    restarted = Account(plan, deepcopy(spent))  # as the site's store gives it back
    for round_ in (2, 1):  # spent; and not in the plan
        with pytest.raises(BudgetSpentError):
            restarted.spend("agreement", round_)
    assert [entry.count for entry in restarted.so_far()] == [0, 1, 0]
