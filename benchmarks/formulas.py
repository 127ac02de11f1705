"""Formulas and weights against R and lifelines, on the Rotterdam breast cancer cohort.

It needs Rscript with the package `survival`, which has the data. The patients are dealt to five
sites. Each line gives the largest difference of an estimate or an error, in standard errors.
"""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import unmasked
from secure_fed.data.read import read
from secure_fed.study.checks import validate

SITES = 5
DATA = {
    "kind": "table",
    "columns": {
        "age": {"range": [20, 95]},
        "size": {"categories": ["<=20", "20-50", ">50"]},
        "grade": {"range": [2, 3]},
        "nodes": {"range": [0, 40]},
        "pgr": {"range": [0, 5500]},
        "dtime": {"range": [0, 7500]},
        **{name: {"range": [0, 1]} for name in ("meno", "hormon", "death")},
    },
}
WHERE = "nodes >= 1 & age < 85"
SPLINE = "ns(age, knots = c(45, 55, 70), Boundary.knots = c(25, 85))"
TREATMENT = f"hormon ~ {SPLINE} + size + factor(grade) + log(nodes) + log1p(pgr)"
ADJUSTED = f"Surv(dtime / 365.25, death) ~ hormon + {SPLINE} + cut(nodes, c(0, 3, 9, Inf)) * meno"
WEIGHTED = "Surv(dtime, death) ~ hormon"
IN_R = f"""
library(survival); library(splines)
d <- transform(rotterdam, site = pid %% {SITES}); write.csv(d, "all.csv")
d <- subset(d, {WHERE})
keep <- function(fit, name, v = vcov(fit)) {{
  own <- !grepl("site|Intercept", names(coef(fit)))
  write.csv(data.frame(b = coef(fit), e = sqrt(diag(v)))[own, ], paste0(name, ".csv"))
}}
fit <- glm({TREATMENT} + factor(site), binomial, d); keep(fit, "treatment")
keep(coxph({ADJUSTED} + strata(site), d), "adjusted")
d$w <- ifelse(d$hormon == 1, 1, fitted(fit) / (1 - fitted(fit))); write.csv(d, "cohort.csv")
keep(coxph({WEIGHTED} + strata(site), d, weights = w, robust = TRUE), "weighted")
"""


def solve(folder, method, formula, earlier=None, **keys):
    sites = {f"s{number}": {"rows": 600} for number in range(SITES)}
    study = {"method": method, "sites": sites, "data": DATA, "formula": formula, "where": WHERE}
    plan = validate(study | keys, None, earlier and earlier.terms).plan
    rows = [read(folder / f"{name}.csv", plan.data_of(name), "required") for name in sites]
    return unmasked.coordinated(plan, rows, earlier)[0]


def compare(title, solver, expected):
    rows = unmasked.file_in(solver.results(), "coefficients.csv")
    found = np.array([row[1:3] for row in rows if row[0] != "intercept"])
    worst = (np.abs(found - expected) / expected[:, 1:]).max()
    print(f"{title}: {len(found)} terms, {worst:.4f} standard errors at most")


def main():
    from lifelines import CoxPHFitter

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run(["Rscript", "-e", IN_R], cwd=folder, check=True)
        for site, part in pd.read_csv(folder / "all.csv").groupby("site"):
            part[list(DATA["columns"])].to_csv(folder / f"s{site}.csv", index=False)

        def in_r(name):
            return pd.read_csv(folder / f"{name}.csv")[["b", "e"]].to_numpy()

        treatment = solve(folder, "glm", TREATMENT)
        compare("Logistic regression, against R", treatment, in_r("treatment"))
        compare("Cox regression, against R", solve(folder, "cox", ADJUSTED), in_r("adjusted"))
        keys = {"weights": "treatment", "weighting": {"estimand": "ATT"}}
        weighted = solve(folder, "cox", WEIGHTED, treatment, **keys)
        compare("Weighted Cox regression, against R", weighted, in_r("weighted"))
        cohort = pd.read_csv(folder / "cohort.csv")[["dtime", "death", "hormon", "w", "site"]]
        fit = CoxPHFitter().fit(
            cohort, "dtime", "death", strata="site", weights_col="w", robust=True
        )
        expected = fit.summary[["coef", "se(coef)"]].to_numpy()
        compare("Weighted Cox regression, against lifelines", weighted, expected)


if __name__ == "__main__":
    main()
