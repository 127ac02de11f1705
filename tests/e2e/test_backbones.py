"""Pretrained ResNets. Their weights here are random, from a local file."""

import hashlib

import pytest
import torch
import torchvision
from safetensors.torch import load_file, save_file

from secure_fed import InputError, load_model
from secure_fed.app.export import export
from secure_fed.learning.extractor import Extractor
from secure_fed.learning.hbin import HybridNorm
from tests import examples
from tests.simulation.recording import metrics_of


@pytest.fixture(scope="module")
def original():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net = torchvision.models.resnet18()
        for _ in range(20):  # so that its running statistics are no longer 0 and 1
            net(torch.randn(8, 3, 32, 32))
    return net.eval()


@pytest.fixture(scope="module")
def keys(original, tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "resnet18.safetensors"
    save_file(original.state_dict(), path)
    pin = hashlib.sha256(path.read_bytes()).hexdigest()
    model = {"name": "resnet18", "weights": path, "sha256": pin}
    return {"model": model, "data.image_size": 32}


@pytest.mark.parametrize(
    "more", [{}, {"model.freeze": "stage2"}, {"model.freeze": "none", "model.norm": "fixed"}]
)
def test_it_starts_as_the_pretrained_network(image_study, keys, original, more):
    extractor = Extractor(image_study.replace(keys | more).compiled.plan)
    x = torch.randint(256, (4, 3, 32, 32), dtype=torch.uint8)
    standard = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    expected = torch.nn.Sequential(*list(original.children())[:-1])(standard(x / 255)).flatten(1)
    found = extractor.features(extractor.prepare(x)) if more else extractor.prepare(x)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


def test_hbin_is_in_the_named_stages_and_starts_from_batch_norm(image_study, keys, original):
    study = image_study.replace(keys | {"model.hbin_stages": ["stem", "stage3"]})
    layers = dict(Extractor(study.compiled.plan).module.named_modules())
    hybrid = {name.split(".")[0] for name, layer in layers.items() if type(layer) is HybridNorm}
    assert hybrid == {"stem", "stage3"}
    assert torch.equal(layers["stem.bn1"].running_var, original.bn1.running_var)


def test_a_frozen_backbone_sees_each_image_once_and_is_in_no_sum(image_study, keys, tmp_path):
    seen = []

    def count(layer, inputs):
        if type(layer) is torch.nn.Conv2d and layer.in_channels == 3:
            seen.append(len(inputs[0]))

    study = image_study.replace(keys | {"rounds": 8, "training.batch_size": 6})
    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        model_file = examples.run(study, tmp_path / "run")
    assert sum(seen) == 5 * 36
    assert sum(s.size for step in study.compiled.plan.steps for s in step.segments) < 3000
    assert len(model_file) < study.compiled.plan.largest_request
    accuracy = metrics_of(tmp_path / "run")["accuracy"]
    assert accuracy > 0.6
    model = load_model(tmp_path / "run")
    predicted = model(model.read(tmp_path / "target.npz")).argmax(1).numpy()
    assert (predicted == examples.bars(4, (14, 14), True)["y"]).mean() == pytest.approx(accuracy)


@pytest.mark.parametrize(
    "more",
    [
        {"method": "gala", "model.freeze": "stage3", "model.hbin_stages": ["stage4"]},
        pytest.param(
            {"method": "fedavg", "model.freeze": "stage3", "privacy.epsilon": 8}
            | {"privacy.physical_batch_size": 4},
            marks=pytest.mark.slow,
        ),
    ],
)
@pytest.mark.slow
def test_only_the_stages_past_the_frozen_ones_move(image_study, keys, original, tmp_path, more):
    study = image_study.replace(keys | more | {"rounds": 1, "training.batch_size": 36})
    examples.run(study.replace({"sites.a.rows": 20}), tmp_path / "run")
    stored = load_file(tmp_path / "run/model.safetensors")
    assert torch.equal(stored["front.stage3.1.conv2.weight"], original.layer3[1].conv2.weight)
    assert not stored["extractor.stage4.0.conv1.weight"].equal(original.layer4[0].conv1.weight)
    export(tmp_path / "run", tmp_path / "model.pt2", force=False)
    exported, x = torch.export.load(tmp_path / "model.pt2").module(), torch.rand(3, 3, 32, 32)
    torch.testing.assert_close(exported(x), load_model(tmp_path / "run")(x))


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"model.sha256": "0" * 64}, "but the study pins 0000"),
        ({"model.weights": "absent.safetensors"}, "model.weights is .*absent"),
        ({"model.name": "resnet50"}, "do not fit resnet50, first at 'layer1"),
        ({"model": {"name": "resnet101"}}, "model.sha256 is missing"),
        ({"model.freeze": "stage1", "model.hbin_stages": ["stem"]}, "which model.freeze freezes"),
        ({"model.hbin_stages": ["stem"], "privacy.epsilon": 3}, "model.norm is fixed"),
        ({"model.freeze": "none", "model.norm": "batch", "privacy.epsilon": 3}, "use fixed"),
        ({"model.width": 9}, "model.width does not apply to resnet18"),
        ({"training.cutout": True}, "features are computed once"),
    ],
)
def test_what_is_wrong_is_named_before_anything_is_written(
    image_study, keys, tmp_path, more, message
):
    with pytest.raises(InputError, match=message):
        examples.run(image_study, tmp_path / "run", keys | more)
    assert not (tmp_path / "run").exists()


def test_the_digest_holds_the_weights_hash_and_not_their_path(image_study, keys):
    study = image_study.replace(keys)
    assert study.replace({"model.weights": "elsewhere"}).digest == study.digest
    assert study.replace({"model.sha256": "0" * 64}).digest != study.digest
