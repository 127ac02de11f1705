"""How far scores from sums over held-out rows lie from the scores of the rows themselves.

python -m benchmarks.held_out [TRIALS]
"""

import sys
from typing import NamedTuple

import numpy as np
import torch
from scipy import special, stats

from secure_fed.learning.scores import score_rows
from tests.outcomes import HeldOut, plan_for


class Case(NamedTuple):
    task: str = "classification"
    rows: int = 500
    prevalence: float = 0.3
    auc: float = 0.8
    shares: tuple[float, ...] = (1 / 3, 1 / 3, 1 / 3)  # of the rows, by site
    shift: float = 0.0  # between one site's scores and the next one's, in deviations
    scale: float = 1.0  # of the log odds; 1 is calibrated


CASES = [
    Case(),
    Case(prevalence=0.05),
    Case(auc=0.95),
    Case(auc=0.6, prevalence=0.1),
    Case(scale=0.2),
    Case(scale=4),
    Case(shares=(0.8, 0.15, 0.05)),
    Case(shift=1.0),
    Case(shift=2.0),
    Case(rows=5000, shift=2.0),
    Case(rows=124),
    Case(rows=5000),
    *(Case("survival", rows, 0.5) for rows in (124, 500, 5000)),
]


def draw(case, rng):
    """Return the predictions, the labels, and each row's site."""
    sites = rng.choice(len(case.shares), case.rows, p=case.shares)
    z = rng.normal(size=case.rows) + case.shift * (sites - 1)
    if case.task == "survival":
        times, ends = rng.exponential(np.exp(-z)), rng.uniform(0, 3, case.rows)
        p = special.expit(case.scale * z - 1)[:, None]
        y = np.stack([np.minimum(times, ends), times < ends], 1)
    else:
        gap, y = 2**0.5 * stats.norm.ppf(case.auc), rng.random(case.rows) < case.prevalence
        odds = special.logit(case.prevalence) + case.scale * gap * (z + gap * y - gap / 2)
        p, y = special.expit(np.stack([-odds, odds], 1)), y.astype(np.int64)
    return torch.from_numpy(p), torch.from_numpy(y), torch.from_numpy(sites)


def errors(case, trials):
    """Return each score's errors, over the trials in which it was given."""
    plan, rng = plan_for(case.task), np.random.default_rng(0)
    found = {name: [] for name in ("auc", "concordance", "auprc", "calibration_error")}
    for _ in range(trials):
        p, y, sites = draw(case, rng)
        summed, exact = HeldOut(plan, p, y, sites=sites).scores, score_rows(plan.data, p, y)
        for name, own in found.items():
            if getattr(summed, name) is not None:
                own.append(getattr(summed, name) - getattr(exact, name))
    return {name: np.array(own) for name, own in found.items() if own}


if __name__ == "__main__":
    trials = int(sys.argv[1]) if sys.argv[1:] else 100
    for case in CASES:
        print(", ".join(f"{k} {v}" for k, v in case._asdict().items() if v != getattr(Case(), k)))
        for name, own in errors(case, trials).items():
            figures = f"mean {own.mean():+.4f}, largest {np.abs(own).max():.4f}"
            print(f"  {name}: given in {len(own)} of {trials}; error: {figures}")
