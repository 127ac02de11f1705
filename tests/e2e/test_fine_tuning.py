"""A ResNet that trains: its weights, its statistics' bounds, and a run that did not learn."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load, load_file

from secure_fed import InputError, Study
from secure_fed.app.review.trial import try_sites
from secure_fed.coordinator.diagnosis import not_learnt
from secure_fed.data.rows import Rows
from secure_fed.learning import machine
from secure_fed.learning.extractor import Extractor
from secure_fed.learning.machine import mixes_precision
from secure_fed.plan.scores import Scores
from secure_fed.runtime.assembly import coordinator_half, site_half
from secure_fed.runtime.coordinator_half import OpenedSum
from secure_fed.runtime.rehearsal import try_round
from secure_fed.study.keys.backbones import RESNETS
from tests import examples

DENSE = "extractor.dense.weight"
TRAINS = {
    "method": "fedavg",
    "model.name": "resnet18",
    "model.freeze": "none",
    "data.image_size": 32,
}


def test_a_resnet_that_trains_gets_torchvisions_weights_unless_the_study_chooses(image_study):
    default = image_study.replace(TRAINS | {"model": {"name": "resnet18", "freeze": "none"}})
    frozen = default.replace({"model.freeze": "all"})
    chosen = default.replace({"model.pretraining": "timm"})
    pinned = default.replace({"model.sha256": RESNETS["resnet18"]})
    assert {s["model.sha256"] for s in (frozen, chosen, pinned)} == {RESNETS["resnet18"]}
    assert (default["model.sha256"] != frozen["model.sha256"], pinned.digest) == (
        True,
        chosen.digest,
    )
    warned = [
        any("hardly train" in w for w in s.compiled.plan.warnings())
        for s in (default, chosen, frozen)
    ]
    assert warned == [False, True, False]


def test_a_few_steps_from_pretrained_statistics_stay_far_within_their_bounds(image_study):
    arrays = examples.bars(0, (32, 32), True, count=24)
    rows = Rows(torch.from_numpy(arrays["x"]).permute(0, 3, 1, 2), torch.from_numpy(arrays["y"]))
    study = image_study.replace(TRAINS | {"model.statistics": "batch"})
    share, _ = try_round(study.compiled.plan, "a", rows)
    assert 0 < share < 0.05


@pytest.mark.parametrize(
    ("keys", "moves"),
    [({}, False), ({"model.statistics": "batch"}, True)],
)
def test_a_resnet_keeps_its_pretrained_statistics_by_default(image_study, keys, moves):
    extractor = Extractor(image_study.replace(TRAINS | {"method": "copa-dg"} | keys).compiled.plan)
    before, x = extractor.state(), torch.rand(4, 3, 32, 32)
    together = extractor(x)
    moved = {name for name, value in extractor.state().items() if not value.equal(before[name])}
    assert moved == {name for name in before if moves and "running" in name}
    assert torch.allclose(extractor(x[:2]), together[:2], atol=1e-4) != moves


@pytest.mark.parametrize(
    ("keys", "is_new"),
    [({}, True), ({"model.statistics": "batch"}, False)],
)
def test_only_with_kept_statistics_does_the_head_start_at_zero_and_learn_faster(
    image_study, keys, is_new
):
    plan = image_study.replace(TRAINS | keys).compiled.plan
    assert Extractor(plan).initial_head.any() != is_new
    assert plan.agreed["training"]["head_rate_factor"] == (5 if is_new else 1)


@pytest.mark.parametrize(
    "keys",
    [
        {"method": "fedavg"},
        {"method": "fedavg", "aggregation.bits": 16},
        {"method": "fedavg", "privacy.epsilon": 8},
        {"method": "fedsgd", "model.name": "mlp"},
    ],
)
def test_the_factor_scales_the_heads_step_and_no_other(table_study, tmp_path, repeat_noise, keys):
    study = table_study.replace(keys | {"rounds": 1, "training.batch_size": 1000})
    start, moved = examples.first_model(study.compiled.plan), []
    for factor in (1, 100):
        repeat_noise()  # the same noise and the same dither in both runs
        keys = {"training.head_rate_factor": factor}
        model = load(examples.run(study, tmp_path / str(factor), keys))
        moved.append((model["head.weight"] - start["head"][:, :-1], model[DENSE] - start[DENSE]))
    (head, dense), (faster_head, same_dense) = moved
    assert (faster_head - 100 * head).norm() < 0.02 * faster_head.norm()
    assert (same_dense - dense).norm() < 0.05 * dense.norm()


@pytest.mark.parametrize(
    ("keys", "views"),
    [({}, [1, 2]), ({"copa.peer_weight": 0}, [1, 1]), ({"model.statistics": "batch"}, [2, 2])],
)
def test_copa_makes_no_strong_view_that_would_change_nothing(image_study, keys, views):
    plan = image_study.replace(TRAINS | {"method": "copa-dg"} | keys).compiled.plan
    rows = Rows(torch.rand(2, 3, 32, 32), torch.tensor([0, 1]))
    site, first = site_half(plan, "a", (rows, rows), None, 0), examples.first_model(plan)
    seen = []
    site.extractor.module.register_forward_hook(lambda *call: seen.append(len(call[-1])))
    for head, count in zip((first["head"], torch.rand(plan.head_shape)), views, strict=True):
        seen.clear()
        site._train(SimpleNamespace(model=first | {"head": head}), {})
        assert sum(seen) == count * len(rows)


def test_on_fixed_features_copa_without_a_target_is_fedavg(image_study, tmp_path):
    models = []
    for method in ("fedavg", "copa-dg"):
        keys = {"method": method, "model.name": "hog", "rounds": 3}
        examples.run(image_study, tmp_path / method, keys)
        models.append(load_file(tmp_path / method / "model.safetensors")["head.weight"])
    torch.testing.assert_close(*models, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("precision", "mixes"), [("full", False), ("mixed", True), ("auto", False)]
)
def test_auto_leaves_a_cpu_in_full_precision(precision, mixes):
    assert mixes_precision(precision, torch.device("cpu")) == mixes


@pytest.mark.parametrize(
    ("precision", "cpu", "has_bfloat16", "warnings"),
    [
        ("mixed", "AVX2", False, 1),
        ("mixed", "AVX512", False, 1),
        ("mixed", "AVX512", True, 0),
        ("auto", "AVX2", False, 0),
    ],
)
def test_a_cpu_that_mixed_precision_would_slow_is_warned_of_once(
    image_study, monkeypatch, caplog, precision, cpu, has_bfloat16, warnings
):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: cpu)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bfloat16)
    machine._warn_of_emulation.cache_clear()
    for _ in range(2):
        Extractor(image_study.replace({"precision": precision, "device": "cpu"}).compiled.plan)
    assert caplog.text.count("no bfloat16") == warnings


def test_a_large_variance_moves_without_passing_the_bound(image_study):
    half = coordinator_half(
        image_study.replace(TRAINS | {"model.pretraining": "timm"}).compiled.plan, None
    )
    name = max((n for n in half.model if n.endswith("var")), key=lambda n: half.model[n].max())
    trained = half.model | {name: half.model[name] / 100}
    half.extractor.load(trained)
    delta = half.extractor.delta(half.model)
    moved = (trained[name] - half.model[name]).abs().max()
    assert delta[name].abs().max() <= half.terms.aggregation.statistics_bound < moved
    half.add_to_extractor(OpenedSum({name: 3 * delta[name].double()}, ("a", "b", "c")))
    torch.testing.assert_close(half.model[name], trained[name], rtol=1e-4, atol=1e-6)


def test_doctor_names_the_bound_that_a_step_would_pass(table_study, command):
    status, out, _ = command(
        "doctor", "study.toml", "--data", "a.csv", "--set", "data.reviewed=true"
    )
    assert (status, "ok    bounds" in out) == (0, True)
    keys = ("--set", "data.reviewed=true", "--set", "aggregation.update_bound=1e-5")
    status, out, _ = command("doctor", "study.toml", "--data", "a.csv", *keys)
    assert (status, "raise aggregation.update_bound" in out) == (2, True)


def test_plan_tries_every_site_that_has_a_path(table_study, command):
    status, out, error = command("plan", "study.toml", "--trial", "--json")
    assert (status, error.count("of any bound")) == (0, 4)
    assert out == command("plan", "study.toml", "--json")[1]
    status, _, error = command(
        "plan", "study.toml", "--trial", "--set=aggregation.update_bound=1e-5"
    )
    assert (status, error.count("raise aggregation.update_bound")) == (2, 4)
    assert "No trial" in command("plan", "study.toml", "--trial", "--set=privacy.epsilon=3")[2]


def test_plan_says_that_a_trial_needs_rows(table_study):
    sites = {name: {"rows": 80} for name in "abc"}
    with pytest.raises(InputError, match="--trial needs a site's rows"):
        try_sites(table_study.replace({"sites": sites}).compiled.plan)


@pytest.mark.parametrize(
    ("scores", "sign"),
    [
        (Scores(9, balanced_accuracy=1 / 3, confusion=[[3, 0, 0]] * 3), "one class for every row"),
        (Scores(9, balanced_accuracy=0.36, confusion=[[1, 1, 1]] * 3), "36%, and chance is 33%"),
        (Scores(9, balanced_accuracy=0.6, confusion=[[2, 1, 0]] * 3), None),
        (Scores(9, balanced_accuracy=1.0, confusion=[[9, 0, 0], [0] * 3, [0] * 3]), None),
        (Scores(99, auc=0.8, balanced_accuracy=0.5, confusion=[[95, 0], [4, 0]]), None),
        (Scores(99, auc=0.51), "AUC is 0.51"),
        (Scores(99, r2=-0.1), "no better than the mean"),
        (None, None),
    ],
)
def test_a_run_near_chance_is_told_from_one_with_a_rare_outcome(scores, sign):
    data = {"kind": "images", "classes": ["a", "b", "c"]}
    found = not_learnt(
        Study({"data": data, "sites": {s: {"rows": 9} for s in "abc"}}).compiled.plan, scores
    )
    assert sign in found if sign else found is None


def test_the_command_and_the_report_say_so(image_study, command, tmp_path):
    keys = ("method=fedavg", "rounds=1", "training.learning_rate=1e-9")
    _, _, error = command("simulate", "study.toml", "--out", "run", *(f"--set={k}" for k in keys))
    assert "did not learn" in error
    assert "another training.learning_rate" in (tmp_path / "run/report.html").read_text()
