"""The text encoder: its features, its pins, and what a study's author cannot make a site build."""

import hashlib
import json
import shutil

import pytest
import torch
import torch.nn.functional as F

from secure_fed import InputError, Study
from secure_fed.learning import text_encoder
from secure_fed.learning.extractor import Extractor
from secure_fed.learning.networks import frozen_tensors
from secure_fed.study.keys.encoders import ADAPTED
from tests import texts


def plan_of(model, **data):
    sites = {name: {"rows": 60} for name in "abc"}
    return Study({"data": texts.data_keys() | data, "sites": sites, "model": model}).compiled.plan


@pytest.mark.parametrize(
    "architecture",
    [each if each == "bert" else pytest.param(each, marks=pytest.mark.slow) for each in ADAPTED],
)
def test_features_are_those_of_transformers_for_each_text_alone(architecture, monkeypatch):
    from transformers import AutoModel

    monkeypatch.setitem(text_encoder._TOKENS_AT_A_TIME, "cpu", 50)  # several passes
    theirs = AutoModel.from_pretrained(texts.tiny_encoder(architecture)).eval()
    x = texts.token_rows(9, torch.Generator().manual_seed(0))
    x[x.ge(0) & x.lt(2)] = 2  # RoBERTa and MPNet give a padding token no position
    with torch.no_grad():
        pooled = torch.cat([theirs(row[row >= 0][None].long())[0].mean(1) for row in x])
    for rank in (None, 2):
        plan = plan_of(texts.model_keys(architecture, lora_rank=rank))
        ours = Extractor(plan)
        (centre,) = (v for name, v in frozen_tensors(plan).items() if name.endswith("centre"))
        expected = 4 * F.normalize(F.normalize(pooled) - centre)
        torch.testing.assert_close(ours.features(ours.prepare(x)), expected, atol=1e-4, rtol=0)
        # The plan finds these without building anything.
        trained = [
            (k, tuple(v.shape)) for k, v in ours.module.named_parameters() if v.requires_grad
        ]
        assert list(plan.network.parameters) == trained
        assert sum(v.nbytes for v in frozen_tensors(plan).values()) <= plan.network.front_bytes


def test_any_numbers_give_finite_features():
    """A shared target comes from the coordinator."""
    extractor = Extractor(plan_of(texts.model_keys()))
    x = torch.tensor([-1.0, -7.0, 0.5, 1e30])[:, None].expand(4, texts.TOKENS)
    assert extractor.prepare(x).isfinite().all()


def test_the_same_texts_are_encoded_once_but_never_by_another_encoder(monkeypatch):
    x, plan = texts.token_rows(5, torch.Generator().manual_seed(5)), plan_of(texts.model_keys())
    first = Extractor(plan).prepare(x)
    other = texts.model_keys()
    other["encoder"]["pooling"] = "first"
    assert not Extractor(plan_of(other)).prepare(x).allclose(first, atol=0.01)
    again = Extractor(plan)
    monkeypatch.setattr(text_encoder.TextEncoder, "forward", None)
    assert again.prepare(x.clone()).equal(first)
    with pytest.raises(TypeError):
        again.prepare(x[1:])


def with_config(tmp_path, **settings):
    folder = shutil.copytree(texts.tiny_encoder(), tmp_path / "encoder")
    content = json.dumps(json.loads((folder / "config.json").read_text()) | settings).encode()
    (folder / "config.json").write_bytes(content)
    keys = texts.model_keys(weights=folder)
    keys["encoder"]["config_sha256"] = hashlib.sha256(content).hexdigest()
    return keys


def test_a_configuration_cannot_name_code(tmp_path):
    code = {"auto_map": {"AutoModel": "own.Model"}, "_attn_implementation": "no-such-kernel"}
    config = Extractor(plan_of(with_config(tmp_path, **code))).front.encoder.network.config
    assert (hasattr(config, "auto_map"), config._attn_implementation) == (False, "sdpa")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"vocab_size": 10**12}, "it has more values"),
        ({"num_hidden_layers": 10**9}, "number of layers"),
        ({"model_type": "gpt2"}, "another architecture"),
        ({"intermediate_size": 16}, "the weights do not fit"),
    ],
)
def test_a_configuration_that_is_not_the_studys_is_refused(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        Extractor(plan_of(with_config(tmp_path, **settings)))


def test_other_weights_or_more_tokens_than_it_takes_are_refused():
    with pytest.raises(InputError, match=r"model.safetensors has the SHA-256 .* the study pins"):
        Extractor(plan_of(texts.model_keys(sha256="0" * 64)))
    with pytest.raises(InputError, match="this encoder takes at most 24"):
        Extractor(plan_of(texts.model_keys(), max_tokens=25))
