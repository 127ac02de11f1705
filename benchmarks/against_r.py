"""Compare tests, medians, delayed entry and random intercepts with R's, on the pooled rows.

    python -m benchmarks.against_r

It needs `Rscript` with `survival` and `lme4`, which Debian has as r-cran-survival and r-cran-lme4.
The data is `lung` and `cbpp`, which come with those packages, and `azpro.csv`. A gap is in standard
errors; for a chi-square it is the gap between the square roots.
"""

import io
import logging
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import unmasked

FLAG = {"range": [0, 1]}


def in_r(code, frame=None):
    """The table that this code leaves in `out`. It finds the frame in `d`."""
    with tempfile.NamedTemporaryFile("w", suffix=".csv") as file:
        if frame is not None:
            frame.to_csv(file.name, index=False)
            code = f"d <- read.csv('{file.name}'); {code}"
        script = f"{code}; write.csv(out, row.names=FALSE)"
        text = subprocess.run(["Rscript", "-e", script], capture_output=True, text=True, check=True)
    return pd.read_csv(io.StringIO(text.stdout))


def ours(method, frame, data, keys):
    """Each published file as a frame, and the number of sums."""
    labels = ["time", "y"] if method == "cox" else "y"
    rows = [
        unmasked.rows_of(
            {name: own[name] for name in data["columns"]},
            own[labels].to_numpy(int if "label_range" not in data and method == "glm" else float),
        )
        for _, own in frame.groupby("site")
    ]
    plan = unmasked.plan_for(method, {"label": "y"} | data, map(len, rows), keys)
    results, sums = unmasked.run(plan, rows)
    tables = (part for part in results if getattr(part, "file", None))
    frames = {
        t.file: pd.DataFrame(t.rows, columns=t.columns).set_index(t.columns[0]) for t in tables
    }
    return frames, sums


def survival_gaps(*, delayed):
    """`lung` has 18 institutions, of 2 to 36 patients. The times of entry are made up."""
    frame = in_r("out <- na.omit(survival::lung[c('inst', 'time', 'status', 'age', 'sex')])")
    frame = frame.assign(site=frame.inst, y=frame.status - 1, sex=frame.sex - 1)
    frame["entry"] = delayed * np.random.default_rng(0).integers(0, 150, len(frame))
    columns = {"age": {"range": [30, 90]}, "sex": {"categories": ["m", "f"]}}
    data = {"task": "survival", "time": "time", "classes": ["0", "1"], "columns": columns}
    data["time_bins"], keys = [150, 300, 500, 1022], {"cox.curves": ["sex"]}
    if delayed:
        columns["entry"], keys["cox.entry"] = {"range": [0, 150]}, "entry"
    found, sums = ours("cox", frame, data, keys)
    expected = in_r(
        "library(survival); d <- d[d$entry < d$time, ]; s <- with(d, Surv(entry, time, y));"
        "f <- coxph(s ~ age + sex + strata(site), d);"
        "r <- coxph(s ~ sex + strata(site), d, ties='exact', iter.max=0)$score;"
        "k <- summary(survfit(s ~ 1, conf.type='log-log'))$table;"
        "k <- k[c('median', '0.95LCL', '0.95UCL')];"
        "out <- data.frame(v=c(coef(f), sqrt(diag(vcov(f))), logLik(f), 2 * diff(f$loglik),"
        "f$wald.test, r, cox.zph(f)$table[, 1], k))",
        frame,
    ).v.to_numpy()
    own, tests = found["coefficients.csv"], found["tests.csv"].statistic
    names = ["likelihood-ratio", "wald", "log-rank"]
    names += [f"proportional-hazards{term}" for term in (": age", ": sex", "")]
    roots = np.abs(np.sqrt(tests[names].to_numpy()) - np.sqrt(expected[5:11]))
    medians = found["medians.csv"].loc["all"].to_numpy(float)
    return {
        "sums": sums,
        "estimates": np.abs((own.estimate - expected[:2]) / expected[2:4]).max(),
        "standard errors": np.abs(own.standard_error / expected[2:4] - 1).max(),
        "log-likelihood, in its own units": abs(found["fit.csv"].value.iloc[0] - expected[4]),
        **dict(zip(names[:3], roots, strict=False)),
        "proportional hazards, on R's own scale of time": roots[3:].max(),
        "median and its interval, in days": np.abs(medians - expected[11:]).max(),
    }


def herds():
    """`cbpp` has 15 herds, which stand for sites. Each animal in a period becomes a row."""
    counts = in_r("out <- lme4::cbpp")
    frame = counts.loc[counts.index.repeat(counts["size"])]
    y = frame.groupby(level=0).cumcount() < frame.incidence
    frame = frame.assign(y=y * 1, site=frame.herd, late=(frame.period > 1) * 1)
    return frame, {"classes": ["0", "1"], "columns": {"late": FLAG}}


def hospitals():
    frame = pd.read_csv(Path(os.environ["SECURE_FED_DATA"]) / "clinical" / "azpro.csv")
    columns = dict.fromkeys(["admit", "age75", "procedure", "sex"], FLAG)
    data = {"task": "regression", "label_range": [0, 100], "columns": columns}
    return frame.assign(y=frame.los, site=frame.hospital), data


def random_gaps(family, frame, data):
    found, sums = ours("glm", frame, data, {"glm.family": family, "glm.sites": "random"})
    formula = f"y ~ {' + '.join(data['columns'])} + (1 | site)"
    call = f"glmer({formula}, d, {family}, nAGQ=25)"
    if family == "gaussian":
        call = f"lmer({formula}, d, REML=FALSE)"
    expected = in_r(
        f"library(lme4); f <- {call};"
        "out <- data.frame(b=fixef(f), e=sqrt(diag(as.matrix(vcov(f)))), v=VarCorr(f)$site[1])",
        frame,
    )
    own, (between, low, high) = found["coefficients.csv"], found["fit.csv"].value.iloc[3:6]
    return {
        "sums": sums,
        "estimates": np.abs((own.estimate.to_numpy() - expected.b) / expected.e).max(),
        "standard errors": np.abs(own.standard_error.to_numpy() / expected.e - 1).max(),
        "variance between sites": abs(between - expected.v[0]) / ((high - low) / 3.92),
    }


def main():
    logging.disable(logging.WARNING)
    for name, gaps in {
        "Cox, lung": lambda: survival_gaps(delayed=False),
        "Cox, lung with delayed entry": lambda: survival_gaps(delayed=True),
        "Random, binomial, cbpp": lambda: random_gaps("binomial", *herds()),
        "Random, Poisson, azpro": lambda: random_gaps("poisson", *hospitals()),
        "Random, Gaussian, azpro": lambda: random_gaps("gaussian", *hospitals()),
    }.items():
        print(name, *(f"  {what}: {gap:.3g}" for what, gap in gaps().items()), sep="\n", flush=True)


if __name__ == "__main__":
    main()
