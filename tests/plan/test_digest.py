"""The digest covers exactly what a run uses: each step, each used setting and the wire version."""

import json
from dataclasses import replace
from itertools import product

import pytest
from safetensors import safe_open

from secure_fed import InputError, Study
from secure_fed.audit.logs import Log
from secure_fed.coordinator.progress import read_progress
from secure_fed.plan import registry, stored
from secure_fed.plan.plan import digest_of
from secure_fed.plan.steps import Field, Release
from secure_fed.study import compiler
from secure_fed.study.stored_plan import read_plan
from tests import examples
from tests.slow import slow_except

TRAINING = (*examples.METHODS, "fedsgd", "centroids")
OTHER_VALUES = {
    "seed": 5,
    "rounds": 4,
    "data.image_size": 64,
    "data.channels": 1,
    "target.rows": 999,
    "target.share": True,
    "evaluation.holdout": 0.3,
    "evaluation.threshold": 0.3,
    "model.pretraining": "timm",
    "training.epochs": 2,
    "training.batch_size": 7,
    "training.learning_rate": 0.011,
    "training.head_rate_factor": 3.0,
    "training.target_batch_size": 7,
    "training.target_learning_rate": 0.011,
    "training.balance_classes": True,
    "training.momentum": 0.3,
    "training.weight_decay": 0.2,
    "aggregation.threshold": 3,
    "aggregation.max_weight_ratio": 1.0,
    "aggregation.bits": 16,
    "aggregation.update_bound": 7.0,
    "aggregation.statistics_bound": 7.0,
    "privacy.delta": 1e-6,
    "privacy.clip_norm": 3.0,
    "privacy.refreshes": 1,
    "privacy.weights_share": 0.1,
    "privacy.head_share": 0.1,
    "privacy.evaluation_share": 0.1,
    "privacy.colluders": 0,
    "privacy.min_cell": 33,
    "copa.confidence": 0.7,
    "copa.peer_weight": 0.2,
    "copa.target_epochs": 3,
    "gala.temperature": 3.0,
}


def is_stored(plan, key):
    section, _, last = key.rpartition(".")
    return last in (plan.agreed.get(section, {}) if section else plan.agreed)


@pytest.mark.parametrize(
    ("method", "epsilon"),
    slow_except(
        product([*TRAINING, "glm", "statistics"], [None, 8.0]),
        ("gala", None),
        ("copa", 8.0),
        ("fedsgd", 8.0),
        ("glm", 8.0),
        ("statistics", 8.0),
    ),
)
def test_a_stored_key_changes_the_digest_and_no_other_key_changes_the_run(
    table_study, tmp_path, repeat_noise, method, epsilon
):
    keys = {"method": method, "privacy.epsilon": epsilon, "evaluation.holdout": 0.2}
    if method in TRAINING:
        keys["rounds"] = 1 if method == "centroids" else 2
    else:
        table_study = Study({k: v for k, v in table_study.as_written.items() if k != "rounds"})
    study, unused = table_study.replace(keys), {}
    for key, value in OTHER_VALUES.items():
        try:
            changed = study.replace({key: value})
            is_used = is_stored(changed.compiled.plan, key)
        except InputError:
            continue
        if changed.digest == study.digest:
            assert not is_used, key
            unused[key] = value
        else:  # the total's bound follows from the clip norm, even with no DP
            assert is_used or (method, key) == ("fedsgd", "privacy.clip_norm"), key
    assert {"data.image_size", "aggregation.statistics_bound"} <= unused.keys()
    assert ("gala.temperature" in unused, "privacy.delta" in unused) == (
        method != "gala",
        not epsilon,
    )
    if epsilon and method not in ("copa", "gala"):
        return  # runs with DP are slow, and these two have the most releases
    unused.pop("target.share", None)
    outcomes = []
    for name, more in (("plain", {}), ("changed", unused)):
        repeat_noise()
        model = examples.run(study, tmp_path / name, more)
        metrics = json.loads((tmp_path / name / "metrics.json").read_text())
        outcomes.append((model, metrics["results"], metrics["rounds"], metrics["study_digest"]))
    assert outcomes[0] == outcomes[1]


CHANGES = {
    "another tensor": lambda step: replace(
        step, sums=[replace(step.sums[0], name="x"), *step.sums[1:]]
    ),
    "a wider bound": lambda step: replace(
        step, sums=[replace(s, bound=2 * s.bound) for s in step.sums]
    ),
    "a further broadcast": lambda step: replace(step, fields=[*step.fields, Field("more")]),
    "other rounds": lambda step: replace(step, rounds=(1,) if step.rounds != (1,) else None),
    "another release": lambda step: replace(
        step, releases=[replace(r, sensitivity=9.0) for r in step.releases or [Release("more")]]
    ),
}


@pytest.mark.parametrize("method", TRAINING)
def test_a_change_to_any_step_changes_the_digest(table_study, monkeypatch, method):
    keys, with_bounds = {"method": method, "evaluation.holdout": 0.2}, compiler.with_bounds
    plan = table_study.replace(keys).compiled.plan

    def digest_with(change, number):
        def changed(terms, steps):
            return tuple(
                change(step) if n == number else step
                for n, step in enumerate(with_bounds(terms, steps))
            )

        monkeypatch.setattr(compiler, "with_bounds", changed)
        return table_study.replace(keys).compiled.plan.digest

    for number in range(len(plan.steps)):
        assert digest_with(lambda step: replace(step, meaning="reworded"), number) == plan.digest
        assert plan.digest not in {digest_with(change, number) for change in CHANGES.values()}


def test_the_wire_version_is_in_the_digest(table_study, monkeypatch):
    agreed = table_study.compiled.plan.agreed
    monkeypatch.setattr(stored, "WIRE_VERSION", 99)
    assert table_study.replace({}).digest != digest_of(agreed).hex()
    with pytest.raises(InputError, match="wire version 3, and this release 99"):
        read_plan(agreed)


def test_a_stored_plan_means_the_same_after_a_default_has_changed(table_study, monkeypatch):
    plan = table_study.replace({"method": "gala", "privacy.epsilon": 3}).compiled.plan
    other = replace(
        plan.declaration,
        steps=registry.built_in("fedavg").steps,
        defaults=lambda draft: plan.declaration.defaults(draft) | {"model.initial_scale": 3.0},
    )
    monkeypatch.setattr(registry, "built_in", lambda name: other if name == "gala" else None)
    read = read_plan(json.loads(json.dumps(plan.agreed)))
    assert stored.store(read, read.steps, adapts=read.adapts, replayed=True) == plan.agreed["plan"]
    assert read.model.model_dump(exclude_none=True) == plan.agreed["model"]
    assert (read.training, read.network, read.options) == (
        plan.training,
        plan.network,
        plan.options,
    )


def test_ledgers_checkpoints_and_models_hold_the_plan_whole(table_study, tmp_path):
    examples.run(study := table_study.replace({"rounds": 1}), run := tmp_path / "run")
    with safe_open(run / "model.safetensors", "np") as file:
        in_model = json.loads(file.metadata()["secure-fed"])["plan"]
    in_ledger = json.loads(Log.read(run / "sites/a/ledger.sqlite").header.study)
    in_checkpoint = read_progress(run / "coordinator/checkpoint.safetensors").plan
    assert {digest_of(each).hex() for each in (in_model, in_ledger, in_checkpoint)} == {
        study.digest
    }
