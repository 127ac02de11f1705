"""What shared noise gains on 17 hospitals: the AUC for a stay above the median in azpro.csv."""

import csv
import statistics
import tempfile
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from benchmarks.studies import DATA
from secure_fed import Study, simulate
from secure_fed.app.drafting.draft import draft_study

FEATURES = ["procedure", "sex", "age75", "admit"]
EPSILON, RUNS = 0.3, 3


def main():
    with (DATA / "clinical" / "azpro.csv").open() as file:
        records = list(csv.DictReader(file))
    stay = np.array([int(record["los"]) for record in records])
    x = np.array([[int(record[name]) for name in FEATURES] for record in records])
    y, hospital = stay > np.median(stay), np.array([record["hospital"] for record in records])
    aside = np.random.default_rng(0).random(len(y)) < 0.2
    pooled = LogisticRegression(C=1e6).fit(x[~aside], y[~aside])
    baseline = roc_auc_score(y[aside], pooled.decision_function(x[aside]))
    print(
        f"| | AUC | Against pooled rows |\n|---|---|---|\n| Pooled rows, no DP | {baseline:.3f} | |"
    )
    with tempfile.TemporaryDirectory() as name:

        def write(stem, chosen):
            path, header = Path(name, f"{stem}.csv"), ",".join([*FEATURES, "long"])
            np.savetxt(path, np.column_stack([x, y])[chosen], "%d", ",", header=header, comments="")
            return path

        sites = [write(each, ~aside & (hospital == each)) for each in np.unique(hospital)]
        draft_study(sites, None, "long", Path(name, "study.toml"))
        keys = {
            "method": "fedsgd",
            "evaluation.path": write("aside", aside),
            "evaluation.holdout": 0,
        }
        for noise in ("shared", "own"):
            private = {"privacy.epsilon": EPSILON, "privacy.noise": noise}
            study = Study.load(Path(name, "study.toml"), keys | private)
            runs = (simulate(study, Path(name, f"{noise}{n}"), progress=False) for n in range(RUNS))
            auc = statistics.mean(run.metrics["auc"] for run in runs)
            print(f"| {noise.title()} noise, ε = {EPSILON} | {auc:.3f} | {auc / baseline:.2f}× |")


if __name__ == "__main__":
    main()
