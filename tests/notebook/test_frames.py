"""Data in memory gives what the same data gives as a file."""

import csv
import pickle
import runpy
import shutil
import sys
import traceback
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
import pytest
import torch
from safetensors.numpy import load_file, save

import secure_fed
from secure_fed import InputError, Study
from secure_fed.app.drafting.draft import draft_study
from secure_fed.app.predict import write_predictions
from secure_fed.app.sweeps.digests import digests_of
from secure_fed.data.read import read
from secure_fed.learning.model import Model
from tests import examples, texts
from tests.notebook.tables import patients, saved, three_sites

COLUMNS = {"weight": {"range": [40, 120]}, "age": {"range": [0, 100]}}  # not in name order
TABLE = {"kind": "table", "label": "outcome", "classes": ["no", "yes"], "columns": COLUMNS}


def study_of(given, data=TABLE, **keys):
    return Study({"method": "fedavg", "data": data, "sites": dict.fromkeys("abc", given)} | keys)


def rows_of(study):
    plan = study.compiled.plan
    return read(plan.sites["a"].source, plan.data, "required").as_tensors()


@pytest.mark.parametrize(
    "options",
    [
        {"label": "outcome"},
        {"label": "outcome", "method": "glm", "leave_out": ["days"]},
        {"label": "outcome", "method": "cox", "time": "days"},
        {"label": "weight", "task": "regression"},
    ],
    ids=str,
)
def test_a_draft_from_frames_is_that_of_init_from_their_files(options, tmp_path, caplog):
    frames, target = three_sites(), patients(4)
    *paths, last = saved(frames | {"t": target}, tmp_path).values()
    remarks = draft_study(paths, last, out=tmp_path / "study.toml", **options)
    from_files = Study.load(tmp_path / "study.toml")
    study = secure_fed.draft(frames, target, out=tmp_path / "own.toml", **options)
    assert study.digest == from_files.digest == Study.load(tmp_path / "own.toml").digest
    assert len(caplog.records) == len(remarks)
    assert digests_of(study) == digests_of(from_files)
    assert digests_of(pickle.loads(pickle.dumps(study))) == digests_of(study)  # noqa: S301


def test_a_run_on_frames_gives_the_model_of_their_files(frames_study, frames_run, tmp_path):
    keys = {f"sites.{name}.path": path for name, path in saved(three_sites(), tmp_path).items()}
    model = save(load_file(frames_run / "model.safetensors"))
    assert examples.run(frames_study, tmp_path / "run", keys) == model


def test_a_draft_asks_what_init_asks_in_pythons_words():
    sites = {n: f.replace({"yes": "left", "no": "right"}) for n, f in three_sites().items()}
    with pytest.raises(InputError, match="event="):
        secure_fed.draft(sites, label="outcome")
    with pytest.raises(InputError, match="no option lable"):
        secure_fed.draft(sites, lable="outcome")
    study = secure_fed.draft(list(sites.values()), label="outcome", event="left")
    assert (study["data.classes"], *study["sites"]) == (
        ["right", "left"],
        "site-1",
        "site-2",
        "site-3",
    )


def test_every_form_of_x_and_y_gives_the_same_rows(tmp_path):
    frame = patients(1)
    expected = rows_of(study_of({"path": saved({"a": frame}, tmp_path)["a"], "rows": 120}))
    x, y = frame[["weight", "age"]], frame["outcome"]
    array, flags = x.to_numpy(float, na_value=np.nan), (y == "yes").to_numpy()
    forms = [
        frame,
        {"path": frame},
        {"dataset": (x, y)},
        (frame, "outcome"),
        frame.set_index("age"),
        pyarrow.Table.from_pandas(frame[["age", "outcome", "weight"]]),
        (x[["age", "weight"]], y.rename("other")),
        (x, y.astype("category").to_frame()),
        (x.to_numpy(), list(y)),
        (array, y.to_numpy(str)),
        (array.tolist(), flags),
        (np.ma.masked_invalid(array), flags.astype(int)[:, None]),
        (torch.tensor(array, requires_grad=True), torch.tensor(flags).float()),
    ]
    for form in forms:
        assert rows_of(study_of(form)).digest() == expected.digest()


