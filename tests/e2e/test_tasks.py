"""Each task as a user runs it: init, simulate, predict, evaluate, export and audit."""

import csv
import json
import tomllib
from itertools import product

import numpy as np
import pytest
import torch
from sklearn import metrics

from benchmarks import rare_outcome, survival
from benchmarks.parties import Deployment
from secure_fed import InputError, Study, load_model
from secure_fed.data.read import read as read_rows
from tests import examples
from tests.outcomes import INIT, write_hospitals
from tests.slow import slow_except

COLUMNS = {
    "classification": ["id", "prediction", "p_no", "p_yes"],
    "multilabel": ["id", "prediction_ill", "prediction_cough", "p_ill", "p_cough"],
    "regression": ["id", "prediction"],
    "survival": ["id", "risk"],
}
GOOD = {
    "classification": ("auc", 0.9),
    "multilabel": ("auc", 0.88),
    "regression": ("r2", 0.8),
    "survival": ("concordance", 0.78),
}


def drafted(command, folder, task, *more, **options):
    status, _, err = command("init", *write_hospitals(folder, task, **options), *INIT[task], *more)
    assert (status, err) == (0, "")
    return Study.load(folder / "study.toml")


def table(path):
    return list(csv.DictReader(path.open()))


def read(path):
    return json.loads((path / "metrics.json").read_text())


@pytest.mark.parametrize("task", INIT)
def test_from_init_to_export(command, tmp_path, task):
    drafted(command, tmp_path, task, "--target", "outside.csv")
    keys = ["--set", "rounds=6", "--set", "method=fedavg", "--set", "evaluation.holdout=0.2"]
    status, out, _ = command("simulate", "study.toml", "--out", "run", *keys)
    assert status == 0
    assert "95% intervals" in out
    assert command("evaluate", "run", "outside.csv", "--out", "outside")[0] == 0
    (name, good), run, outside = GOOD[task], read(tmp_path / "run"), read(tmp_path / "outside")
    assert outside[name] == pytest.approx(run[name], abs=1e-4)
    assert good < outside[name] < outside["intervals"][name][1]
    assert f"{outside[name]:.3f}" in (tmp_path / "outside/report.html").read_text()

    assert command("predict", "run", "outside.csv", "--out", "p.csv")[0] == 0
    rows, model = table(tmp_path / "p.csv"), load_model(tmp_path / "run")
    assert list(rows[0]) == COLUMNS[task]
    assert command("export", "run", "--out", "model.pt2")[0] == 0
    outputs = torch.export.load(tmp_path / "model.pt2").module()(model.read("outside.csv"))
    last = {  # as the docs tell a user of the exported program to find it
        "classification": lambda: outputs.softmax(1)[:, 1],
        "multilabel": lambda: outputs.sigmoid()[:, 1],
        "regression": lambda: outputs[:, 0],
        "survival": lambda: (1 - (1 - outputs.sigmoid()).cumprod(1)).mean(1),
    }[task]()
    written = [float(row[COLUMNS[task][-1]]) for row in rows]
    assert written == pytest.approx(last.tolist(), rel=1e-4, abs=1e-6)
    assert command("audit", "run")[0] == 0


@pytest.mark.parametrize(
    ("task", "method", "noise"),
    [
        pytest.param("multilabel", "fedavg", "own", marks=pytest.mark.slow),
        pytest.param("regression", "copa-dg", "own", marks=pytest.mark.slow),
        ("survival", "fedsgd", "shared"),
    ],
)
def test_under_dp_a_task_is_learnt_and_scored(command, tmp_path, task, method, noise):
    study = drafted(command, tmp_path, task, rows=700)
    keys = {"method": method, "rounds": 4, "privacy.epsilon": 8.0, "privacy.noise": noise}
    examples.run(study, tmp_path / "run", keys)
    name, good = GOOD[task]
    assert read(tmp_path / "run")["scored_on"] == "held-out rows"
    assert name not in read(tmp_path / "run")["intervals"]
    assert command("evaluate", "run", "outside.csv", "--out", "outside")[0] == 0
    assert read(tmp_path / "outside")[name] > good - 0.1


@pytest.mark.parametrize(
    ("task", "patients"),
    slow_except(product(INIT, [False, True]), *product(INIT, [False]), ("classification", True)),
)
def test_with_almost_no_noise_held_out_sums_give_the_score(command, tmp_path, task, patients):
    more = ["--patient", "patient"] if patients else []
    study = drafted(command, tmp_path, task, *more, patients=patients)
    keys = {"method": "fedsgd", "rounds": 10, "privacy.epsilon": 100.0, "evaluation.holdout": 0.5}
    examples.run(study, tmp_path / "run", keys | {"privacy.evaluation_share": 0.3})
    assert command("evaluate", "run", "outside.csv", "--out", "outside")[0] == 0
    name, run, outside = GOOD[task][0], read(tmp_path / "run"), read(tmp_path / "outside")
    assert run["scored_rows"] > 50
    if task != "regression":  # a good fit's errors are smaller than even this noise
        assert run[name] == pytest.approx(outside[name], abs=0.15)


