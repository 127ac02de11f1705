"""The networks of which nothing is trained: `linear`, `hog` and `dinov2-small`."""

import pytest
from safetensors.torch import load_file

from secure_fed import InputError
from secure_fed.learning.networks import measure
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
    ],
)
def test_the_plan_knows_their_shapes(image_study, keys):
    plan = image_study.replace(keys)._plan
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
