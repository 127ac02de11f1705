"""Whole runs from files, through the real sums."""

import json
import re
import tomllib

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch

from benchmarks.parties import Deployment
from secure_fed import Study, load_model, simulate
from secure_fed.coordinator.monitor import Monitor
from tests import examples
from tests.analyses.cohorts import assert_same, cohort, design, pooled
from tests.e2e.test_examples import shell

NAMES = {"binomial": [], "poisson": [], "cox": ["--time", "months"]}


def sites_of(frame, folder):
    arguments = []
    for site, part in frame.groupby("site"):
        part.drop(columns="site").to_csv(folder / f"s{site}.csv", index=False)
        arguments += ["--site", folder / f"s{site}.csv"]
    return [*arguments, "--label", "y"]


def draft(command, folder, family, frame, method=None):
    method = method or ("cox" if family == "cox" else "glm")
    assert command("init", *sites_of(frame, folder), *NAMES[family], "--method", method)[0] == 0
    return Study.load(folder / "study.toml", {"glm.family": family} if method == "glm" else {})


def coefficients(run):
    table = pd.read_csv(run / "coefficients.csv", index_col="term")
    assert list(table) == ["estimate", "standard_error", "low", "high", "p"]
    return {term: row.tolist() for term, row in table.iterrows()}


def test_an_interrupted_sum_is_tried_again_and_a_stopped_run_resumes(command, tmp_path):
    frame = cohort("cox", sites=4)
    dropouts = [{"site": "s1", "round": 1, "step": "cohort"}, {"site": "s2", "round": 3}]
    study = draft(command, tmp_path, "cox", frame).replace({"simulation.dropouts": dropouts})

    class Stopping(Monitor):
        def round_finished(self, record):
            self.stop_requested = record.round == 2

    with pytest.raises(KeyboardInterrupt):
        examples.run(study, tmp_path / "run", monitor=Stopping())
    run = simulate(study, tmp_path / "run", resume=True, progress=False)
    assert_same(coefficients(run.path), pooled("cox", frame))
    sums = [step for step in run.metrics["steps"] if step["is_sum"]]
    assert sum(step["attempts_repeated"] for step in sums) == 2
    assert {step["survivors"] for step in sums} == {4}
    status, said, _ = command("audit", run.path)
    assert (status, "its gradient and its Hessian" in said) == (0, True)

    frame.to_csv(tmp_path / "all.csv", index=False)
    assert command("predict", run.path, "all.csv", "--out", "risks.csv")[0] == 0
    effect = design(frame) @ [coefficients(run.path)[term][0] for term in design(frame)]
    assert pd.read_csv("risks.csv").risk.corr(effect, "spearman") > 0.99999
    model = load_model(run)
    survival = torch.sigmoid(-model(model.read("all.csv"))).cumprod(1)
    assert (1 - survival.mean(1)).tolist() == pytest.approx(pd.read_csv("risks.csv").risk)


@pytest.mark.parametrize("family", ["binomial", pytest.param("poisson", marks=pytest.mark.slow)])
def test_a_model_predicts_as_statsmodels_does_and_is_exported(command, tmp_path, family):
    frame = cohort(family).assign(unused=lambda f: f.index % 7)
    keys = {"glm.columns": ["age", "ward"], "evaluation.path": tmp_path / "s0.csv"}
    study = draft(command, tmp_path, family, frame).replace(keys)
    run = simulate(study, tmp_path / "run", progress=False)
    assert run.metrics["scored_rows"] == (frame.site == 0).sum()
    x, kind = design(frame).drop(columns="platelets"), getattr(sm.families, family.title())()
    slopes = [estimate for estimate, _ in pooled(family, frame, x).values()]
    (intercept,) = sm.GLM(frame.y, np.ones(len(x)), kind, offset=x @ slopes).fit().params
    new = frame[["age", "ward"]].assign(age=frame.age * 2)  # beyond its range
    new.assign(age=new.age.where(new.index > 0)).to_csv("new.csv", index=False)
    status, _, warned = command("predict", run.path, "new.csv", "--out", "p.csv")
    assert (status, "1 rows have no value of 'age'" in warned) == (0, True)
    x = x.assign(age=new.age.where(new.index > 0, frame.age.mean()))
    expected = kind.fitted(intercept + x @ slopes).tolist()
    assert pd.read_csv("p.csv").iloc[:, -1].tolist() == pytest.approx(expected, rel=3e-3)

    assert command("export", run.path, "--out", "model.pt2")[0] == 0
    model, program = load_model(run), torch.export.load("model.pt2").module()
    assert torch.equal(program(model.read("new.csv")), model(model.read("new.csv")))


def test_a_caution_is_printed_once_although_the_sites_replay_the_fit(command, tmp_path):
    frame = cohort("binomial")
    draft(command, tmp_path, "binomial", frame.assign(age=frame.age.where(frame.index % 10 > 0)))
    status, _, said = command("simulate", "study.toml", "--out", "run")
    assert (status, said.count("rows were left out")) == (0, 1)


