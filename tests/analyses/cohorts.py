"""Made-up cohorts, and statsmodels' answers on their pooled rows."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

from benchmarks import unmasked
from secure_fed.plan.results import Table

WARDS = ["east", "north", "west"]
COLUMNS = {
    "age": {"range": [20, 90]},
    "platelets": {"range": [1000, 9000]},
    "ward": {"categories": WARDS},
}
TREATED = {"platelets": None, "ward": None, "treated": {"range": [0, 1]}}  # for `confounded`
OUTCOMES = {
    "binomial": {"label": "y", "classes": ["0", "1"]},
    "gaussian": {"label": "y", "task": "regression", "label_range": [-10, 10]},
    "poisson": {"label": "y", "task": "regression", "label_range": [0, 20]},
    "cox": {
        "label": "y",
        "classes": ["0", "1"],
        "task": "survival",
        "time": "months",
        "time_bins": [3, 6, 12, 24],
    },
}
FAMILIES = tuple(OUTCOMES)


def cohort(family, rows=600, seed=0, sites=3):
    """The sites differ in age, and times are whole months, so many are tied."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"site": rng.integers(0, sites, rows), "ward": rng.choice(WARDS, rows)})
    frame["age"] = (rng.normal(50, 10, rows) + 4 * frame.site).round()
    frame["platelets"] = rng.normal(5000, 900, rows).round()
    effect = 0.5 * (frame.ward == "west")
    effect += 0.04 * (frame.age - 54) - 3e-4 * (frame.platelets - 5000)
    if family == "cox":
        event, end = rng.exponential(15 * np.exp(-effect)), rng.uniform(0, 30, rows)
        return frame.assign(months=np.ceil(np.minimum(event, end)), y=(event < end) * 1)
    draws = {
        "binomial": (rng.logistic(effect) > 0) * 1,
        "gaussian": rng.normal(effect),
        "poisson": rng.poisson(np.exp(effect)),
    }
    return frame.assign(y=draws[family])


def confounded(family, rows=1800):
    """The treatment helps, but the sites with the sickest patients use it most."""
    rng, frame = np.random.default_rng(2), cohort(family, rows)[["site", "age"]]
    frame["treated"] = (rng.random(rows) < 0.15 + 0.35 * frame.site) * 1.0
    effect = 0.02 * (frame.age - 54) - 0.6 * frame.treated + 1.2 * (frame.site - 1)
    if family == "cox":
        shapes = 1.5 - 0.4 * frame.site
        event, end = 10 * rng.exponential(np.exp(-effect)) ** (1 / shapes), rng.uniform(0, 30, rows)
        return frame.assign(months=np.minimum(event, end), y=(event < end) * 1)
    draws = {
        "binomial": (rng.logistic(effect) > 0) * 1,
        "gaussian": rng.normal(effect),
        "poisson": rng.poisson(np.exp(effect)),
    }
    return frame.assign(y=draws[family])


def prepared(family, frame, keys=None, columns=None, method=None):
    """A plan, and each site's rows. `columns` are added to the usual, or with None removed."""
    columns = {name: c for name, c in (COLUMNS | (columns or {})).items() if c}
    data, method = (
        OUTCOMES[family] | {"columns": columns},
        method or ("cox" if family == "cox" else "glm"),
    )
    data |= {"patient": "patient"} if "patient" in frame else {}
    if family == "cox" and (frame.y == 2).any():
        data |= {"classes": ["0", "1", "2"], "positive": ["1"], "competing": ["2"]}
    own = {"glm.family": family} if method == "glm" else {}
    for key, value in (keys or {}).items():
        own[key if "." in key or key in ("rounds", "formula") else f"{method}.{key}"] = value
    rows = [_rows(family, part, columns) for _, part in frame.groupby("site")]
    plan = unmasked.plan_for(method, data, map(len, rows), own)
    if plan.view:  # such a study's rows are read whole, with the outcome among the columns
        rows = [replace(r, x=np.column_stack([r.x, r.y])) for r in rows]
    return plan, rows


def _rows(family, part, columns):
    values = {name: part[name] for name in columns}
    for name, column in columns.items():
        if "categories" in column:
            values[name] = part[name].map({c: n for n, c in enumerate(column["categories"])})
    y = part[["months", "y"] if family == "cox" else "y"]
    patients = part.patient.to_numpy() if "patient" in part else None
    y = y.to_numpy(int if family == "binomial" else float)
    return unmasked.rows_of(values, y, patients).as_arrays()


def fit(family, frame, keys=None, columns=None):
    """Each term's line of `coefficients.csv`."""
    found, sums = unmasked.coefficients(*prepared(family, frame, keys, columns))
    assert sums <= 12
    return found


def design(frame):
    wards = {f"ward={ward}": (frame.ward == ward) * 1.0 for ward in WARDS[1:]}
    return frame[["age", "platelets"]].assign(**wards)


def with_intercepts(x, frame, sites="fixed"):
    """A dummy for each site, or one intercept."""
    if sites == "ignored":
        return x.assign(intercept=1.0)
    return x.join(pd.get_dummies(frame.site, prefix="site", dtype=float))


def pooled(family, frame, x=None, offset=None, sites="fixed", **more):
    """statsmodels' estimates and standard errors, but for those of the sites' intercepts."""
    x = design(frame) if x is None else x
    if family == "cox":
        model = sm.PHReg(frame.months, x, frame.y, strata=frame.site, ties="efron", offset=offset)
    else:
        x = with_intercepts(x, frame, sites)
        model = sm.GLM(frame.y, x, getattr(sm.families, family.title())(), offset=offset)
    result = model.fit(**more)
    found = zip(x, zip(result.params, result.bse, strict=True), strict=True)
    return {term: numbers for term, numbers in found if not term.startswith("site_")}


def assert_same(found, expected, within=0.01):
    """To within that many standard errors."""
    assert found.keys() | {"intercept"} == expected.keys() | {"intercept"}
    for term, (estimate, error) in expected.items():
        assert found[term][:2] == pytest.approx([estimate, error], abs=within * error), term


def files(family, frame, keys=None, columns=None):
    """Each published file as a frame, by its name's stem. The first column is the index."""
    results = unmasked.run(*prepared(family, frame, keys, columns))[0]
    tables = (part for part in results if isinstance(part, Table) and part.file)
    return {
        t.file.removesuffix(".csv"): pd.DataFrame(t.rows, columns=t.columns).set_index(t.columns[0])
        for t in tables
    }


def pooled_fit(family, frame, x, sites="fixed"):
    """statsmodels' `params`, `covariance` and `log_likelihood`. `x` may have no column."""
    if family == "cox":
        terms = x if len(x.columns) else frame[["age"]]
        model = sm.PHReg(frame.months, terms, frame.y, strata=frame.site, ties="efron")
        if not len(x.columns):
            return SimpleNamespace(log_likelihood=model.loglike(np.zeros(1)))
    else:
        x, kind = with_intercepts(x, frame, sites), getattr(sm.families, family.title())()
        model = sm.OLS(frame.y, x) if family == "gaussian" else sm.GLM(frame.y, x, kind)
    result = model.fit()
    return SimpleNamespace(
        params=pd.Series(np.asarray(result.params), x.columns),
        covariance=pd.DataFrame(np.asarray(result.cov_params()), x.columns, x.columns),
        log_likelihood=result.llf,
    )


def assert_chi_square(row, statistic, df):
    """A chi-square's root is in standard errors. The sums' noise is also 0.1% of a large one."""
    found, found_df, _ = row
    assert (found**0.5, found_df) == (pytest.approx(statistic**0.5, abs=0.02, rel=0.004), df)
