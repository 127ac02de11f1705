"""How often the AUC's 95% interval holds the true AUC, from rows and from sums."""

import argparse
from dataclasses import dataclass

import numpy as np
import torch
from scipy import special, stats

from secure_fed.learning.scores import score_rows
from tests.outcomes import plan_for, summed_scores


@dataclass(frozen=True)
class Case:
    source: str  # "rows", "sums", or "no prevalence" for the sums of a study that states none
    rows: int
    prevalence: float
    visits: int = 1  # of a patient, on average
    noise: float = 0.0  # on each total: 7 is four sites at ε = 3
    auc: float = 0.8


CASES = [
    *(Case(source, *size) for source in ("rows", "sums") for size in [(100, 0.4), (300, 0.07)]),
    *(Case(source, 1000, 0.07) for source in ("rows", "sums", "no prevalence")),
    *(Case(source, 1000, 0.3, visits=5) for source in ("rows", "sums")),
    *(Case(source, 500, 0.3, auc=0.95) for source in ("rows", "sums")),
    *(Case(source, 1000, 0.3, noise=7) for source in ("sums", "no prevalence")),
    *(Case("sums", rows, 0.07, noise=7) for rows in (2000, 20_000)),
    Case("sums", 300, 0.4, noise=7),
    Case("sums", 2500, 0.3, visits=5, noise=7),
]


def coverage(case, trials):
    """The share of the intervals that cover, their mean width, and the share that were given."""
    keys = {"data.prevalence": None if case.source == "no prevalence" else case.prevalence}
    keys |= {f"sites.{name}.rows": round(case.rows / case.visits / 0.6) for name in "abc"}
    keys |= {"data.patient": "who"} if case.visits > 1 else {}
    plan = plan_for("classification", keys | ({"privacy.epsilon": 3.0} if case.noise else {}))
    rng, intervals = np.random.default_rng(0), []
    for _ in range(trials):
        sample = draw(case, rng)
        if case.source == "rows":
            scores = score_rows(plan.data, *sample)
        else:
            scores = summed_scores(plan, *sample, case.noise, rng)
        intervals += [scores.intervals["auc"]] if scores and "auc" in scores.intervals else []
    low, high = np.array(intervals).T
    return np.mean((low <= case.auc) & (case.auc <= high)), np.mean(high - low), len(low) / trials


def draw(case, rng):
    """A calibrated model's risks. A patient has one outcome, and 70% of the score's variance."""
    people, gap = case.rows // case.visits, 2**0.5 * stats.norm.ppf(case.auc)
    whose = np.repeat(np.arange(people), 1 + rng.poisson(case.visits - 1, people))
    y = (rng.random(people) < case.prevalence)[whose]
    z = 0.7**0.5 * rng.normal(size=people)[whose] + 0.3**0.5 * rng.normal(size=len(y)) + gap * y
    risk = special.expit(special.logit(case.prevalence) + gap * (z - gap / 2))
    patients = torch.from_numpy(rng.integers(-(2**63), 2**63, people)[whose])
    p = torch.from_numpy(np.stack([1 - risk, risk], 1))
    return p, torch.from_numpy(y).long(), patients if case.visits > 1 else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    trials = parser.parse_args().trials
    print("| From | Rows | Positive | Visits | Noise | AUC | Covered | Width | Given |")
    print("|---" * 9 + "|")
    for case in CASES:
        covered, width, given = coverage(case, trials)
        cells = [*map(str, vars(case).values()), f"{covered:.1%}", f"{width:.3f}", f"{given:.0%}"]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
