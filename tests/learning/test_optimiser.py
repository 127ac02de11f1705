"""`training.optimizer` chooses how a site steps, with or without DP."""

import pytest
import torch
from safetensors.torch import load

from secure_fed.learning.trainer import TrainingJob, new_optimiser
from tests import examples

ADAM = {"training.optimizer": "adam", "method": "fedavg"}


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_adams_first_step_is_the_rate_whatever_the_gradients_scale(table_study, scale):
    plan = table_study.replace(ADAM).compiled.plan
    weights = torch.zeros(2, requires_grad=True)
    weights.grad = scale * torch.tensor([1.0, -3.0])
    new_optimiser(plan, TrainingJob("train", 1, 1), [weights]).step()
    assert weights.tolist() == pytest.approx([-0.001, 0.001], rel=1e-3)


def test_under_dp_one_step_of_adam_moves_a_weight_by_at_most_the_rate(table_study, tmp_path):
    keys = {"rounds": 1, "privacy.epsilon": 1, "training.batch_size": 500}
    study = table_study.replace(ADAM | keys | {"training.learning_rate": 0.01})
    name = "extractor.dense.weight"
    before = examples.first_model(study.compiled.plan)[name]
    moved = (load(examples.run(study, tmp_path / "run"))[name] - before).abs()
    assert float(moved.max()) == pytest.approx(0.01, rel=0.01)
