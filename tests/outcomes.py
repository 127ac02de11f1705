"""Made-up tables with an outcome of each kind, and their sums as the sites would form them."""

import numpy as np
import torch

from secure_fed import Study
from secure_fed.data.rows import Rows
from secure_fed.learning.scores import score_totals, table_entries
from secure_fed.plan.evaluation import score_table_of, summand_of
from tests.examples import write_csv

INIT = {
    "classification": ["--label", "ill"],
    "multilabel": ["--label", "ill", "--label", "cough"],
    "regression": ["--task", "regression", "--label", "cost"],
    "survival": ["--time", "days", "--label", "status"],
}
KEYS = {
    "classification": {"label": "y", "classes": [0, 1], "prevalence": 0.1},
    "multilabel": {"labels": ["a", "b"], "classes": [0, 1]},
    "regression": {"label": "y", "label_range": [-5, 5]},
    "survival": {"label": "y", "time": "t", "classes": [0, 1], "time_bins": [0.3, 1, 3]},
}


def write_hospitals(folder, task, rows=150, patients=False):
    """a.csv to c.csv, and outside.csv. Only `age` and `marker` bear on the outcome."""
    for seed, name in enumerate(["a", "b", "c", "outside"]):
        rng = np.random.default_rng(seed)
        z = rng.normal(size=(4, rows))
        score, ends = 1.5 * z[0] - z[1], rng.uniform(0, 900, rows)
        times = rng.exponential(500 * np.exp(-score))
        ill = {"ill": np.where(2 * score + rng.logistic(size=rows) > 2, "yes", "no")}
        outcome = {
            "classification": ill,
            "multilabel": ill | {"cough": (3 * z[1] + rng.logistic(size=rows) > 1).astype(int)},
            "regression": {"cost": (9000 + 1000 * score + 600 * z[3]).round(2)},
            "survival": {
                "days": np.minimum(times, ends).round(),
                "status": np.where(times < ends, "Deceased", "Living"),
            },
        }[task]
        table = {"age": (60 + 10 * z[0]).round(1), "marker": z[1].round(2), "noise": z[2].round(2)}
        table |= {"patient": [f"{name}{n // 3:03}" for n in range(rows)]} if patients else {}
        table |= outcome
        write_csv(folder / f"{name}.csv", [list(table), *zip(*table.values(), strict=True)])
    return [word for name in "abc" for word in ("--site", f"{name}.csv")]


def plan_for(task, keys=None):
    data = {"kind": "table", "task": task, "columns": {"x": {"range": [0, 1]}}} | KEYS[task]
    sites = {name: {"rows": 1000} for name in "abc"}
    return (
        Study({"method": "fedavg", "data": data, "sites": sites}).replace(keys or {}).compiled.plan
    )


def summed_scores(plan, p, y, patients=None, noise=0.0, rng=None):
    """Under DP each patient's rows weigh 1 in all, and each total gets that much noise."""
    table = score_table_of(plan)
    draws = torch.Generator().manual_seed(int(rng.integers(2**31)) if rng else 0)
    left, right = table_entries(plan.data, table, p, Rows(p, y, patients=patients), draws)
    if noise and patients is not None:
        _, whose, counts = patients.unique(return_inverse=True, return_counts=True)
        left = left / counts[whose, None]
    total = left.double().T @ right.double()
    if noise:
        total += noise * torch.from_numpy(rng.normal(size=total.shape))
    totals = total.reshape(summand_of(table).shape)
    return score_totals(plan.data, table, totals, noise, plan.evaluation.threshold)
