"""A 7% outcome in a made-up registry of 15 sites, 40,000 rows and 25 columns, at a small ε.

It compares what `init --epsilon` drafts, under shared noise, with logistic regression on the pooled
rows, and with thirty noised gradients on columns that are standardised at no cost in ε.
"""

import argparse
import csv
import math
import tempfile
from pathlib import Path

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, ndtri
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from benchmarks.studies import drafted
from secure_fed import load_model
from secure_fed.coordinator.monitor import Monitor
from secure_fed.privacy.accounting import plan_privacy
from secure_fed.simulation.simulation import Simulation

SITES, ROWS, TEST_ROWS, RATE = 15, 40_000, 20_000, 0.07
NUMBERS, FLAGS, CATEGORIES = 7, 12, 6
PLAIN_STEPS, PLAIN_CLIP, PLAIN_RATE = 30, 3.5, 1.0


def registry(seed, rows):
    """Each column's cells, and the outcome. A third of the numbers are skewed."""
    rng, width = np.random.default_rng(seed), NUMBERS + FLAGS + CATEGORIES
    z = rng.normal(size=(rows, width))
    z += 0.4 * rng.normal(size=(rows, 3)) @ rng.normal(size=(3, width))
    z /= z.std(0)
    weights = rng.normal(size=width) * (rng.random(width) < 0.7)
    columns, score = {}, z[:, :NUMBERS] @ weights[:NUMBERS]
    for place in range(NUMBERS):
        values = 60 + 12 * z[:, place] if place % 3 else np.exp(0.6 * z[:, place])
        columns[f"number{place}"] = values.round(2)
    for place in range(NUMBERS, width):
        words = ["no", "yes"] if place < NUMBERS + FLAGS else list("ABCDEF")[: rng.integers(3, 7)]
        shares = 0.9 * rng.dirichlet(np.ones(len(words))) + 0.1 / len(words)
        levels = np.searchsorted(ndtri(shares.cumsum()[:-1]), z[:, place])
        columns[f"finding{place}"] = np.array(words)[levels]
        score += 1.5 * weights[place] * levels / (len(words) - 1)
    score *= 1.6 / score.std()
    level = brentq(lambda b: expit(score + b).mean() - RATE, -30, 30)
    return columns, rng.random(rows) < expit(score + level)


def write_part(path, columns, y, rows):
    cells = [*(values[rows] for values in columns.values()), y[rows].astype(int)]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([[*columns, "outcome"], *zip(*cells, strict=True)])
    return path


def standardised(columns):
    def design(values):
        return values[:, None] == np.unique(values)[1:] if values.dtype.kind == "U" else values

    x = np.column_stack([design(values) for values in columns.values()]).astype(float)
    return (x - x.mean(0)) / x.std(0)


def plain_gradients(x, y, plan):
    """The weights after gradient descent that spends the plan's whole ε on its steps."""
    releases = plan_privacy(plan, min(plan.sites)).releases
    loss = sum(each.count / each.noise_multiplier**2 for each in releases) * plan.noise_shares
    noise = PLAIN_CLIP * math.sqrt(PLAIN_STEPS * len(plan.sites) / loss)
    x, rng = np.column_stack([x, np.ones(len(x))]), np.random.default_rng()
    weights, limits = np.zeros(x.shape[1]), PLAIN_CLIP / np.linalg.norm(x, axis=1)
    weights[-1] = math.log(RATE / (1 - RATE))
    for _ in range(PLAIN_STEPS):
        total = (expit(x @ weights) - y).clip(-limits, limits) @ x
        weights -= PLAIN_RATE * (total + rng.normal(0, noise, len(weights))) / len(x)
    return weights[:-1]


def aucs(folder, seed, epsilon, rows=ROWS, sites=SITES):
    """Of pooled regression, of the plain gradients, and of the drafted study."""
    columns, y = registry(seed, rows + TEST_ROWS)
    train, test = np.arange(rows), np.arange(rows, len(y))
    parts = enumerate(np.array_split(train, sites))
    paths = [write_part(folder / f"site{n:02}.csv", columns, y, part) for n, part in parts]
    target = write_part(folder / "target.csv", columns, y, test[:1000])
    study = drafted(folder, paths, target, "outcome", epsilon).replace({"privacy.noise": "shared"})
    Simulation(study, folder / "run").run(Monitor())
    model, x = load_model(folder / "run"), standardised(columns)
    scores = (
        LogisticRegression(max_iter=1000).fit(x[train], y[train]).decision_function(x[test]),
        x[test] @ plain_gradients(x[train], y[train], study.compiled.plan),
        model.predict(model.read(write_part(folder / "test.csv", columns, y, test)))[:, 1],
    )
    return [roc_auc_score(y[test], each) for each in scores]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[4, 5, 6], help="one table each")
    parser.add_argument("--epsilon", type=float, default=0.1)
    given, found = parser.parse_args(), []
    print("| Table | Pooled, no DP | Thirty plain gradients | `fedsgd` |\n|---|---|---|---|")
    for seed in given.seeds:
        with tempfile.TemporaryDirectory() as folder:
            found.append(aucs(Path(folder), seed, given.epsilon))
        print(f"| {seed} |", *(f"{auc:.3f} |" for auc in found[-1]), flush=True)
    print("| Mean |", *(f"{auc:.3f} |" for auc in np.mean(found, 0)))


if __name__ == "__main__":
    main()