def test_a_number_is_a_class_by_its_name_or_else_by_its_place():
    x, y = np.zeros((12, 2)), np.arange(12) % 2 + 1
    for kind in (TABLE, {"kind": "tensors", "shape": [2]}):
        assert rows_of(study_of((x, y), kind | {"classes": ["2", "1"]})).y.tolist() == [1, 0] * 6
        assert rows_of(study_of((x, y), kind | {"classes": [*"abc"]})).y.tolist() == [1, 2] * 6
        flipped = kind | {"classes": ["yes", "no"]}
        assert rows_of(study_of((x, y - 1), flipped)).y.tolist() == [1, 0] * 6


def test_rows_are_counted_as_init_counts_them_and_the_data_is_copied():
    frame = patients(0).assign(who=np.arange(120) // 4)
    frame["outcome"] = frame["outcome"].where(np.arange(120) >= 25)
    study = study_of(frame, target={"path": frame, "private": True})
    before = rows_of(study).digest()
    frame.iloc[30:, frame.columns.get_loc("weight")] = 0
    assert (study["sites.a.rows"], rows_of(study).digest()) == (100, before)
    assert study.replace({"data.patient": "who"})["sites.a.rows"] == 30
    assert study.replace({"sites.a": patients(0, 333)})["sites.a.rows"] == 340
    assert study.replace({"target": frame})["target.private"]
    assert study_of({"path": frame, "rows": 77})["sites.a.rows"] == 77
    tensors = {"kind": "tensors", "shape": [1], "classes": ["a", "b"]}
    assert study_of({"dataset": [([0.0], 1)] * 41}, tensors)["sites.a.rows"] == 50


def test_images_in_arrays_are_drafted_and_read_as_their_npz_files(image_study, tmp_path):
    *sites, target = (np.load(tmp_path / f"{name}.npz") for name in [*"abcd", "target"])
    pairs = {
        n: (torch.tensor(f["x"]), pd.Series(f["y"])) for n, f in zip("abcd", sites, strict=True)
    }
    study = secure_fed.draft(pairs, (target["x"], target["y"]))
    assert study.digest == Study.load(tmp_path / "study.toml").digest
    assert digests_of(study) == digests_of(image_study)


@pytest.mark.parametrize("shape", [(3, 64), (128,)], ids=["signals", "embeddings"])
def test_other_arrays_are_drafted_and_read_as_their_npz_files(shape, tmp_path):
    rng, pairs, paths = np.random.default_rng(0), {}, []
    for name in "abc":
        x, y = rng.normal(40, 9, (60, *shape)), rng.choice(["sit", "run", "walk"], 60)
        np.savez(path := tmp_path / f"{name}.npz", x=x, y=y, who=(who := np.arange(60) // 3))
        pairs[name] = torch.tensor(x), pd.DataFrame({"who": who, "activity": y})
        paths.append(path)
    study, from_files = (secure_fed.draft(given, patient="who") for given in (pairs, paths))
    assert (study.digest, digests_of(study)) == (from_files.digest, digests_of(from_files))
    assert study_of(pairs["a"], study.as_written["data"])["sites.a.rows"] == 20
    model = Model(study.compiled.plan.data, study.compiled.plan.model).eval()
    expected = model.predict(path)
    for given in (x, torch.tensor(x), model.read(x).clone()):
        assert torch.equal(model.predict(given), expected)


@pytest.mark.slow
def test_lists_of_texts_are_drafted_and_read_as_a_table_of_them(tmp_path):
    rng, encoder = np.random.default_rng(0), texts.tiny_encoder()
    notes = [[" ".join(rng.choice(texts.FILLERS, 9)) for _ in range(60)] for _ in "abct"]
    pairs = {name: (own, [0, 1] * 30) for name, own in zip("abc", notes, strict=False)}
    frames = {name: pd.DataFrame({"text": x, "label": y}) for name, (x, y) in pairs.items()}
    paths = saved(frames | {"t": pd.DataFrame({"text": notes[3]})}, tmp_path)
    target = paths.pop("t")
    from_files = secure_fed.draft(paths, target, text="text", label="label", encoder=encoder)
    study = secure_fed.draft(pairs, notes[3], encoder=encoder)
    assert (study["data.kind"], study.digest) == ("text", from_files.digest)
    plans = study.compiled.plan, from_files.compiled.plan
    assert len({read(plan.target.source, plan.data, "optional").digest() for plan in plans}) == 1


def test_arrays_are_drafted_as_a_table_of_numbered_columns(tmp_path):
    rng = np.random.default_rng(0)
    x = np.insert(rng.normal(50, 9, (300, 11)), 3, 7, axis=1)  # the constant column is left out
    y = np.stack([rng.exponential(9, 300), rng.integers(2, size=300)], 1)
    study = secure_fed.draft({"abc"[n]: (x[n::3], y[n::3]) for n in range(3)}, task="survival")
    assert "column_3" not in study["data.columns"]
    assert np.array_equal(rows_of(study).y, y[::3])
    examples.run(study, tmp_path, {"rounds": 1})
    model, frame = secure_fed.load_model(tmp_path), pd.DataFrame(x).add_prefix("column_")
    assert torch.equal(model.predict(x), model.predict(frame))
    assert torch.equal(model.predict(torch.tensor(x)), model.predict(frame))


def test_predict_and_evaluate_take_what_a_study_takes(frames_run, tmp_path):
    model, frame = secure_fed.load_model(frames_run), patients(5)
    path = saved({"new": frame}, tmp_path)["new"]
    write_predictions(frames_run, path, tmp_path / "p.csv", force=False)
    with (tmp_path / "p.csv").open() as file:
        written = [float(row["p_yes"]) for row in csv.DictReader(file)]
    in_order = frame[[name for name in patients(0) if name in model._data.columns]]
    prepared = secure_fed.load_model(frames_run).read(path)  # by another copy of the model
    records = frame.astype({"dose": str}).to_dict("records")
    for given in (frame, path, model.read(frame), prepared, in_order.to_numpy(), records):
        assert model.predict(given)[:, 1].tolist() == pytest.approx(written, abs=1e-7)
    with_blank = frame.reset_index(drop=True).reindex([0, -1, 1])
    assert model.predict(with_blank)[::2, 1].tolist() == pytest.approx(written[:2], abs=1e-6)
    pair = frame.drop(columns="outcome"), frame["outcome"]
    scores = [
        secure_fed.evaluate(frames_run, d, tmp_path / n) for n, d in (("m", pair), ("f", path))
    ]
    assert scores[0]["auc"] == scores[1]["auc"] > 0.7
    alone = secure_fed.load_model(shutil.copy(frames_run / "model.safetensors", tmp_path))
    with pytest.raises(InputError, match="does not record their order"):
        alone.predict(in_order.to_numpy())


def test_a_tensor_that_may_be_raw_or_prepared_is_not_guessed_at(tmp_path):
    x, columns = torch.rand(40, 2), {name: {"range": [0, 1]} for name in "ba"}
    examples.run(study_of((x, x[:, 0] > 0.5), TABLE | {"columns": columns}, rounds=1), tmp_path)
    model = secure_fed.load_model(tmp_path)
    assert torch.equal(model.predict(model.read(x)[torch.arange(40)]), model.predict(x.numpy()))
    with pytest.raises(InputError, match=r"give x\.numpy"):
        model.predict(x)


def secret_frame():
    return pd.DataFrame({"weight": [77.25] * 12, "age": ["Quenby"] * 12, "outcome": ["yes"] * 12})


def without_header():
    frame = secret_frame()
    return frame.set_axis(list(frame.iloc[0]), axis=1)


FAULTS = {
    r"row 0 \(counted from 0\), column 'age': the value is not a number": secret_frame,
    "looks like a row of data": without_header,
    "X has 12 rows, and y has 2": lambda: (secret_frame(), ["Quenby", "Quenby"]),
    "same index in different orders": lambda: (secret_frame(), secret_frame()["age"][::-1]),
    "cannot be read as rows": lambda: ([[77.25], [77.25, 1]], [0, 1]),
    "text is valid Unicode": lambda: secret_frame().assign(
        age=pd.Series(["Quenby\ud800"], dtype=object)
    ),
    "the study has 2 columns": lambda: (secret_frame().to_numpy(), [0] * 12),
    "y does not have the study's label": lambda: (secret_frame(), secret_frame().to_numpy()),
    "y names no column": lambda: (secret_frame(), "Quenby"),
    "sites.a.table is given an array or a DataFrame": lambda: {"table": secret_frame()},
    "sites.a is a list": lambda: secret_frame().to_dict("records"),
    "has no column 'outcome'": lambda: secret_frame()[["weight", "age"]],
}


@pytest.mark.parametrize("message", FAULTS)
def test_an_error_names_the_fault_and_shows_no_value(message):
    with pytest.raises(InputError, match=message) as refusal:
        rows_of(study_of(FAULTS[message]()))
    shown = "".join(traceback.format_exception(refusal.value)) + repr(refusal.value)
    assert "Quenby" not in shown
    assert "77.25" not in shown


def test_no_repr_shows_a_value():
    study = study_of(secret_frame().assign(age=50))
    shown = repr([study, study.as_written, study["sites"], study.compiled, rows_of(study)])
    assert "77.25" not in shown
    assert "tensor(" not in shown


@pytest.mark.parametrize("line", ["Quenby,63,yes", "Quenby;63;yes", "Quenby,tall,yes"])
def test_a_file_without_a_header_does_not_have_its_first_row_shown(line, tmp_path):
    paths = [tmp_path / f"{name}.csv" for name in "abc"]
    for path in paths:
        path.write_text(f"{line}\n" + f"{line.replace('Quenby', 'Other')}\n" * 20)
    attempts = [
        lambda: rows_of(study_of({"path": paths[0], "rows": 20})),
        lambda: secure_fed.draft(paths),
        lambda: secure_fed.draft(paths, label="outcome"),
    ]
    for attempt in attempts:
        with pytest.raises(InputError, match="looks like a row of data") as refusal:
            attempt()
        assert "Quenby" not in str(refusal.value)


def test_a_cell_that_swallowed_its_row_is_not_shown(tmp_path):
    (path := tmp_path / "a.csv").write_text('weight,age,outcome\n70,50,no\n"70,Quenby,no",50,no\n')
    with pytest.raises(InputError, match="line 3, column 'weight': the cell is not a number"):
        rows_of(study_of({"path": path, "rows": 20}))


def test_a_callback_can_stop_a_run_and_the_run_shows_itself_escaped(tmp_path):
    frame, seen = patients(0).replace({"yes": "<script>"}), []
    study = study_of(frame, TABLE | {"classes": ["no", "<script>"]}, rounds=2)

    def stop(figures):
        seen.append(figures)
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        secure_fed.simulate(study, out := tmp_path / "<b>", progress=False, on_round=stop)
    run = secure_fed.simulate(study, out, resume=True, progress=False, on_round=seen.append)
    assert [(f.round, f.scores["accuracy"]) for f in seen] == [
        (each["round"], each["accuracy"]) for each in run.metrics["rounds"]
    ]
    steps = [step for step in run.metrics["steps"] if step["round"] == 2]
    assert seen[1].bytes_up == sum(step["bytes_up"] for step in steps) > 0
    shutil.rmtree(out)
    html = run._repr_html_()
    assert f"AUC {run.metrics['auc']:.3f}" in html
    assert "&lt;b&gt;/report.html" in html
    assert "<script>" not in html


def test_the_example_writes_each_round_to_tensorboard(tmp_path, monkeypatch, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setattr(sys, "argv", ["notebook.py", str(tmp_path)])
    run = runpy.run_path(str(Path(__file__).parents[2] / "examples/notebook.py"))["run"]
    points = EventAccumulator(str(tmp_path / "board")).Reload().Scalars("accuracy")
    expected = {each["round"]: each["accuracy"] for each in run.metrics["rounds"]}
    assert {point.step: point.value for point in points} == pytest.approx(expected)
    assert float(capsys.readouterr().out.split()[-1]) > 0.75


@pytest.mark.slow
def test_a_sweep_sends_frames_to_its_workers(frames_study, frames_run, tmp_path):
    rows = secure_fed.sweep(frames_study, tmp_path, epsilon=[np.inf], seeds=1, workers=1)
    assert [row["status"] for row in rows] == ["ok"]
    found = load_file(next(tmp_path.glob("runs/*/model.safetensors")))
    assert save(found) == save(load_file(frames_run / "model.safetensors"))
