"""Clipped sums against a plain autograd loop, one row at a time."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from secure_fed import InputError
from secure_fed.learning.extractor import Extractor
from secure_fed.learning.hbin import HybridNorm
from secure_fed.learning.objective import Objective
from secure_fed.privacy.clipping import add_clipped_gradients, check_private

ROWS = 6


def setting(study, keys, loss):
    """The objective, its views and its labels."""
    torch.manual_seed(0)
    settings = study.replace({"privacy.epsilon": 1} | keys)._settings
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
    for parameter in objective.parameters():
        parameter.grad = torch.zeros_like(parameter)
    add_clipped_gradients(objective, views, y, norm)
    return torch.cat([parameter.grad.flatten() for parameter in objective.parameters()])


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
    assert not clipped_sum(objective, [view[:0] for view in views], y[:0], norm).any()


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
