"""Weighted analyses, against the pooled rows."""

import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

from benchmarks.unmasked import file_in
from secure_fed import InputError
from tests.expressions.registry import assert_equal, estimates, plan_of, registry, saved, solved

PROPENSITY = "treated ~ age + stage + log(crp)"
pytestmark = pytest.mark.filterwarnings("ignore:cov_type not fully supported")


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return saved(registry(), tmp_path_factory.mktemp("registry"))


@pytest.fixture(scope="module")
def earlier(paths):
    return solved(plan_of(formula=PROPENSITY), paths)


@pytest.fixture(scope="module")
def frame():
    """The pooled rows, with each patient's probability of treatment and its inverse."""
    own = registry()
    model = sm.Logit.from_formula("treated ~ age + stage + np.log(crp) + C(site)", own)
    own["p"] = model.fit(disp=0).predict()
    return own.assign(iptw=1 / np.where(own.treated, own.p, 1 - own.p), dead=own.status == "dead")


def weighted(paths, earlier, method, formula, **keys):
    plan = plan_of(method, earlier.terms, formula=formula, weights="propensity", **keys)
    return solved(plan, paths, earlier)


def robust_glm(frame, y, weights, family):
    x = np.column_stack([frame.treated, np.equal.outer(frame.site.to_numpy(), range(3))])
    found = sm.GLM(np.asarray(y, float), x, family, var_weights=np.asarray(weights)).fit(
        cov_type="HC0"
    )
    return found.params[:1], found.bse[:1]


@pytest.mark.parametrize(
    ("family", "outcome", "weights"),
    [
        ("binomial", "status", "w"),
        ("gaussian", "`blood pressure`", "w / 1000"),
        ("poisson", "ph.ecog", "1000 * w"),
    ],
)
def test_a_column_of_weights_at_any_scale(paths, frame, family, outcome, weights):
    plan = plan_of(formula=f"{outcome} ~ treated", weights=weights, glm={"family": family})
    y = frame["dead" if outcome == "status" else outcome.strip("`")]
    expected = robust_glm(frame, y, frame.w, getattr(sm.families, family.title())())
    assert_equal(estimates(solved(plan, paths)), *expected)


@pytest.mark.parametrize(
    "keys", [{"estimand": "ATT"}, {"estimand": "ATO"}, {"stabilised": True, "limit": 2.0}]
)
def test_each_estimand(paths, earlier, frame, keys):
    share = np.where(frame.treated, frame.treated.mean(), 1 - frame.treated.mean())
    weights = {
        "ATT": frame.iptw * frame.p,
        "ATO": frame.iptw * frame.p * (1 - frame.p),
        None: np.minimum(frame.iptw * share, 2),
    }[keys.get("estimand")]
    found = estimates(weighted(paths, earlier, "glm", "status ~ treated", weighting=keys))
    assert_equal(found, *robust_glm(frame, frame.dead, weights, sm.families.Binomial()))


def test_the_balance_table_and_the_weighted_table_one(paths, earlier, frame):
    results = weighted(paths, earlier, "statistics", "~ age + sex | treated").results()
    balance = {name: figures for name, *figures in file_in(results, "balance.csv")}
    assert list(balance) == ["age", "log(crp)", "stage=I", "stage=II", "stage=III"]
    arms = [frame[frame.treated == arm] for arm in (1, 0)]
    for start, weights in ((0, [None, None]), (5, [arm.iptw for arm in arms])):
        pairs = list(zip(arms, weights, strict=True))
        means = [np.average(arm.age, weights=w) for arm, w in pairs]
        spread = np.sqrt(np.mean([np.cov(arm.age, aweights=w) for arm, w in pairs]))
        assert balance["age"][start] == pytest.approx((means[0] - means[1]) / spread, abs=5e-4)
    assert balance["age"][0] > 0.4 > 0.05 > abs(balance["age"][5])
    table = {tuple(row[:3]): row[3] for row in file_in(results, "statistics.csv")}
    for (name, key, level), values in {
        ("age", "mean", "treated=1"): arms[0].age,
        ("sex", "share", "M | treated=1"): (arms[0].sex == "M") * 1.0,
    }.items():
        fit = sm.WLS(values.to_numpy(), np.ones(len(values)), arms[0].iptw).fit(cov_type="HC0")
        own = [table[name, key, level], table[name, f"{key}_error", level]]
        assert_equal({name: own}, fit.params, fit.bse)


