"""`glm`, `cox` and `statistics` through the real sums, against statsmodels on the pooled rows.

The pooled fit has a dummy, or for `cox` a stratum, for each site.

python -m benchmarks.inference [CASE ...]
"""

import logging
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm
import torch

from benchmarks import coefficient_coverage
from benchmarks.studies import DATA, HOSPITALS
from secure_fed import Study, simulate
from secure_fed.app.drafting.draft import draft_study
from secure_fed.learning.scores import score_rows

TCGA_COLUMNS = [
    "age_at_index",
    "race_white",
    "ajcc_pathologic_n_N1a",
    "ajcc_pathologic_stage_Stage IIA",
    "ajcc_pathologic_stage_Stage IIB",
    "ajcc_pathologic_stage_Stage IIIA",
    "ajcc_pathologic_stage_Stage IIIC",
    "treatment_or_therapy_yes",
]


def drafted(folder, frame, method, label, time=None):
    """`frame` has a column `site`."""
    paths = []
    for site, part in frame.groupby("site"):
        paths.append(folder / f"{site}.csv")
        part.drop(columns="site").to_csv(paths[-1], index=False)
    draft_study(paths, None, label, folder / "study.toml", method=method, time=time)
    return Study.load(folder / "study.toml")


def terms_of(frame, names):
    """Each term's values, by its name in `coefficients.csv`."""
    values = {}
    for name in names:
        column, is_category, category = name.partition("=")
        values[name] = frame[column] == float(category) if is_category else frame[column]
    return pd.DataFrame(values).astype(float)


def compared(study, folder, pooled):
    """`pooled` fits the terms of those names. Gaps are the largest, in standard errors."""
    run = simulate(study, folder / "run", progress=False)
    found = pd.read_csv(run.path / "coefficients.csv", index_col="term").drop(
        "intercept", errors="ignore"
    )
    expected = pooled(found.index)
    values, errors = (np.asarray(each)[: len(found)] for each in (expected.params, expected.bse))
    gaps = {
        "estimate": abs(found.estimate.to_numpy() - values) / errors,
        "error": abs(found.standard_error.to_numpy() - errors) / errors,
    }
    sums = sum(step["is_sum"] for step in run.metrics["steps"])
    figures = {"sites": len(study["sites"]), "terms": len(found), "sums": sums}
    return figures | {name: float(gap.max()) for name, gap in gaps.items()}, run, expected


def glm(folder, frame, label, family):
    study = drafted(folder, frame, "glm", label).replace({"glm.family": family})
    rows = frame.dropna(subset=list(study["data"]["columns"]))
    kind, sites = getattr(sm.families, family.title())(), pd.get_dummies(rows.site, dtype=float)

    def pooled(names):
        return sm.GLM(rows[label], terms_of(rows, names).join(sites), kind).fit()

    return compared(study, folder, pooled)[0]


def heart_rows():
    read = partial(pd.read_csv, na_values={"chol": ["?", "0"], "trestbps": ["?", "0"]})
    parts = (read(DATA / f"heart/{name}.csv").assign(site=name) for name in HOSPITALS)
    frame = pd.concat(parts, ignore_index=True).replace({"?": np.nan, "no": 0, "yes": 1})
    return frame.drop(columns="site").astype(float).assign(site=frame.site)


def heart(folder):
    return glm(folder, heart_rows(), "disease", "binomial")


def azpro(folder, family):
    frame = pd.read_csv(DATA / "clinical/azpro.csv").rename(columns={"hospital": "site"})
    return glm(folder, frame, "los", family)


def million(folder):
    """Made-up rows at 8 sites, with a column in the thousands."""
    rng = np.random.default_rng(0)
    parts = [
        coefficient_coverage.site_rows("binomial", 125_000, site % 4, rng) for site in range(8)
    ]
    frame = pd.DataFrame(torch.cat([p.x for p in parts]), columns=[*coefficient_coverage.COLUMNS])
    frame = frame.round().assign(y=torch.cat([p.y for p in parts]), site=frame.index // 125_000)
    return glm(folder, frame, "y", "binomial")


def rare_flags(folder, count):
    """Made-up rows at 4 sites, with flags of 15 patients each, so that many pairs are blurred."""
    rng, rows = np.random.default_rng(0), np.arange(1000)
    flags = {
        f"flag{n}": np.isin(rows, rng.choice(rows, 15, replace=False)) * 1 for n in range(count)
    }
    frame = pd.DataFrame(flags).assign(site=rows % 4, age=rng.normal(60, 10, len(rows)).round())
    frame["ward"] = rng.integers(1, 4, len(rows))
    return glm(folder, frame.assign(y=rng.normal(frame.age / 20)), "y", "gaussian")


def tcga(folder, *, folds=False):
    """With `folds`, it is fitted to FLamby's training rows, and scored on its test rows."""
    whole = pd.read_csv(DATA / "clinical/tcga_brca.csv").rename(columns={"region": "site"})
    frame = whole[[*TCGA_COLUMNS, "E", "T", "site"]]
    rows, test = frame[(whole.fold == "train") | (not folds)], frame[whole.fold == "test"]
    test.to_csv(folder / "test.csv", index=False)
    study = drafted(folder, rows, "cox", "E", "T").replace({"evaluation.path": folder / "test.csv"})

    def pooled(names):
        x = terms_of(rows, names)
        return sm.PHReg(rows["T"], x, rows.E, strata=rows.site, ties="efron").fit()

    figures, run, expected = compared(study, folder, pooled)
    if folds:
        risk = terms_of(test, expected.model.exog_names).to_numpy() @ expected.params[:, None]
        labels = torch.tensor(test[["T", "E"]].to_numpy())
        figures["concordance"] = run.metrics["concordance"]
        figures["pooled"] = score_rows(
            study.compiled.plan.data, torch.tensor(risk), labels
        ).concordance
    return figures


def table_1(folder):
    """Gaps are the largest among the figures that are shown, as shares of the pooled figure."""
    frame = heart_rows()
    run = simulate(drafted(folder, frame, "statistics", "disease"), folder / "run", progress=False)
    found = pd.read_csv(run.path / "statistics.csv").query("level.isna()")
    found = found.set_index(["statistic", "column"]).value
    numbers = frame[found["mean"].index]
    expected = {"mean": numbers.mean(), "sd": numbers.std(), "median": numbers.median()}
    return {key: float(abs(found[key] / own - 1).max()) for key, own in expected.items()}


CASES = {
    "heart": heart,
    "azpro-poisson": partial(azpro, family="poisson"),
    "azpro-gaussian": partial(azpro, family="gaussian"),
    "tcga": tcga,
    "tcga-folds": partial(tcga, folds=True),
    "10-rare-flags": partial(rare_flags, count=10),
    "40-rare-flags": partial(rare_flags, count=40),
    "table-1": table_1,
    "million": million,
}

if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            figures = CASES[case](Path(scratch))
        print(
            case, *(f"{name} {value:.4g}" for name, value in figures.items()), sep="  ", flush=True
        )
