"""Whole runs with a formula, from a study's file to predictions."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import tomlkit

from secure_fed import InputError, Study, load_model, simulate
from secure_fed.clients.dataset import load_site_data
from secure_fed.reports.wording import description_of
from tests.expressions.registry import COLUMNS, DATA, document, registry, saved

FORMULA = "died ~ treated + bs(age, knots=[55]) + sex * log(crp) + cut(end - start, [0, 200, Inf])"


def study_file(folder, frame, **keys):
    sites = {name: {"rows": 500, "path": path.name} for name, path in saved(frame, folder).items()}
    (folder / "study.toml").write_text(tomlkit.dumps(document(sites=sites, **keys)))
    return folder / "study.toml"


@pytest.fixture
def weighted_run(command, tmp_path):
    """A study with no label, whose formula names the outcome."""
    frame = registry().assign(died=lambda own: (own.status == "dead") * 1)
    frame.loc[::50, "died"] = np.nan
    data = {"kind": "table", "columns": COLUMNS | {"died": {"range": [0, 1]}}}
    keys = {"formula": FORMULA, "where": "age >= 30", "weights": "w", "glm": {"sites": "ignored"}}
    study = study_file(tmp_path, frame, data=data, **keys)
    status, said, _ = command("plan", study)
    assert (status, "age >= 30" in said) == (0, True)
    assert command("simulate", study, "--out", tmp_path / "run")[0] == 0
    return tmp_path / "run", frame


def test_a_weighted_model_is_audited_and_predicts(command, weighted_run):
    run, frame = weighted_run
    assert command("audit", run)[0] == 0
    assert "blood pressure" in set(pd.read_csv(run / "balance.csv").variable)
    used = frame.dropna().query("age >= 30")
    spline = "bs(age, knots=[55], lower_bound=18, upper_bound=95)"
    formula = f"died ~ treated + {spline} + sex * np.log(crp) + I(days > 200)"
    pooled = sm.GLM.from_formula(formula, used, family=sm.families.Binomial(), var_weights=used.w)
    new = frame[["treated", "age", "sex", "crp", "start", "end"]]
    new.to_csv("new.csv", index=False)
    assert command("predict", run, "new.csv", "--out", "risks.csv")[0] == 0
    expected = pooled.fit().predict(frame)
    assert pd.read_csv("risks.csv").iloc[:, -1].to_numpy() == pytest.approx(expected, abs=2e-3)


@pytest.mark.slow
def test_its_onnx_file_derives_the_same_terms(command, weighted_run):
    onnxruntime, (run, frame) = pytest.importorskip("onnxruntime"), weighted_run
    assert command("export", run, "--out", "model.onnx")[0] == 0
    feeds = {name: frame[name].to_numpy(float) for name in ("treated", "age", "crp")}
    feeds |= {
        day: (frame[day] - pd.Timestamp(0)).dt.days.to_numpy(float) for day in ("start", "end")
    }
    feeds["sex"] = frame.sex.to_numpy(object)
    (found,) = onnxruntime.InferenceSession("model.onnx").run(None, feeds)
    np.testing.assert_allclose(found, load_model(run).predict(frame), atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"method": "statistics", "formula": "~ log(crp) + sex + age"},
        {"method": "cox", "formula": "Surv(end - start, status) ~ sex + log(crp)", "weights": "w"},
    ],
)
def test_the_attacks_run_on_the_derived_table(command, tmp_path, keys):
    study = study_file(tmp_path, registry(), where="age >= 30", **keys)
    status, said, _ = command("attack", study, "--out", tmp_path / "attacks")
    assert (status, "SUCCEEDS" in said) == (0, False)
    assert (tmp_path / "attacks" / "attacks.json").exists()


def test_training_reads_only_the_cohort(tmp_path):
    frame = registry()
    frame.loc[0, "crp"] = 400  # the condition sees it as it is, though the model's input is clipped
    data = {k: v for k, v in DATA.items() if k in ("kind", "label", "classes", "columns")}
    where = "(age >= 60 or crp > 350) and stage != 'I'"
    path = study_file(tmp_path, frame.assign(stage="II"), method="fedavg", data=data, where=where)
    plan = Study.load(path).compiled.plan
    rows = sum(map(len, load_site_data(plan, "s0", tmp_path / "s0.csv")))
    assert rows == len(frame.query("site == 0 and (age >= 60 or crp > 350)"))
    assert where in description_of(plan)[0]
    assert plan.digest != Study.load(path, {"where": "age >= 60"}).compiled.plan.digest


@pytest.mark.parametrize(("meeting", "method"), [(3, "fedavg"), (0, "gala")])
def test_under_dp_no_refusal_tells_how_many_rows_meet_where(tmp_path, meeting, method):
    frame = registry().assign(stage="II")
    frame.loc[frame.site == 0, "age"] = 40
    frame.loc[frame.index[frame.site == 0][:meeting], "age"] = 70
    data = {k: v for k, v in DATA.items() if k in ("kind", "label", "classes", "columns")}
    keys = {"method": method, "data": data, "where": "age >= 60", "rounds": 1}
    path = study_file(tmp_path, frame, **keys, target={"path": "s1.csv"})
    with pytest.raises(InputError, match="where"):
        load_site_data(Study.load(path).compiled.plan, "s0", tmp_path / "s0.csv")
    study = Study.load(path, {"privacy.epsilon": 3, "data.reviewed": True})
    run = simulate(study, tmp_path / "run", progress=False)
    assert load_model(run.path).predict(tmp_path / "s1.csv").isfinite().all()
