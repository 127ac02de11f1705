"""Patches, the loss and the scores of masks, against plain formulas."""

import numpy as np
import pytest
import torch

from secure_fed import InputError, Study
from secure_fed.learning.networks import measure
from secure_fed.learning.objective import Objective
from secure_fed.learning.patches import Patches
from secure_fed.learning.pixel_extractor import extractor_for
from secure_fed.learning.scores import score_rows, score_totals
from secure_fed.plan.evaluation import score_table_of
from secure_fed.privacy.bounding import add_bounded
from secure_fed.privacy.gradients import gradients_of_batch
from secure_fed.runtime.readiness import check_ready
from tests.outcomes import entries_of


def plan_of(keys=None):
    data = {"kind": "images", "task": "segmentation", "classes": list("bxy"), "image_size": 32}
    study = {"data": data, "sites": {s: {"rows": 10} for s in "abc"}, "model": {"width": 4}}
    return Study(study).replace(keys or {}).compiled.plan


def blocks(count):
    """Masks of coarse blocks, and images whose every pixel is its class."""
    y = torch.randint(3, (count, 4, 4)).repeat_interleave(8, 1).repeat_interleave(8, 2)
    return (y[:, None] - 1.0).repeat(1, 3, 1, 1), y.to(torch.int8)


@pytest.mark.parametrize("crop", [None, 16])
def test_a_strong_view_moves_the_mask_with_the_image(crop):
    x, y = blocks(40)
    moved, masks = Patches(plan_of({"training.crop": crop}))(x, y, torch.Generator())
    is_flat = (moved[:, 0] - moved[:, 0].round()).abs() < 1e-4  # not blended across an edge
    is_same = moved[:, 0].round() + 1 == masks
    assert masks.shape[1:] == (crop or 32,) * 2
    assert is_same[is_flat & (masks >= 0)].float().mean() > 0.999
    assert 0.4 < is_flat.float().mean() < 0.95
    assert (masks < 0).any()  # from beyond the edge


def test_without_strong_views_a_patch_is_an_exact_crop():
    x = torch.arange(32.0 * 32).view(1, 1, 32, 32).repeat(9, 3, 1, 1)
    y = (x[:, 0] % 3).to(torch.int8)
    plan = plan_of({"training.crop": 16, "method": "fedavg"})
    crops, masks = Patches(plan)(x, y, torch.Generator())
    for crop, mask in zip(crops, masks, strict=True):
        top, left = divmod(round(float(crop[0, 0, 0])), 32)
        assert crop.allclose(x[0, :, top : top + 16, left : left + 16], atol=1e-2)
        assert mask.equal(y[0, top : top + 16, left : left + 16])


def test_a_users_view_must_move_the_mask_too():
    with pytest.raises(InputError, match="and its int8 mask, and return both"):
        check_ready(plan_of({"training.strong_view": lambda image: image.flip(-1)}))
    plan = plan_of({"training.strong_view": lambda image, mask: (image.flip(-1), mask.flip(-1))})
    check_ready(plan)
    x, y = blocks(2)
    assert Patches(plan)(x, y, torch.Generator())[1].equal(y.flip(-1))


def test_a_pixel_with_no_label_teaches_nothing():
    outputs, y = torch.randn(2, 32, 32, 3, requires_grad=True), blocks(2)[1]
    y[0, :9], y[1] = -1, -1
    plan_of().task.loss(outputs, y).backward()
    assert outputs.grad.abs().sum(-1).gt(0).equal(y >= 0)


@pytest.mark.parametrize("norm", ["hbin", "group-hbin", "batch", "layer"])
def test_the_shapes_in_a_plan_are_those_of_the_network(norm):
    plan = plan_of({"model.norm": norm})
    assert plan.network == measure(plan.data, plan.model)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model.name": "cnn"}, "gives no features for each pixel"),
        ({"data.task": "classification", "model.name": "unet"}, "unet predicts masks"),
        ({"data.image_size": 36}, "a multiple of 8"),
        ({"data.mask_values": [[0], [1]]}, "has 2 lists"),
        ({"data.mask_values": [[0], [1], ["#010101"]]}, "the mask value 1 has two meanings"),
        ({"data.mask_values": [[0], [1], ["red"]]}, "a colour such as"),
        ({"target": {"share": True, "rows": 9}}, "target.share is not for segmentation"),
        ({"method": "centroids"}, "does not support the task segmentation"),
    ],
)
def test_keys_that_do_not_suit_masks(keys, message):
    with pytest.raises(InputError, match=message):
        plan_of(keys)


def test_under_dp_each_images_gradient_is_clipped_as_one():
    plan = plan_of({"privacy.epsilon": 1})
    extractor, (_, y), views = extractor_for(plan), blocks(4), list(torch.randn(2, 4, 3, 32, 32))
    head = extractor.trainable(extractor.initial_head)
    objective = Objective(extractor, head, "both", [(1.0, torch.randn_like(head))])

    def alone(n):
        first, last = (extractor(view[n : n + 1]) for view in views)
        loss = objective.loss(plan.task.loss, plan.task.head.apply(first, head), last, y[n : n + 1])
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, objective.parameters())])

    each = torch.stack([alone(n) for n in range(4)])
    bound = float(each.norm(dim=1).mean())  # so that only some are clipped
    totals = [torch.zeros(p.shape).double() for p in objective.parameters()]
    add_bounded(totals, gradients_of_batch(objective, plan.task, views, y, torch.arange(4)), bound)
    expected = (bound / each.norm(dim=1)).clamp(max=1) @ each
    assert torch.dist(torch.cat([t.flatten() for t in totals]), expected) < 1e-3 * bound


def test_dice_and_iou_are_means_over_classes_and_then_images():
    (_, called), (_, true) = blocks(12), blocks(12)
    true[0], called[0], true[1, :5], true[2] = 0, 0, -1, true[2].clamp(max=1)
    called[2] = called[2].clamp(max=1)
    dice = []
    for one, other in zip(called.numpy(), true.numpy(), strict=True):
        pairs = [((one == c) & (other >= 0), other == c) for c in (1, 2)]
        dice.append([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs if (a | b).any()])
    expected = [np.mean(own) for own in dice if own]
    plan = plan_of()
    scores = score_rows(plan.data, called, true)
    assert scores.dice == pytest.approx(np.mean(expected))
    assert scores.iou == pytest.approx(
        np.mean([np.mean([d / (2 - d) for d in o]) for o in dice[1:]])
    )
    assert (scores.rows, scores.by_label["x"].events, scores.by_label["y"].events) == (12, 11, 10)
    low, high = scores.intervals["dice"]
    assert (high - low) / 2 == pytest.approx(2.25 * np.std(expected, ddof=1) / 11**0.5, rel=0.1)

    for plan, noise in ((plan_of(), 0), (plan_of({"privacy.epsilon": 1}), 0.5)):
        table, values = score_table_of(plan), entries_of(plan, called, true)[1]
        summed = score_totals(plan.data, table, values.sum(0)[None], noise)
        assert summed.dice == pytest.approx(scores.dice)
    assert summed.intervals["dice"][0] < low < high < summed.intervals["dice"][1]
    worst = entries_of(plan, true.clamp(min=0), true)[1].norm(dim=1).max()
    assert worst == pytest.approx(table.sensitivity)
