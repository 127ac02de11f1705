"""Several analyses in one study."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
import tomlkit

from benchmarks import unmasked
from benchmarks.parties import Deployment
from secure_fed import InputError, Study, load_model
from secure_fed.clients.policy import Policy
from secure_fed.privacy.accounting import plan_privacy
from secure_fed.study.stored_plan import read_plan
from tests.analyses import plans
from tests.analyses.plans import chapters_of, cox, estimates, glm, study_of, table, trial


def assert_near(found, estimate, error):
    assert found == pytest.approx([estimate, error], abs=0.01 * error)


def test_each_analysis_equals_its_pooled_fit_and_they_share_their_sums(tmp_path):
    frame = trial()
    analyses = [
        glm("treated", "arm ~ age + sex"),
        glm("heavy", "weight ~ age + sex"),
        glm("dead", "died ~ arm + age"),
        cox("hazard", "arm + age"),
    ]
    found, sums = chapters_of(study_of(tmp_path, frame, analyses))
    frame = frame.assign(new=(frame.arm == "new") * 1, dead=(frame.died == "yes") * 1)
    for name, term, fit in (
        ("treated", "age", smf.logit("new ~ age + sex + C(site)", frame).fit(disp=0)),
        ("heavy", "age", smf.ols("weight ~ age + sex + C(site)", frame).fit()),
        ("dead", "age", smf.logit("dead ~ new + age + C(site)", frame).fit(disp=0)),
    ):
        assert_near(estimates(found[name])[term], fit.params[term], fit.bse[term])
    fit = sm.PHReg(frame.months, frame[["new", "age"]], frame.dead, strata=frame.site, ties="efron")
    fit = fit.fit()
    assert_near(estimates(found["hazard"])["arm=new"], fit.params[0], fit.bse[0])
    alone = chapters_of(study_of(tmp_path, frame, analyses[-1:]))[1]
    assert sums <= alone + 5


def test_an_analysis_waits_for_its_weights_wherever_it_stands(tmp_path):
    frame = trial()
    analyses = [glm("effect", "weight ~ arm", weights="score"), glm("score", "arm ~ age")]
    found, _ = chapters_of(study_of(tmp_path, frame, analyses))
    frame["new"] = (frame.arm == "new") * 1
    p = smf.logit("new ~ age + C(site)", frame).fit(disp=0).predict()
    weights = np.where(frame.new, 1 / p, 1 / (1 - p))
    fit = smf.wls("weight ~ new + C(site)", frame, weights=weights).fit(cov_type="HC0")
    assert_near(estimates(found["effect"])["arm=new"], fit.params["new"], fit.bse["new"])


def test_a_failure_loses_only_the_analyses_that_need_it(tmp_path):
    frame = trial()
    frame["weight"] = 50 + frame.age / 2
    analyses = [
        glm("nobody", "died ~ arm", where="age > 95"),
        glm("score", "arm ~ age + weight"),
        cox("weighted", "arm", weights="score"),
        cox("crude", "arm"),
    ]
    found, _ = chapters_of(study_of(tmp_path, frame, analyses))
    said = {name: "".join(own.problems) for name, own in found.items()}
    assert said["nobody"].startswith("analysis 'nobody': its cohort is empty")
    assert said["score"].startswith("analysis 'score':")
    assert said["weighted"].startswith("analysis 'weighted': its weights come from 'score'")
    assert (said["crude"], list(estimates(found["crude"]))) == ("", ["arm=new"])


def test_a_site_with_no_row_in_a_cohort_takes_part(tmp_path):
    frame = pd.concat([trial(), trial(100).assign(site=3, sex="male")])
    where = {"where": "sex == 'female'"}
    analyses = [table("t", "~ age | arm", **where), cox("c", "arm", **where)]
    assert plans.problems_of(study_of(tmp_path, frame, analyses)) == {}


def test_the_studys_where_holds_for_every_analysis(tmp_path):
    frame = trial()
    analyses = [table("t", "~ weight", where="sex == 'male' | stage == 'I'")]
    frame.loc[:1, ["age", "weight"]] = 70, 149
    study = study_of(tmp_path, frame, analyses, where="age >= 50 & weight < 140 & age < 80")
    results = plans.coordinated(study)[0].results()
    flow = [str((frame.age < 50).sum()), "under the limit", str((frame.age >= 80).sum())]
    assert [count for _, count in results[2].rows] == ["900", *flow]
    rows = unmasked.file_in(results[-1].results, "statistics.csv")
    expected = len(frame[2:].query("50 <= age < 80 & (sex == 'male' | stage == 'I')"))
    assert ["weight", "count", "", expected] in map(list, rows)


@pytest.mark.parametrize("noise", ["own", pytest.param("shared", marks=pytest.mark.slow)])
def test_under_dp_the_analyses_split_one_budget(tmp_path, noise):
    analyses = [table("t", "~ age | arm"), glm("g", "died ~ arm + age", share=3)]
    privacy = {"epsilon": 8.0, "noise": noise}
    study = study_of(tmp_path, trial(6000), analyses, privacy=privacy)
    spent = plan_privacy(study.compiled.plan, "site0")
    assert 7.9 < spent.epsilon <= 8
    assert sum(r.share for r in spent.releases if r.name.startswith("g/")) == pytest.approx(0.75)
    solver, _ = plans.coordinated(study)
    deviation = spent["g/gradient"].own_deviation * 3**0.5
    assert float(solver.model["g/newton/0/gradient noise"]) == pytest.approx(deviation)
    value, error = estimates(solver.results()[-1])["age"]
    assert 0.0015 < error < 0.003
    assert value == pytest.approx(0.04, abs=0.012)


@pytest.mark.parametrize(
    ("analyses", "keys", "words"),
    [
        ([glm("a", "died ~ height")], {}, "analysis 'a': in formula"),
        ([glm("a", "died ~ age", famly="x")], {}, "analysis 'a': 'famly' .* did you mean family"),
        ([glm("a", "died ~ age", ridge=-1)], {}, "analysis 'a': analyses.a.ridge is -1"),
        ([glm("a", "arm ~ age", weights="a")], {}, "analysis 'a': .* circle"),
        (
            [glm("a", "arm ~ age", weights="b"), glm("b", "sex ~ age", weights="a")],
            {},
            r"analysis 'a': .* circle \('a' from 'b' from 'a'\)",
        ),
        ([cox("a", "arm"), cox("b", "arm", weights="a")], {}, "analysis 'b': .* logistic"),
        (
            [glm("a", "arm ~ age"), cox("b", "arm", weights="a")],
            {"privacy": {"epsilon": 3.0}},
            "analysis 'b': .* DP",
        ),
        ([table("../a")], {}, "cannot name an analysis"),
        ([table("sites")], {}, "cannot name an analysis"),
        ([table("a"), table("A")], {}, "'a' 2 times"),
        ([{"name": "a", "method": "fedavg"}], {}, "analyses.0.method is 'fedavg'"),
        ([table("a")], {"method": "fedavg"}, "train no model"),
        ({"name": "a"}, {}, r"\[\[analyses\]\]"),
    ],
)
def test_a_wrong_plan_gets_one_line(analyses, keys, words):
    sites = {name: {"rows": 100} for name in "abc"}
    with pytest.raises(InputError, match=words) as raised:
        Study({"sites": sites, "data": plans.DATA, "analyses": analyses} | keys)
    assert len(raised.value.problems) == 1


def test_the_plan_is_stored_whole_and_the_policy_judges_each_method(tmp_path):
    analyses = [glm("score", "arm ~ age"), cox("c", "arm", weights="score")]
    study = study_of(tmp_path, trial(90), analyses)
    plan = study.compiled.plan
    stored = read_plan(json.loads(json.dumps(plan.agreed, sort_keys=True)))
    assert [m.plan.digest for m in stored.members] == [m.plan.digest for m in plan.members]
    assert (stored.rounds, stored.steps[-1].meaning) == (plan.rounds, plan.steps[-1].meaning)
    assert study.replace({"analyses.c.where": "age > 40"}).digest != study.digest
    Policy(methods=["glm", "cox"]).check(plan)
    with pytest.raises(InputError, match="does not allow the method cox"):
        Policy(methods=["glm"]).check(plan)


def test_a_run_through_the_protocol(command, tmp_path):
    analyses = [
        glm("men", "died ~ arm", where="sex == 'male'", title="<b>Men</b>"),
        glm("nobody", "died ~ arm", where="age > 95"),
    ]
    study = study_of(tmp_path, trial(300), analyses)
    (tmp_path / "study.toml").write_text(tomlkit.dumps(study.as_written))
    status, _, error = command("simulate", "study.toml", "--out", "run")
    errors = [line for line in error.splitlines() if line.startswith("error")]
    assert (status, len(errors), "analysis 'nobody'" in errors[0]) == (2, 1, True), error
    assert (tmp_path / "run/men/coefficients.csv").exists()
    assert not (tmp_path / "run/nobody").exists()
    assert "&lt;b&gt;Men" in (tmp_path / "run/report.html").read_text()
    for words in ("audit", "run"), ("plan", "study.toml"), ("plan", "study.toml", "--trial"):
        assert command(*words)[0] == 0
    predict = "predict", "run", "site0.csv", "--out", "p.csv"
    for more, words in ((), "--analysis with one of 'men'"), (("--analysis", "nobody"), "'men'"):
        status, _, error = command(*predict, *more)
        assert (status, words in error) == (2, True)
    assert command(*predict, "--analysis", "men")[0] == 0
    expected = load_model(tmp_path / "run/men").predict(tmp_path / "site0.csv")[:, 1]
    assert pd.read_csv("p.csv").iloc[:, -1].tolist() == pytest.approx(expected.tolist())


@pytest.mark.slow
def test_in_a_deployment_each_site_gets_every_analysis(command, tmp_path):
    analyses = [glm("score", "arm ~ age"), cox("effect", "arm", weights="score")]
    study = study_of(tmp_path, trial(450), analyses, where="age >= 40")
    (tmp_path / "study.toml").write_text(tomlkit.dumps(study.as_written))
    deployment = Deployment(tmp_path / "study.toml", {})
    status, out, _ = command("doctor", "study.toml", "--data", "site0.csv")
    assert (status, "analysis 'effect': the model would use" in out) == (0, True), out
    for site in deployment.sites:
        deployment.start(site)
    assert set(deployment.run().values()) == {0}
    own, coordinators = deployment.out("site0"), deployment.out("coordinator")
    for name in "score/model.safetensors", "effect/coefficients.csv", "effect/balance.csv":
        assert (own / name).read_bytes() == (coordinators / name).read_bytes()
    assert "effect, at this site" in (own / "report.html").read_text()
    assert [command(*words)[0] for words in (("audit", own), ("status", own))] == [0, 0]