def test_thresholds_and_patients(command, tmp_path):
    study = drafted(command, tmp_path, "classification", "--patient", "patient", patients=True)
    examples.run(
        study, tmp_path / "run", {"rounds": 3, "evaluation.threshold": 0.123, "privacy.min_cell": 1}
    )
    held_out = read(tmp_path / "run")
    assert held_out["threshold"] == 0.123
    assert "auc" in held_out["intervals"]
    assert command("predict", "run", "outside.csv", "--out", "p.csv", "--threshold", 0.2)[0] == 0
    rows, truth = table(tmp_path / "p.csv"), [row["ill"] for row in table(tmp_path / "outside.csv")]
    called = [row["prediction"] for row in rows]
    assert called == ["yes" if float(row["p_yes"]) >= 0.2 else "no" for row in rows]
    assert command("evaluate", "run", "outside.csv", "--out", "e", "--threshold", 0.2)[0] == 0
    found = read(tmp_path / "e")
    assert found["sensitivity"] == metrics.recall_score(truth, called, pos_label="yes")
    assert (found["scored_rows"], found["patients"]) == (150, 50)

    lines = [line.split(",") for line in (tmp_path / "outside.csv").read_text().split()]
    examples.write_csv(tmp_path / "nameless.csv", [line[:3] + line[4:] for line in lines])
    examples.write_csv(tmp_path / "unlabelled.csv", [line[:4] for line in lines])
    assert command("evaluate", "run", "nameless.csv", "--out", "n")[0] == 0
    assert "name no patients" in (tmp_path / "n/report.html").read_text()
    for arguments, message in [
        (["unlabelled.csv", "--out", "u"], "no labels to score the model by; add the column 'ill'"),
        (["outside.csv", "--out", "e"], "e already exists"),
        (["outside.csv", "--out", "u", "--threshold", 20], "between 0 and 1"),
    ]:
        status, _, err = command("evaluate", "run", *arguments)
        assert (status, err.count("\n")) == (2, 1)
        assert message in err
    assert not (tmp_path / "u").exists()


@pytest.mark.parametrize("method", ["copa", "gala"])
def test_a_method_that_needs_classes_refuses_another_task(command, tmp_path, method):
    study = drafted(command, tmp_path, "survival", "--target", "outside.csv")
    with pytest.raises(InputError, match=f"{method} does not support the task survival; use"):
        study.replace({"method": method})
    with pytest.raises(InputError, match="no events in 'status' up to the time"):
        examples.run(
            study,
            tmp_path / "run",
            {"data.positive": ["x"], "data.classes": ["Living", "Deceased", "x"]},
        )


def init_on(command, folder, columns, *arguments):
    rng = np.random.default_rng(0)
    for name in "abc":
        made = {"age": rng.normal(60, 9, 60).round(1), "days": rng.integers(1, 900, 60)}
        made |= {key: v(made) if callable(v) else np.resize(v, 60) for key, v in columns.items()}
        examples.write_csv(folder / f"{name}.csv", [list(made), *zip(*made.values(), strict=True)])
    return command("init", *(w for name in "abc" for w in ("--site", f"{name}.csv")), *arguments)


@pytest.mark.parametrize(
    ("column", "values", "event"),
    [
        ("e", [0.0, 1.0], "1"),
        ("e", [1], "1"),
        ("e", ["Dead", "Living"], "Dead"),
        ("e", ["0:LIVING", "1:DECEASED"], "1:DECEASED"),
        ("CNSR", [0, 1], "0"),
        ("censored", ["no", "yes"], "no"),
    ],
)
def test_init_finds_the_event_and_leaves_out_a_copy_of_the_time(
    command, tmp_path, column, values, event
):
    columns = {column: values, "months": lambda made: made["days"] / 30}
    status, out, _ = init_on(command, tmp_path, columns, "--time", "days", "--label", column)
    data = tomllib.loads((tmp_path / "study.toml").read_text())["data"]
    assert (status, data["positive"], list(data["columns"])) == (0, [event], ["age"])
    assert f"{event!r} is the event" in out


