"""Only what trains is summed or broadcast, and the rest is pinned by its hash."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load
from torch import nn
from torch.utils.data import TensorDataset

from secure_fed import InputError, Study, load_model
from secure_fed.learning.extractor import Extractor
from secure_fed.learning.final_model import check_final_model
from secure_fed.learning.model import pack_model
from secure_fed.learning.tensor_files import pack
from secure_fed.plan.model_file import model_notes
from secure_fed.protocols.errors import ViolationError
from secure_fed.runtime.readiness import check_ready
from secure_fed.study.stored_plan import read_plan
from tests import examples


class PartlyFrozen(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64)).requires_grad_(False)
        self.top = nn.Linear(64, 5)
        self.register_buffer("offset", torch.arange(64.0) / 64)

    def forward(self, x):
        return self.top(self.body(x) + self.offset)


def points(seed):
    y = torch.arange(40) % 2
    x = torch.randn(40, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x + 3 * y[:, None] - 1.5, y)


def study_of(network, **keys):
    return Study(
        {
            "rounds": 2,
            "data": {"kind": "tensors", "shape": [4], "classes": ["low", "high"]},
            "sites": {name: {"dataset": points(n), "rows": 40} for n, name in enumerate("abc")},
            "target": {"dataset": points(9)},
            "model": {"extractor": network},
            "training": {"batch_size": 10},
        }
        | keys
    )


def summed(network):
    return {each.name for each in study_of(network).compiled.plan.extractor_changes}


@pytest.mark.parametrize(
    "keys",
    [{"method": "copa", "privacy": {"epsilon": 8}}, {"method": "gala"}, {"method": "fedsgd"}],
)
def test_a_frozen_part_is_in_no_message_and_comes_back_unchanged(keys, tmp_path):
    given = PartlyFrozen()
    study = study_of(given, **keys)
    plan = study.compiled.plan
    sent = {each.name for step in plan.steps for each in (*step.sums, *step.fields)}
    assert {n for n in sent if "extractor" in n} == {"extractor.top.weight", "extractor.top.bias"}
    examples.run(study, tmp_path / "run")
    before, after = given.state_dict(), load_model(tmp_path / "run").extractor.state_dict()
    assert {n for n in before if not before[n].equal(after[n])} == {"top.weight", "top.bias"}
    assert json.loads((tmp_path / "run/metrics.json").read_text())["accuracy"] > 0.8


def test_a_network_that_peft_has_wrapped_sums_its_adapters_alone(tmp_path):
    import peft

    base = nn.Sequential(nn.Linear(4, 200), nn.ReLU(), nn.Linear(200, 8))
    wrapped = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["2"]))
    study = study_of(wrapped)
    sizes = [each.size for each in study.compiled.plan.extractor_changes]
    assert sum(sizes) == wrapped.get_nb_trainable_parameters()[0] == 2 * (200 + 8)
    examples.run(study, tmp_path / "run")
    trained = load_model(tmp_path / "run").extractor.base_model.model[2]
    assert trained.lora_B.default.weight.any()
    assert trained.base_layer.weight.equal(base[2].base_layer.weight)


class Remembering(nn.Module):
    """It keeps a mean of its rows, at once or only after some batches."""

    def __init__(self, after=0):
        super().__init__()
        self.dense, self.norm, self.wait = nn.Linear(4, 4), nn.BatchNorm1d(4), after
        self.register_buffer("centre", torch.zeros(4))

    def forward(self, x):
        self.wait -= self.training
        if self.wait < 0:
            self.centre.lerp_(x.mean(0), 0.1)
        return self.norm(self.dense(x))


def test_a_buffer_that_training_changes_is_summed_or_stops_the_site():
    assert {"extractor.centre", "extractor.norm.running_var"} <= summed(Remembering())
    extractor = Extractor(study_of(Remembering(after=5)).compiled.plan)
    start = extractor.state()
    for _ in range(6):
        extractor(torch.ones(2, 4))
    with pytest.raises(InputError, match=r"its buffer centre.*put 'running' in its name"):
        extractor.delta(start)


@pytest.mark.parametrize("freeze", ["none", "all"])
def test_the_digest_covers_the_frozen_values(freeze):
    network = PartlyFrozen()
    model = {"extractor": network, "freeze": freeze}
    first = study_of(network, model=model).compiled.plan
    assert study_of(network, model=model).digest == first.digest.hex()
    assert read_plan(first.agreed).network.frozen_sha256 == first.network.frozen_sha256
    network.body[0].weight[0, 0] += 1e-4
    assert study_of(network, model=model).digest != first.digest.hex()
    with pytest.raises(InputError, match="not those that the plan pins"):
        check_ready(first)


def test_a_frozen_part_that_each_party_would_draw_anew_is_refused():
    def network():
        made = PartlyFrozen()
        made.offset.copy_(torch.from_numpy(np.random.default_rng().random(64)))
        return made

    check_ready(study_of(PartlyFrozen).compiled.plan)  # torch's draws follow from the seed
    with pytest.raises(InputError, match="draw them with torch or load them from a file"):
        check_ready(study_of(network).compiled.plan)


@pytest.mark.parametrize(("freeze", "part"), [("none", "extractor"), ("all", "front")])
def test_a_site_refuses_a_final_model_with_other_frozen_values(freeze, part):
    plan = study_of(None, model={"extractor": PartlyFrozen, "freeze": freeze}).compiled.plan
    honest = pack_model(plan, examples.first_model(plan))
    check_final_model(plan, honest)
    tensors = {name: value.clone() for name, value in load(honest).items()}
    tensors[f"{part}.body.0.weight"][3, 1] += 0.01
    with pytest.raises(ViolationError, match=f"changes the frozen {part}.body.0.weight"):
        check_final_model(plan, pack(tensors, model_notes(plan)))


def test_an_earlier_model_starts_a_study_only_with_the_same_frozen_part(tmp_path):
    examples.run(study_of(PartlyFrozen().requires_grad_()), tmp_path / "first")
    start = {"model.start_from": tmp_path / "first"}
    with pytest.raises(InputError, match=r"freeze a part of load_model\(run\).extractor"):
        examples.run(study_of(PartlyFrozen()), tmp_path / "refused", start)
    earlier = load_model(tmp_path / "first").extractor
    earlier.body.requires_grad_(False)
    examples.run(study_of(earlier), tmp_path / "second", start)
    assert load_model(tmp_path / "second").extractor.body[0].weight.equal(earlier.body[0].weight)