def test_bad_input_leaves_a_message_and_no_numbers(command, tmp_path):
    frame = cohort("cox")
    draft(command, tmp_path, "cox", frame)
    sites_of(frame.assign(platelets=frame.age * 100), tmp_path)
    status, _, said = command("simulate", "study.toml", "--out", "run")
    assert (status, "error: 'platelets' is collinear with 'age'" in said) == (2, True)
    assert not list((tmp_path / "run").glob("*.csv"))
    status, _, said = command("predict", "run", "s0.csv", "--out", "p.csv")
    assert (status, "holds no model" in said) == (2, True)
    sites_of(frame.assign(months=frame.months.where(frame.index != 9, -3)), tmp_path)
    status, _, said = command("simulate", "study.toml", "--out", "again")
    assert (status, "column 'months': '-3.0' is a negative time" in said) == (2, True)


def test_statistics_report_each_odd_cell_and_set_a_later_studys_ranges(command, tmp_path):
    frame = cohort("binomial").astype({"age": object})
    frame["ward"] = frame.ward.replace({"west": "=<b>"})
    frame["seen"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(frame.index % 101, "D")
    study = draft(command, tmp_path, "binomial", frame, "statistics")
    frame.loc[:5, "age"] = ["", ">60", ">60", 500, 500, 500]
    sites = sites_of(frame, tmp_path)
    run = simulate(study, tmp_path / "run", progress=False)
    cells = next(r for r in run.metrics["results"] if "Censored" in r.get("columns", ()))
    assert cells["rows"][0] == ["age", "0", "10 or more", "fewer than 10"]
    table, page = ((run.path / name).read_text() for name in ("statistics.csv", "report.html"))
    assert "\nward,count,'=<b>," in table
    assert re.search(r"\nseen,median,,2020-02-(1[89]|2[01])\n", table)
    assert ("=<b>" in page, "did not see them" in page) == (False, True)
    assert command("init", *sites, "--ranges", run.path, "--out", "later.toml")[0] == 0
    columns = tomllib.loads((tmp_path / "later.toml").read_text())["data"]["columns"]
    assert 80 <= columns["age"]["range"][1] <= 100


@pytest.mark.parametrize(
    ("method", "sites"), [("glm", 4), pytest.param("statistics", 3, marks=pytest.mark.slow)]
)
def test_a_staged_dropout_opens_no_sum(command, tmp_path, method, sites):
    draft(command, tmp_path, "binomial", cohort("binomial", sites=sites), method)
    assert command("attack", "study.toml", "--out", "attacks")[0] == 0
    found, *others = json.loads((tmp_path / "attacks/attacks.json").read_text())
    assert all(each["control_succeeded"] and not each["defended_succeeded"] for each in others)
    assert ("crafted-coefficients" in [each["name"] for each in others]) == (method == "glm")
    assert set(found["figures"]["control"]["by_step"].values()) == {1.0}
    assert set(found["figures"]["defended"]["by_step"].values()) == {0.0}
    assert found["figures"]["defended"]["sums_opened_without_the_site"] == 0


def test_under_dp_a_fit_shares_its_noise_and_goes_on_without_a_site(command, tmp_path):
    frame = cohort("binomial", rows=4000, sites=5)
    keys = {"privacy.epsilon": 8, "privacy.noise": "shared", "aggregation.threshold": 4}
    keys["simulation.dropouts"] = [{"site": "s1", "round": 1}, {"site": "s2", "round": 6}]
    study = draft(command, tmp_path, "binomial", frame).replace(keys)
    run = simulate(study, tmp_path / "run", progress=False)
    for term, (estimate, error) in pooled("binomial", frame).items():
        assert coefficients(run.path)[term][:2] == pytest.approx([estimate, error], abs=3 * error)
    assert "opened with only 4 of the 5 sites" in (run.path / "report.html").read_text()
    assert command("audit", run.path)[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "keys"),
    [("cox", {}), ("cox", {"privacy.epsilon": 8}), ("statistics", {"aggregation.backend": "ckks"})],
)
def test_in_a_deployment(command, tmp_path, method, keys):
    frame = cohort("cox", rows=3000)
    draft(command, tmp_path, "cox", frame, method)
    deployment = Deployment(tmp_path / "study.toml", keys)
    assert set(deployment.run().values()) == {0}
    assert deployment.faults() == []
    written, *others = tmp_path.rglob("coefficients.csv" if method == "cox" else "statistics.csv")
    assert [path.read_text() for path in others] == [written.read_text()] * 3  # one for each site
    for path in others:
        title = "Hazard ratios" if method == "cox" else "Table 1"
        assert title in path.with_name("report.html").read_text()
    if method == "cox":
        assert_same(coefficients(written.parent), pooled("cox", frame), 5 if keys else 0.01)
    else:
        assert f"\nage,mean,,{frame.age.mean():.12g}\n" in written.read_text()


@pytest.mark.slow
def test_the_worked_study(tmp_path):
    shell("clinical/study.sh", tmp_path / "out")
    crude, weighted = (
        np.exp(coefficients(tmp_path / "out/run" / name)["treatment=new"][2:4])
        for name in ("crude", "weighted")
    )
    assert weighted[0] < 0.75 < crude[0] < weighted[1] < 1 < crude[1]
    files = "table-1/statistics", "weighted/balance", "weighted/survival", "by-sex/subgroups"
    assert all((tmp_path / f"out/run/{name}.csv").exists() for name in files)
    assert "for not meeting stage" in (tmp_path / "out/run/report.html").read_text()
    assert "time bin" in (tmp_path / "out/audit.html").read_text()