@pytest.mark.parametrize(
    ("columns", "arguments", "message"),
    [
        ({"e": [0]}, "--time days --label e", "'e' has no events"),
        ({"e": [0, 1], "days": [5, -3]}, "--time days --label e", "'days': '-3' is a negative"),
        ({"e": [0, 1]}, "--time e --label days", "'days' has 1"),
        ({"e": [0, 1]}, "--task survival --label e", "give --time"),
        ({"e": [0, 1]}, "--time dais --label e", "no column 'dais'; give --time"),
        ({"e": [0, 1]}, "--time e --label E", "twice"),
        ({"e": [7]}, "--task regression --label e", "'e' has one value"),
        ({"e": ["1", "high"]}, "--task regression --label e", "'high' is not a number"),
        ({"e": [0, 1], "f": [0]}, "--label e --label f", "'f' is the same in all rows"),
        ({"e": [0, 1], "f": [1, 2, 3]}, "--task multilabel --label e,f", "the same two values"),
        ({"e": [1, 2]}, "--time days --label e", "give --event"),
        ({"e": [0, 1]}, "--task ranking --label e", "give one of classification"),
    ],
)
def test_init_names_what_is_wrong(command, tmp_path, columns, arguments, message):
    status, _, err = init_on(command, tmp_path, columns, *arguments.split())
    assert (status, err.count("\n")) == (2, 1)
    assert message in err


def test_images_in_an_archive_may_have_several_labels(command, tmp_path):
    for seed, name in enumerate("abc"):
        made = examples.bars(seed, (16, 16), False, count=60)
        labels = np.stack([made["y"] == 0, made["y"] == 1], 1)
        np.savez(tmp_path / f"{name}.npz", x=made["x"], y=labels)
    sites = [word for name in "abc" for word in ("--site", f"{name}.npz")]
    assert command("init", *sites, "--task", "multilabel")[0] == 0
    keys = {"rounds": 3, "training.batch_size": 12}
    examples.run(Study.load(tmp_path / "study.toml"), tmp_path / "run", keys)
    assert read(tmp_path / "run")["auc"] > 0.9


def test_a_dataset_gives_a_time_and_an_event(tmp_path):
    def study(time):
        x = torch.randn(60, 3, generator=torch.Generator().manual_seed(0))
        items = [(row, (time * float(row[0].neg().exp()), 1)) for row in x]
        data = {"kind": "tensors", "shape": [3], "task": "survival", "classes": [0, 1]}
        sites = {name: {"dataset": items, "rows": 60} for name in "abc"}
        return Study(
            {
                "data": data | {"time_bins": [0.5, 1, 2]},
                "sites": sites,
                "rounds": 8,
                "training": {"batch_size": 8},
            }
        )

    examples.run(study(1), tmp_path / "run", {"privacy.min_cell": 1})
    assert read(tmp_path / "run")["concordance"] > 0.85
    with pytest.raises(InputError, match=r"item 0 .* a time that is not negative"):
        examples.run(study(-1), tmp_path / "bad")


@pytest.mark.parametrize(("outcome", "is_rare"), [([1] + [0] * 14, True), ([1, 0, 0], False)])
def test_init_scales_the_columns_of_a_rare_outcome(command, tmp_path, outcome, is_rare):
    assert init_on(command, tmp_path, {"e": outcome}, "--label", "e")[0] == 0
    study = Study.load(tmp_path / "study.toml")
    age = read_rows(tmp_path / "a.csv", study.compiled.plan.data, "required").x[:, 0]
    assert study["data.prevalence"] == (0.07 if is_rare else 0.3)
    assert study["model.initial_scale"] == (0.2 if is_rare else None)
    if is_rare:
        assert (float(age.mean()), float(age.std())) == pytest.approx((0, 0.5), abs=0.1)
        with pytest.raises(InputError, match="a centre within it"):
            study.replace({"data.columns.age.centre": 1000.0})


@pytest.mark.slow
def test_a_rare_outcome_is_ranked_as_well_as_by_pooled_logistic_regression(tmp_path):
    _, *found = rare_outcome.gaps(tmp_path, 4, ["method=copa", "method=gala"])
    assert min(found) > -0.01


@pytest.mark.slow
@pytest.mark.skipif(not survival.TCGA.exists(), reason="needs ../shared/data/clinical")
def test_concordance_on_tcga_is_that_of_the_pooled_rows(tmp_path):
    study = survival.tcga_study(tmp_path)
    linear = study.replace({"model.name": "linear"})
    found = survival.federated(linear, tmp_path / "linear")
    assert found == pytest.approx(survival.pooled(linear, 6), abs=0.01)
    assert survival.federated(study, tmp_path / "mlp") > max(0.83, survival.pooled(study) - 0.01)


@pytest.mark.slow
def test_survival_is_deployed_under_dp(command, tmp_path):
    drafted(command, tmp_path, "survival", rows=700)
    keys = {"method": "fedsgd", "rounds": 4, "privacy.epsilon": 8.0}
    deployment = Deployment(tmp_path / "study.toml", keys)
    assert set(deployment.run().values()) == {0}
    assert deployment.metrics()["concordance"] > 0.7
