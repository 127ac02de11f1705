"""Whole commands in fresh processes, each against a baseline in the same run.

python -m benchmarks.commands [CASE ...] [--rows N] [--repeats N]

Each command runs once on a few rows before it is timed, so that its bytecode is on disk. A time is
the least of the repeats, in which the commands and their baseline take turns.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.studies import DATA, HOSPITALS

SITES = ("north", "east", "south", "west")
NUMBERS = ("age", "bmi", "systolic", "cholesterol", "creatinine", "diabetes")
CATEGORIES = ("sex", "smoking", "admission", "stage")
_WARM_UP_ROWS = 4000

# What an analyst would run on the pooled file. Each site has an intercept, or a stratum. The terms
# come from pandas, since statsmodels' formulas would take longer than the fit itself.
_TERMS = f"""
import pandas as pd, statsmodels.api as sm
rows = pd.read_csv("pooled.csv").dropna()
x = pd.get_dummies(rows[{[*NUMBERS, *CATEGORIES]}], prefix_sep="=", drop_first=True, dtype=float)
"""
_SAVE = """
found = zip(fit.model.exog_names, fit.params, fit.bse)
pd.DataFrame(found, columns=["term", "estimate", "error"]).to_csv("expected.csv")
"""
_POOLED = {
    "glm": f"""{_TERMS}
sites = pd.get_dummies(rows[["site"]], prefix_sep="=", dtype=float)
fit = sm.GLM(rows.died, x.join(sites), sm.families.Binomial()).fit(){_SAVE}""",
    "cox": f"""{_TERMS}
fit = sm.PHReg(rows.days, x, rows.died, strata=rows.site, ties="efron").fit(){_SAVE}""",
    "statistics": f"""
import pandas as pd
groups = pd.read_csv("pooled.csv").groupby("died")
print(groups[{list(NUMBERS)}].describe(), *(groups[name].value_counts() for name in {CATEGORIES}))
""",
}

# A child's peak memory counts its parent's, so a small process starts each command.
_METER = """
import os, sys, time
started = time.perf_counter()
_, status, used = os.wait4(os.posix_spawn(sys.executable, sys.argv[1:], os.environ), 0)
print(status, time.perf_counter() - started, used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)
"""


class Cost(NamedTuple):
    wall: float
    cpu: float
    megabytes: float


def timed(folder, *arguments):
    """Run Python with these arguments in a new process, and return what it cost."""
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    command = [sys.executable, "-c", _METER, sys.executable, *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    status, *cost = map(float, done.stdout.split()[-4:])
    if status:
        sys.exit(f"{arguments} failed:\n{done.stderr}")
    return Cost(*cost)


def secure_fed(folder, *arguments):
    return timed(folder, "-c", "from secure_fed.app.cli import main; main()", *arguments)


def least(jobs, repeats):
    """Run the jobs in turn, several times, and return each one's least cost."""
    rounds = [[job() for job in jobs.values()] for _ in range(repeats)]
    return dict(zip(jobs, map(Cost._make, np.min(rounds, axis=0)), strict=True))


def show(name, cost, baseline=None):
    line = f"  {name:<24}{cost.wall:6.2f} s wall {cost.cpu:6.2f} s CPU {cost.megabytes:5.0f} MB"
    if baseline:
        line += f"  {cost.wall / baseline.wall:.2f}× wall, {cost.cpu / baseline.cpu:.2f}× CPU"
    print(line, flush=True)


def heart(folder, options):
    """`init` on three hospitals and a target, and `predict`, against torch's import."""
    *sites, target = (DATA / "heart" / f"{name}.csv" for name in HOSPITALS)
    init = ["init", *(f"--site={site}" for site in sites), "--label=disease", "--force"]
    predict = partial(secure_fed, folder, "predict", "--force", "--out=predictions.csv")
    jobs = {
        "import torch": partial(timed, folder, "-c", "import torch"),
        "init": partial(secure_fed, folder, *init, f"--target={target}"),
        "init --method glm": partial(secure_fed, folder, *init, "--method=glm", "--out=glm.toml"),
        "predict, a network": partial(predict, "network", target),
        "predict, a glm": partial(predict, "glm", target),
    }
    jobs["init"](), jobs["init --method glm"]()
    secure_fed(folder, "simulate", "study.toml", "--out=network")
    secure_fed(folder, "simulate", "glm.toml", "--out=glm")
    least(jobs, 1)
    costs = least(jobs, options.repeats)
    for name, cost in costs.items():
        show(name, cost, costs["import torch"])


