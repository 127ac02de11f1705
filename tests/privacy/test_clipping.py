"""Clipped sums against a plain autograd loop, one row at a time."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from secure_fed import InputError
from secure_fed.learning.extractor import Extractor
from secure_fed.learning.hbin import HybridNorm
from secure_fed.learning.objective import Objective
from secure_fed.privacy.bounding import Products, Values, bounded_total
from secure_fed.privacy.clipped_sum import ClippedSum
from secure_fed.privacy.gradients import gradients_of_batch
from secure_fed.privacy.independence import check_private
from secure_fed.study.keys.data_keys import Data
from secure_fed.tasks import task_of
from tests.privacy.sites import RESNET, model_settings

ROWS = 6


def setting(study, keys, loss):
    """The objective, its views and its labels."""
    torch.manual_seed(0)
    settings = study.replace({"privacy.epsilon": 1} | keys).compiled.plan
    extractor = Extractor(settings)
    for parameter in extractor.parameters():  # away from the symmetric start
        parameter.data += 0.1 * torch.randn_like(parameter)
    head = extractor.trainable(extractor.initial_head)
    shape = (5,) if settings.data.kind == "table" else (3, 16, 16)
    views, y = list(torch.randn(2, ROWS, *shape)), torch.randint(2, (ROWS,))
    if len(shape) == 3:
        views = [view.contiguous(memory_format=torch.channels_last) for view in views]
    if loss == "head":
        return Objective(None, head), [torch.randn(ROWS, head.shape[1] - 1)], y
    if loss == "supervised":
        return Objective(extractor, head), views[:1], y
    frozen = [(weight, torch.randn_like(head) / 5) for weight in (0.75, 0.25)]
    return Objective(extractor, head, "both", frozen), views, y


def one_row(objective, views, y):
    features = [objective.extractor.module(v) if objective.extractor else v for v in views]
    terms = [(1, features[0], objective.head), *((w, features[-1], h) for w, h in objective.frozen)]
    loss = sum(w * F.cross_entropy(f @ h[:, :-1].T + h[:, -1], y) for w, f, h in terms)
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, objective.parameters())])


def clipped_sum(objective, views, y, norm):
    total, wanted = ClippedSum(objective.parameters(), norm), torch.arange(len(y))
    task = task_of(Data(kind="table", classes=list(map(str, range(len(objective.head))))))
    total.add(gradients_of_batch(objective, task, views, y, wanted), torch.ones(len(y)))
    return torch.cat([own.flatten() for own in total.finish()]).float()


@pytest.mark.parametrize("loss", ["supervised", "copa", "head"])
@pytest.mark.parametrize(
    ("study", "keys"),
    [
        ("table_study", {}),
        ("image_study", {"model.norm": "group-hbin"}),
        ("image_study", {"model.norm": "layer"}),
    ],
)
def test_the_clipped_sum_matches_a_loop(request, study, keys, loss):
    objective, views, y = setting(request.getfixturevalue(study), keys, loss)
    each = [one_row(objective, [v[n : n + 1] for v in views], y[n : n + 1]) for n in range(ROWS)]
    norm = float(torch.stack(each).norm(dim=1).median())  # so that only some rows are clipped
    clipped = [gradient * min(1, norm / gradient.norm()) for gradient in each]
    tolerance = {"rtol": 1e-3, "atol": 1e-4 * norm}
    torch.testing.assert_close(clipped_sum(objective, views, y, norm), sum(clipped), **tolerance)

    views[0][1] = float("inf")
    views[-1][0] = float("nan")
    torch.testing.assert_close(
        clipped_sum(objective, views, y, norm), sum(clipped[2:]), **tolerance
    )


@pytest.mark.parametrize(
    "model",
    [
        {"name": "conv4"},
        {"name": "cnn1d"},
        {"name": "digit5", "width": 8},
        RESNET | {"freeze": "stage3"},
    ],
    ids=lambda model: model["name"],
)
def test_the_larger_networks_match_autograd(model, unpretrained):
    torch.manual_seed(0)
    settings = model_settings(model)
    extractor, shape = Extractor(settings), settings.data.input_shape
    head = extractor.trainable(extractor.initial_head)
    objective = Objective(extractor, head, "both", [(1.0, -head.detach())])
    views, y = list(torch.randn(2, 1, *shape)), torch.tensor([1])
    expected = one_row(objective, [extractor.past_front(view) for view in views], y)
    assert torch.dist(clipped_sum(objective, views, y, 1e9), expected) < 1e-3 * expected.norm()


def test_two_views_that_cancel_do_not_pass_the_bound():
    extractor = Extractor(model_settings({"name": "cnn"}, {"method": "copa"}))
    generator, state = torch.Generator().manual_seed(0), extractor.state()
    # Both views get the same huge features, on which the two heads pull in opposite ways.
    last_norm = state["extractor.norm3.learned.values"]
    last_norm[:64], last_norm[64:128] = 0, 1e10 * torch.rand(64, generator=generator)
    state["extractor.dense.weight"].zero_()
    extractor.load(state)
    features = extractor.features(torch.zeros(1, 3, 16, 16))[0]
    head, unit = torch.zeros(2, 129), int(features.argmax())
    head[0, unit], head[0, -1] = 1 / 16, -features[unit] / 16
    objective = Objective(extractor, extractor.trainable(head), "both", [(1.0, -head)])
    views = list(torch.rand(2, 1, 3, 16, 16, generator=generator))
    assert 0 < clipped_sum(objective, views, torch.tensor([0]), 1.0).norm() <= 1 + 1e-6


@given(st.integers(0, 2**32), st.integers(-44, 37), st.integers(-44, 37), st.integers(-9, 0))
def test_what_is_added_for_a_row_is_within_the_bound_at_any_scale(seed, up, across, gap):
    generator = torch.Generator().manual_seed(seed)
    left, right, nudge = torch.randn(3, 1, 1, 50, generator=generator)
    left = torch.cat([left, -left], 1) * 10.0**up
    right = torch.cat([right, right + nudge * 10.0**gap], 1) * 10.0**across
    for part in (Products(left, right), Products(left[:, 0], right[:, 0]), Values(left)):
        for bound in (1e-30, 1.0):
            assert bounded_total([(part, torch.ones(len(part)))], bound).norm() <= bound


def test_a_row_within_the_bound_is_added_as_it_is_and_a_bad_one_not_at_all():
    rows = torch.tensor([[0.25, 0.5], [torch.nan, 0], [30, -40], [0, -torch.inf]])
    expected = torch.tensor([0.25 + 0.6, 0.5 - 0.8]).double()
    torch.testing.assert_close(bounded_total([(Values(rows), torch.ones(4))], 1), expected)
    torch.testing.assert_close(
        bounded_total([(Products(torch.ones(4, 1), rows), torch.ones(4))], 1), expected[None]
    )


@pytest.mark.parametrize(
    "layer",
    [
        nn.BatchNorm1d(3),
        nn.BatchNorm2d(3).requires_grad_(False),
        nn.BatchNorm2d(3, affine=False, track_running_stats=False),
        nn.InstanceNorm2d(3, track_running_stats=True),
        HybridNorm(3),
    ],
    ids=repr,
)
def test_a_model_with_batch_statistics_is_refused_even_if_frozen(layer):
    with pytest.raises(InputError, match=r"layer 1 .* batch statistics.*use GroupNorm"):
        check_private(nn.Sequential(nn.Linear(3, 3), layer))
