"""An ONNX file gives what `predict` gives, from raw values."""

import json
import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch
from torch import nn

import secure_fed
from secure_fed import InputError, Study
from secure_fed.app.onnx_export import tables
from secure_fed.app.onnx_export.writer import as_onnx
from secure_fed.learning.model import Model
from tests import examples
from tests.notebook.tables import patients, three_sites


def session_of(file):
    return onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])


def on_frame(session, frame):
    """Do what the manual does."""
    feeds = {}
    for column in session.get_inputs():
        values = frame[column.name]
        if column.type == "tensor(string)":
            feeds[column.name] = values.astype("string").fillna("").to_numpy(object)
        else:
            if values.dtype.kind == "M":
                values = (values - pd.Timestamp("1970-01-01")).dt.days
            feeds[column.name] = values.to_numpy(float, na_value=np.nan)
    return session.run(None, feeds)[0]


def untrained(data, **model):
    study = Study({"data": data, "sites": {n: {"rows": 50} for n in "abc"}, "model": model})
    made = Model(study.compiled.plan.data, study.compiled.plan.model).eval()
    for weights in made.front.parameters() if model.get("name") == "dinov2-small" else ():
        nn.init.normal_(weights, std=0.2 if weights.ndim == 1 else 0.02)  # it is built empty
    return made


def test_a_tables_file_takes_its_columns_as_they_are(frames_run, command, tmp_path):
    status, out, err = command("export", frames_run, "--out", "model.onnx")
    assert (status, err, "ONNX Runtime" in out) == (0, "", True)
    content = (tmp_path / "model.onnx").read_bytes()
    onnx.checker.check_model(content, full_check=True)
    for folder in (Path(secure_fed.__file__).parent, Path(torch.__file__).parent, tmp_path):
        assert bytes(folder) not in content
    session, model = session_of(content), secure_fed.load_model(frames_run)
    notes = json.loads(session.get_modelmeta().custom_metadata_map["secure-fed"])
    assert notes["classes"] == ["no", "yes"]
    frame = patients(7, 301).assign(
        ward=["EAST", "West", "elsewhere", None, "NA", "north", "?"] * 43
    )
    frame["weight"] *= 1.3
    for part in (frame, frame[:1]):
        np.testing.assert_allclose(on_frame(session, part), model.predict(part), atol=1e-6)


@pytest.mark.slow
def test_codes_catch_alls_scales_and_awkward_names():
    columns = {
        "predictions": {"range": [0, 9], "centre": 2, "scale": 1.5, "missing": [-9, 99]},
        "x": {"categories": ["1", "2", "(any other)"], "missing": ["9"]},
        "größe (cm)": {"categories": ["no", "yes"]},
    }
    data = {"kind": "table", "task": "survival", "label": "y", "time": "t", "columns": columns}
    model = untrained(data | {"classes": ["0", "1"], "time_bins": [1, 2]})
    values = [[-9, 1, True], [99, 9, False], [3, 5, None], [12, None, True]]
    frame = pd.DataFrame(values, columns=list(columns))
    found = on_frame(session_of(as_onnx(model, {})), frame)
    np.testing.assert_allclose(found, model.predict(frame), atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"method": "glm", "label": "outcome"}, marks=pytest.mark.slow),
        pytest.param({"method": "glm", "label": "weight"}, marks=pytest.mark.slow),
        {"method": "cox", "label": "outcome", "time": "days"},
        pytest.param({"task": "regression", "label": "weight"}, marks=pytest.mark.slow),
        pytest.param({"label": ["outcome", "smoker"]}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_formulas_and_other_tasks(options, tmp_path):
    examples.run(secure_fed.draft(three_sites(), leave_out="stage", **options), tmp_path / "run")
    secure_fed.export(tmp_path / "run", tmp_path / "model.onnx")
    found = on_frame(session_of(tmp_path / "model.onnx"), frame := patients(7))
    expected = secure_fed.load_model(tmp_path / "run").predict(frame)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


SLOW = [
    ({"window": [-1000, 400], "channels": 1}, {"name": "cnn", "norm": "group-hbin"}),
    ({"image_size": 48}, {"name": "hog"}),
    ({}, {"name": "resnet18", "freeze": "stage1"}),
    ({"image_size": 28}, {"name": "dinov2-small", "colour": "muted"}),
]


@pytest.mark.parametrize(
    ("data", "network"),
    [({}, {"name": "cnn"}), *(pytest.param(*each, marks=pytest.mark.slow) for each in SLOW)],
    ids=str,
)
def test_images_of_any_size_are_resized_and_scaled_inside(data, network):
    model = untrained({"kind": "images", "classes": [*"abc"], "image_size": 32} | data, **network)
    session = session_of(as_onnx(model, {}))
    for size in ((32, 32), (91, 67), (20, 20)):
        x = examples.bars(0, size, True, count=3)["x"].transpose(0, 3, 1, 2)
        x = x[:, :1] * np.float32(7) - 1100 if "window" in data else x
        np.testing.assert_allclose(session.run(None, {"images": x})[0], model.predict(x), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "network"),
    [
        ({"kind": "signals", "shape": [2, 50], "centres": [900, 0], "scales": [50, 3]}, "cnn1d"),
        ({"kind": "signals", "shape": [2, 50], "scaling": "window"}, "spectra"),
        ({"kind": "tensors", "shape": [2], "centres": [900, 0], "scales": [50, 3]}, "linear"),
    ],
    ids=str,
)
def test_signals_and_embeddings_are_scaled_inside(data, network):
    model = untrained(data | {"classes": [*"abc"]}, name=network)
    x = np.random.default_rng(0).normal([900, 0], [50, 3], (4, *data["shape"][::-1]))
    x = np.moveaxis(x, -1, 1).astype(np.float32)
    found = session_of(as_onnx(model, {})).run(None, {"x": x})[0]
    np.testing.assert_allclose(found, model.predict(x), atol=1e-4)


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


@pytest.mark.slow
def test_a_users_network_takes_tensors_or_is_refused_by_name():
    data = {"kind": "tensors", "shape": [4], "classes": ["a", "b"]}
    model, x = untrained(data, extractor=nn.Linear(4, 3)), torch.randn(5, 4)
    found = session_of(as_onnx(model, {})).run(None, {"x": x.numpy()})[0]
    np.testing.assert_allclose(found, model.predict(x), atol=1e-6)
    with pytest.raises(InputError, match="cannot convert this model to ONNX"):
        as_onnx(untrained(data, extractor=Branching(4, 3)), {})


def test_a_file_that_predicts_otherwise_is_not_written(frames_run, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_scaling", lambda column: (0, 1))
    with pytest.raises(InputError, match="predicts other values"):
        secure_fed.export(frames_run, tmp_path / "model.onnx")
    assert list(tmp_path.iterdir()) == []


def test_without_the_extra_the_command_says_how_to_install_it(frames_run, command, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    status, _, err = command("export", frames_run, "--out", "model.ONNX")
    assert (status, "-m pip install 'onnx>=" in err, err.count("\n")) == (2, True, 1)
