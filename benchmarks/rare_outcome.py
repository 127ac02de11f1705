"""A 7% outcome over 15 made-up hospitals: each method's AUC, beside pooled logistic regression."""

import argparse
import csv
import re
import tempfile
from pathlib import Path

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from secure_fed import Study, load_model
from secure_fed.app.drafting.draft import draft_study
from secure_fed.coordinator.monitor import Monitor
from secure_fed.simulation.simulation import Simulation
from secure_fed.study.study import parse_overrides

SITES, RATE, TARGET_ROWS, TEST_ROWS = 15, 0.07, 1500, 20_000


def hospital(rng, rows, shift, weights, bend):
    """Eight measurements, four skewed laboratory values, four findings and a ward."""
    z = rng.normal(size=(rows, 16)) + 0.5 * rng.normal(size=(rows, 1)) + shift
    findings, ward = z[:, 12:] > 1, rng.integers(4, size=rows)
    x = np.c_[60 + 12 * z[:, :8], np.exp(0.5 * z[:, 8:12]), findings, ward]
    score = np.c_[z[:, :12], 2.0 * findings] @ weights + 0.2 * (ward == 2)
    score += bend * (z[:, 0] * z[:, 1] + np.abs(z[:, 2]))
    level = brentq(lambda b: expit(score + b).mean() - RATE * np.exp(shift[0]), -30, 30)
    return x.round(2), rng.random(rows) < expit(score + level)


def write_hospitals(folder, seed, bend):
    """The sites, a target, and many more rows of the target's kind for scoring."""
    rng = np.random.default_rng(seed)
    weights = rng.normal(size=16) * (rng.random(16) < 0.7)
    weights *= 1.25 / np.linalg.norm(weights)
    sizes = {f"site{n:02}": int(rng.uniform(120, 600)) for n in range(SITES)}
    made = {
        name: hospital(rng, rows, 0.3 * rng.normal(size=16), weights, bend)
        for name, rows in (sizes | {"target": TARGET_ROWS + TEST_ROWS}).items()
    }
    x, y = made["target"]
    made["target"] = x[:TARGET_ROWS], y[:TARGET_ROWS]
    made["test"] = x[TARGET_ROWS:], y[TARGET_ROWS:]
    for name, (x, y) in made.items():
        rows = ([*row[:-1], "ABCD"[int(row[-1])], int(ill)] for row, ill in zip(x, y, strict=True))
        with (folder / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([[*(f"v{n}" for n in range(16)), "ward", "outcome"], *rows])
    return made


def pooled_auc(made):
    def design(x):
        return np.c_[x[:, :-1], np.eye(4)[x[:, -1].astype(int)]]

    x, y = map(np.concatenate, zip(*(made[n] for n in made if n.startswith("site")), strict=True))
    fit = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)).fit(design(x), y)
    return roc_auc_score(made["test"][1], fit.decision_function(design(made["test"][0])))


def gaps(folder, seed, variants, bend=0.0, by_range=False):
    """Pooled logistic regression's AUC, and then how far above it each variant's is."""
    made, path = write_hospitals(folder, seed, bend), folder / "study.toml"
    draft_study(sorted(folder.glob("site*.csv")), folder / "target.csv", "outcome", path)
    if by_range:
        path.write_text(re.sub(r", centre = \S+ scale = \S+|prevalence = .*", "", path.read_text()))
    yield (pooled := pooled_auc(made))
    for number, variant in enumerate(variants):
        keys = {"aggregation.backend": "plain"} | parse_overrides(variant.split())
        Simulation(Study.load(path, keys), folder / str(number)).run(Monitor())
        model = load_model(folder / str(number))
        risk = model.predict(model.read(folder / "test.csv"))[:, 1]
        yield roc_auc_score(made["test"][1], risk) - pooled


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [f"method={name}" for name in ("fedavg", "copa", "gala")]
    parser.add_argument("variants", nargs="*", default=usual, help="KEY=VALUE, with spaces between")
    parser.add_argument("--seeds", type=int, nargs="+", default=[4, 5, 6])
    parser.add_argument("--bend", type=float, default=0.0, help="the weight of non-linear terms")
    parser.add_argument(
        "--by-range", action="store_true", help="draft no centre, scale or prevalence"
    )
    given = parser.parse_args()
    print("| Seed | Pooled |", " | ".join(given.variants), "|")
    for seed in given.seeds:
        with tempfile.TemporaryDirectory() as folder:
            print(f"| {seed} |", end="")
            for value in gaps(Path(folder), seed, given.variants, given.bend, given.by_range):
                print(f" {value:+.3f} |", end="", flush=True)
            print()


if __name__ == "__main__":
    main()