def partial_likelihood(frame, weights, beta):
    """Efron's, with weights as in R, written out for each time of each site."""
    total, risk = 0.0, weights * np.exp(beta * frame.treated.to_numpy())
    days, dead, sites = frame.days.to_numpy(), frame.dead.to_numpy(), frame.site.to_numpy()
    for site, day in set(zip(sites[dead], days[dead], strict=True)):
        tied = dead & (days == day) & (sites == site)
        left = risk[(days >= day) & (sites == site)].sum()
        left = left - np.arange(tied.sum()) / tied.sum() * risk[tied].sum()
        total += (
            weights[tied] @ np.log(risk / weights)[tied] - weights[tied].mean() * np.log(left).sum()
        )
    return total


def test_a_weighted_hazard_ratio_is_at_the_maximum(paths, earlier, frame):
    solver = weighted(paths, earlier, "cox", "Surv(days, status) ~ treated")
    beta, error = estimates(solver)["treated"]
    at = (beta + step * 0.02 * error for step in (-1, 0, 1))
    before, best, after = (partial_likelihood(frame, frame.iptw.to_numpy(), b) for b in at)
    assert before < best > after
    assert beta == pytest.approx(-0.5, abs=2 * error)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("Rscript"), reason="needs R, with survival")
def test_a_weighted_cox_model_with_a_spline_and_its_curves_equal_rs(
    paths, earlier, frame, tmp_path
):
    terms = "treated + ns(age, knots = c(45, 52, 60, 70), Boundary.knots = c(25, 90))"
    solver = weighted(paths, earlier, "cox", f"Surv(days, status) ~ {terms}")
    frame.assign(dead=frame.dead * 1).to_csv(tmp_path / "all.csv")
    script = f"""library(survival); library(splines); d <- read.csv("all.csv")
    f <- coxph(Surv(days, dead) ~ {terms} + strata(site), d, weights = iptw, robust = TRUE)
    write.csv(data.frame(b = coef(f), e = sqrt(diag(vcov(f)))), "cox.csv")
    d$days <- ceiling(d$days / 100) * 100
    s <- summary(survfit(Surv(days, dead) ~ sex, d, weights = iptw, conf.type = "log-log"))
    write.csv(with(s, data.frame(group = strata, time, surv, std.err, lower)), "curves.csv")"""
    subprocess.run(["Rscript", "-e", script], cwd=tmp_path, check=True, capture_output=True)
    expected = pd.read_csv(tmp_path / "cox.csv")
    assert_equal(estimates(solver), expected.b, expected.e)

    outcome = "Surv(ceiling(days / 100) * 100, status) ~ treated"
    keys = {"cox": {"curves": ["sex"]}, "privacy": {"min_cell": 1}}
    plan = plan_of("cox", earlier.terms, formula=outcome, weights="propensity", **keys)
    rows = file_in(solved(plan, paths, earlier).results(), "survival.csv")
    found = {(group, time): figures for group, time, _, *figures in rows}
    curves = pd.read_csv(tmp_path / "curves.csv").query("time <= 700")
    assert len(curves) == 14
    for _, row in curves.iterrows():
        own = found[row.group, row.time][:2]
        assert own == pytest.approx([row.surv, row.lower], abs=0.01 * row["std.err"])


@pytest.mark.parametrize(
    ("weight", "message"),
    [(3000.0, "weights are extreme.*pmin"), (-1.0, "'w' is negative or infinite for some")],
)
def test_one_bad_weight_gets_one_line(tmp_path, weight, message):
    frame = registry()
    frame.loc[7, "w"] = weight
    solver = solved(plan_of(formula="status ~ treated", weights="w"), saved(frame, tmp_path))
    with pytest.raises(InputError, match=message) as refusal:
        solver.results()
    assert len(refusal.value.problems) == 1
    assert not solver.opened("weighted_moments")