def made_up_patients(rows):
    """Return admissions at four hospitals, whose patients and baseline risks differ."""
    rng = np.random.default_rng(0)
    site = np.arange(rows) * len(SITES) // rows
    table = pd.DataFrame(
        {
            "age": rng.normal(60 + 2 * site, 13).clip(18, 98),
            "sex": rng.choice(["female", "male"], rows),
            "bmi": rng.lognormal(3.3, 0.16, rows),
            "systolic": rng.normal(132, 19, rows),
            "cholesterol": rng.lognormal(1.6, 0.2, rows),
            "creatinine": rng.lognormal(0, 0.3, rows),
            "diabetes": (rng.random(rows) < 0.15 + 0.03 * site) * 1,
            "smoking": rng.choice(["never", "former", "current"], rows, p=[0.5, 0.3, 0.2]),
            "admission": rng.choice(["elective", "emergency", "transfer"], rows, p=[0.4, 0.5, 0.1]),
            "stage": rng.choice(["I", "II", "III", "IV"], rows, p=[0.4, 0.3, 0.2, 0.1]),
        }
    )
    risk = 0.04 * (table.age - 60) + 0.5 * table.creatinine + 0.4 * table.diabetes + 0.2 * site
    risk += 0.5 * (table.smoking == "current") + 0.7 * (table.stage == "IV")
    days, followed = rng.exponential(15_000 / np.exp(risk)), rng.uniform(30, 3000, rows)
    for name, share in {"bmi": 0.04, "cholesterol": 0.06, "smoking": 0.02}.items():
        table[name] = table[name].mask(rng.random(rows) < share)
    outcome = {
        "days": np.ceil(np.minimum(days, followed)).astype(int),
        "died": (days < followed) * 1,
    }
    return table.assign(**outcome, site=np.array(SITES)[site])


def write_files(folder, rows, method, *, rounded=True, identified=False):
    """Write each site's file and the pooled one. Measures have the digits that a clinic keeps."""
    table = made_up_patients(rows).drop(columns=[] if method == "cox" else ["days"])
    if rounded:
        table = table.round({"age": 0, "bmi": 1, "systolic": 0, "cholesterol": 1, "creatinine": 2})
        table = table.astype({"age": int, "systolic": int})
    if identified:
        table.insert(0, "patient_id", [f"P{number:07}" for number in range(rows)])
    table.to_csv(folder / "pooled.csv", index=False)
    for name, own in table.groupby("site"):
        own.drop(columns="site").to_csv(folder / f"{name}.csv", index=False)


def largest_gaps(folder):
    """Return how far the estimates and their errors are from statsmodels', in standard errors."""
    found = pd.read_csv(folder / "run/coefficients.csv", index_col="term")
    found = found.drop("intercept", errors="ignore")
    expected = pd.read_csv(folder / "expected.csv", index_col="term")
    expected = expected[~expected.index.str.startswith("site=")]
    assert set(found.index) == set(expected.index), (found.index, expected.index)
    gaps = found.estimate - expected.estimate, found.standard_error - expected.error
    return [float((gap / expected.error).abs().max()) for gap in gaps]


def analysis(folder, options, method, **form):
    """`init` and then `simulate`, against one process that analyses the pooled file."""

    def simulate():
        shutil.rmtree(folder / "run", ignore_errors=True)
        return secure_fed(folder, "simulate", "study.toml", "--out=run")

    init = ["init", *(f"--site={name}.csv" for name in SITES), "--label=died", "--force"]
    init += [f"--method={method}", *["--time=days"] * (method == "cox")]
    jobs = {
        "pooled": partial(timed, folder, "-c", _POOLED[method]),
        "init": partial(secure_fed, folder, *init),
        "simulate": simulate,
    }
    write_files(folder, _WARM_UP_ROWS, method, **form)
    least(jobs, 1)
    write_files(folder, options.rows, method, **form)
    costs = least(jobs, options.repeats)
    for name, cost in costs.items():
        show(name, cost)
    first, second = costs["init"], costs["simulate"]
    peak = max(first.megabytes, second.megabytes)
    show("both", Cost(first.wall + second.wall, first.cpu + second.cpu, peak), costs["pooled"])
    if method != "statistics":
        gaps = largest_gaps(folder)
        print("  Estimates differ by {:.4f} standard errors, and errors by {:.4f}".format(*gaps))
        assert max(gaps) < 0.02, "the fits disagree"


CASES = {
    "heart": heart,
    "glm": partial(analysis, method="glm"),
    "glm-identified": partial(analysis, method="glm", identified=True),
    "glm-unrounded": partial(analysis, method="glm", rounded=False),
    "statistics": partial(analysis, method="statistics"),
    "cox": partial(analysis, method="cox"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for case in options.cases or CASES:
        print(case, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            CASES[case](Path(folder), options)


if __name__ == "__main__":
    main()
