"""The networks of which nothing is trained: `linear`, `hog` and `dinov2-small`."""

import pytest
import torch
from safetensors.torch import load_file

from secure_fed import InputError
from secure_fed.app.export import _traced
from secure_fed.learning.model import Model
from secure_fed.learning.networks import build_network, measure
from tests import examples
from tests.simulation.recording import metrics_of


@pytest.mark.parametrize("method", examples.METHODS)
@pytest.mark.parametrize("epsilon", [None, 4])
def test_linear_is_a_head_and_no_more(table_study, tmp_path, method, epsilon):
    keys = {"method": method, "model": {"name": "linear"}, "training.learning_rate": 0.3}
    examples.run(table_study, tmp_path / "run", keys | {"privacy.epsilon": epsilon})
    stored = load_file(tmp_path / "run/model.safetensors")
    assert {name: tuple(value.shape) for name, value in stored.items()} == {
        "head.weight": (2, 5),
        "head.bias": (2,),
    }
    assert metrics_of(tmp_path / "run")["auc"] > 0.7


@pytest.mark.parametrize(
    "keys",
    [
        {"model": {"name": "hog"}},
        {"model": {"name": "dinov2-small"}, "data.image_size": 28},
        {"model": {"name": "dinov2-small"}, "data.image_size": 224},
        {"model": {"name": "dinov2-small", "colour": "muted"}, "data.image_size": 28},
    ],
)
def test_the_plan_knows_their_shapes(image_study, keys):
    plan = image_study.replace(keys).compiled.plan
    assert plan.network == measure(plan.data, plan.model)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": {"name": "linear"}}, "linear does not fit images"),
        ({"model": {"name": "hog", "freeze": "none"}}, "nothing of hog is trained"),
        ({"model": {"name": "hog", "width": 9}}, "model.width does not apply to hog"),
        ({"model": {"name": "dinov2-small"}, "data.image_size": 128}, "a multiple of 14"),
    ],
)
def test_what_does_not_fit_is_named(image_study, keys, message):
    with pytest.raises(InputError, match=message):
        image_study.replace(keys)


def test_muted_colours_add_a_view_that_no_stain_moves_and_keep_rows_apart(image_study):
    keys = {"model": {"name": "dinov2-small", "colour": "muted"}, "data.image_size": 28}
    plan = image_study.replace(keys).compiled.plan
    front = build_network(plan.data, plan.model).front
    front.features = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 28 * 28, 384))
    x = torch.rand(3, 3, 28, 28) - 0.5
    stained = 0.8 * x + torch.tensor([0.4, 0.1, -0.2])[:, None, None]
    assert front.views(x)[::2].equal(x)
    torch.testing.assert_close(front.views(stained)[1::2], front.views(x)[1::2], atol=0.03, rtol=0)
    torch.testing.assert_close(front(x[1:2]), front(x)[1:2])
    assert front(torch.zeros(1, 3, 28, 28)).isfinite().all()


def test_a_model_on_muted_colours_exports(image_study):
    keys = {"model": {"name": "dinov2-small", "colour": "muted"}, "data.image_size": 28}
    plan = image_study.replace(keys).compiled.plan
    model, x = Model(plan.data, plan.model).eval(), torch.rand(3, 3, 28, 28)
    del model.front.features.transformer.blocks[1:]  # to trace all twelve takes long
    for value in model.parameters():
        torch.nn.init.normal_(value, std=0.1)
    torch.testing.assert_close(
        _traced(model, (x[:2],), {0: torch.export.Dim.AUTO}).module()(x), model(x)
    )


def test_only_dinov2_reads_the_colour(image_study):
    for name, is_read in (("cnn", False), ("dinov2-small", True)):
        study = image_study.replace({"model.name": name, "data.image_size": 28})
        assert (study.replace({"model.colour": "muted"}).digest != study.digest) == is_read
