"""Made-up tables with an outcome of each kind, and their sums as the sites would form them."""

import numpy as np
import torch

from secure_fed import Study
from secure_fed.arrays import all_of_kind
from secure_fed.data.rows import Rows
from secure_fed.learning.scores import exact, score_totals
from secure_fed.plan.evaluation import score_table_of
from secure_fed.runtime.coordinator_half import CoordinatorHalf, OpenedSum
from secure_fed.runtime.held_out import held_out_scores, held_out_stages
from secure_fed.runtime.held_out_site import HeldOutSums, size_tests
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


class HeldOut:
    """The sums over held-out rows, of which each patient is at the site that `sites` numbers."""

    def __init__(self, plan, p, y, patients=None, sites=None):
        whose = (
            torch.arange(len(y)) if patients is None else patients.unique(return_inverse=True)[1]
        )
        sites = whose % len(plan.sites) if sites is None else sites
        self.plan, self.number, self.opened, self.half = plan, 1, {}, CoordinatorHalf(plan, None)
        rows = Rows(p, y, patients=patients)
        self.rows = {name: rows.take(sites == n) for n, name in enumerate(plan.sites)}
        for self.number in (1, plan.rounds):
            self.half.carry, self.opened = {}, {}
            for stage in held_out_stages(self.half):
                stage(self)
        self.scores = held_out_scores(self.half)

    def secure_sum(self, name):
        (step,) = (step for step in self.plan.steps if step.name == name)
        if not step.is_due(self.number) or step.after not in (None, *self.opened):
            return None
        parts = [all_of_kind(self.part(site, step), tensors=True) for site in self.rows]
        total = {}
        for each in step.sums:
            grid = each.resolution or (1e-9 if each.kind == "value" else 1)
            summed = sum((part[each.name] / grid).round() * grid for part in parts)
            assert summed.shape == each.shape
            is_test = each.kind == "test"
            total[each.name] = (
                ((summed == 0) | (summed >= each.least)).double() if is_test else summed
            )
        self.opened[name] = total
        return OpenedSum(total, tuple(self.rows))

    def part(self, site, step):
        sums, known = (
            HeldOutSums(self.plan, site, self.rows[site]),
            self.half.broadcast(step)["notes"],
        )
        return {
            "evaluation_size": lambda: size_tests(self.plan, self.rows[site]),
            "evaluation": sums.totals,
            "evaluation_cells": sums.tests,
            "evaluation_table": lambda: sums.table(known),
            "evaluation_influence": lambda: sums.influences(known),
        }[step.name]()


def entries_of(plan, p, y):
    """What each row adds to the score table, as two tensors."""
    found = plan.task.table_entries(score_table_of(plan), exact(p), y.numpy())
    return [torch.from_numpy(each) for each in found]


def summed_scores(plan, p, y, patients=None, noise=0.0, rng=None):
    """Under DP each patient's rows weigh 1 in all, and each total gets that much noise."""
    if not plan.private:
        return HeldOut(plan, p, y, patients).scores
    table = score_table_of(plan)
    left, right = entries_of(plan, p, y)
    if patients is not None:
        _, whose, counts = patients.unique(return_inverse=True, return_counts=True)
        left = left / counts[whose, None]
    total = left.double().T @ right.double()
    total += noise * torch.from_numpy(rng.normal(size=total.shape))
    return score_totals(plan.data, table, total, noise, plan.evaluation.threshold)
