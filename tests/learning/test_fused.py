"""The fused forms of the frozen encoders give the plain forms' features, and keep rows apart."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from secure_fed import Study
from secure_fed.learning import extractor
from secure_fed.learning.extractor import Extractor
from secure_fed.learning.fused import fronts, layers
from secure_fed.learning.fused.fronts import fused, fused_type
from secure_fed.learning.fused.layers import can_fuse
from secure_fed.learning.networks import build_network
from secure_fed.learning.resnets import FixedNorm
from tests import texts

FULL, HALF, CPU = torch.float32, torch.bfloat16, torch.device("cpu")
TYPES = [
    pytest.param(each, marks=pytest.mark.skipif(not works, reason="this CPU lacks the operators"))
    for each, works in (
        (FULL, layers.is_x86()),
        (HALF, layers.is_x86() and torch.ops.mkldnn._is_mkldnn_bf16_supported()),
    )
]


def plan_of(model, precision=None, **data):
    keys = {"sites": {name: {"rows": 60} for name in "abc"}, "model": model, "device": "cpu"}
    images = {"kind": "images", "classes": ["a", "b"], "image_size": 42}
    keys["data"] = texts.data_keys() if "encoder" in model else images | data
    return Study(keys | ({"precision": precision} if precision else {})).compiled.plan


def random_front(model, **data):
    """A front in which every weight matters, and rows for it."""
    plan, is_text = plan_of(model, **data), "encoder" in model
    front = build_network(plan.data, plan.model, pretrained=is_text).front
    if is_text:
        front = copy.deepcopy(front)  # its weights are shared
    if model["name"] == "dinov2-small":
        del front.features.transformer.blocks[2:]
    if model["name"].startswith("resnet"):
        for norm in (each for each in front.modules() if isinstance(each, FixedNorm)):
            norm.scale.uniform_(0.5, 1), norm.shift.normal_(std=0.1)
    else:
        for name, value in front.named_parameters():
            is_scale = value.ndim == 1 and not name.endswith("bias")
            value.normal_(float(is_scale), 0.2 if is_text or value.ndim == 1 else 0.04)
    if is_text:
        return front, texts.token_rows(5, torch.default_generator)
    return front, 2 * torch.rand(5, *plan.data.input_shape) - 1


CASES = {
    "dinov2": lambda: random_front({"name": "dinov2-small"}),
    "grey": lambda: random_front({"name": "dinov2-small", "colour": "muted"}, channels=1),
    "resnet18": lambda: random_front({"name": "resnet18"}, channels=1),
    "resnet50": lambda: random_front({"name": "resnet50"}),
    "bert": lambda: random_front(texts.model_keys()),
    "roberta": lambda: random_front(texts.model_keys("roberta")),
}
SLOW = ("grey", "resnet50", "roberta")


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=pytest.mark.slow) if c in SLOW else c for c in CASES]
)
@torch.no_grad()
def test_it_gives_the_same_features_and_no_row_moves_another(case, dtype, monkeypatch):
    monkeypatch.setattr("secure_fed.learning.fused.transformers._TOKENS_IN_A_PASS", 30)
    assert can_fuse(dtype)
    front, x = CASES[case]()
    wanted, before = front(x), x.clone()
    front = copy.deepcopy(fused(front, dtype))
    assert any(isinstance(each, layers._PackedLayer) for each in front.modules())
    found = front(x)
    assert (found.dtype, x.equal(before)) == (FULL, True)
    assert (found - wanted).norm() < (1e-5 if dtype == FULL else 0.03) * wanted.norm()
    assert F.cosine_similarity(*(each - each.mean(0) for each in (found, wanted))).min() > 0.95
    if x.is_floating_point():  # under DP, each text has a batch to itself
        x[1:] = torch.tensor([1e4, 0, torch.nan, -1])[:, None, None, None]
        assert front(x)[0].equal(found[0])


@pytest.mark.parametrize(
    ("model", "precision", "is_native", "wanted"),
    [
        ({"name": "dinov2-small"}, None, True, HALF),
        ({"name": "dinov2-small"}, "auto", True, HALF),
        ({"name": "resnet18"}, None, True, HALF),
        ({"name": "dinov2-small"}, None, False, FULL),
        ({"name": "dinov2-small"}, "mixed", False, HALF),
        ({"name": "dinov2-small"}, "full", True, None),
        ({"name": "resnet18", "sha256": "0" * 64}, None, True, FULL),  # of unknown accuracy
        ({"name": "resnet18", "freeze": "stage2"}, None, True, None),
        ({"name": "hog"}, None, True, None),
    ],
)
def test_bfloat16_is_the_default_only_where_it_is_native_and_was_measured(
    monkeypatch, model, precision, is_native, wanted
):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: is_native)
    monkeypatch.setattr(fronts, "can_fuse", lambda dtype: True)
    plan = plan_of(model, precision)
    assert fused_type(plan, CPU) == wanted
    assert fused_type(plan, torch.device("cuda")) is None
    assert plan.digest == plan_of(model, "full").digest


@pytest.mark.parametrize("fault", [lambda *_, **__: 1 + "", lambda self, h, **_: h])
def test_an_operator_that_fails_or_is_wrong_is_not_used(monkeypatch, fault):
    monkeypatch.setattr(layers.FusedLinear, "forward", fault)
    monkeypatch.setattr(fronts, "can_fuse", can_fuse.__wrapped__)
    assert fused_type(plan_of({"name": "dinov2-small"}), CPU) is None


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_an_extractor_fuses_once_and_only_when_it_has_rows(monkeypatch, dtype):
    plan = plan_of({"name": "resnet18"}, "mixed" if dtype == HALF else "frozen")
    plan, calls = replace(plan, model=plan.model.model_copy(update={"sha256": "0" * 64})), []
    monkeypatch.setattr(extractor, "build_network", lambda *keys, **_: build_network(*keys))
    monkeypatch.setattr(extractor, "fused", lambda *given: calls.append(given[1]) or fused(*given))
    ours, x = Extractor(plan), torch.randint(256, (2, 3, 42, 42), dtype=torch.uint8)
    assert (len(ours.prepare(x[:0])), calls) == (0, [])
    assert ours.prepare(x).equal(ours.prepare(x))
    assert calls == [dtype]
