"""How often the 95% intervals of `glm` and `cox` cover the truth, with DP and without.

    python -m benchmarks.coefficient_coverage [--studies 200] [--rows 6000] [--epsilon inf,8,3]

Each study has four sites of unequal size. The sicker a site's patients, the more of them it
treats, so a fit that ignores the site gets the treatment's sign wrong. The model has a skewed
laboratory value, a rare stage, and an interaction of age and stage. Survival times are Weibull,
with another shape at each site.
"""

import argparse
import logging
import math
from typing import NamedTuple

import numpy as np

from benchmarks import unmasked
from secure_fed import InputError

SHARES = [0.4, 0.3, 0.2, 0.1]
BASELINES, TREATED, SHAPES = [-0.7, 0, 0.6, 1.2], [0.15, 0.4, 0.7, 0.85], [1.4, 1.1, 0.9, 0.7]
STAGES = {"I": 0.6, "II": 0.36, "III": 0.04}
COLUMNS = {
    "age": {"range": [18, 100]},
    "enzyme": {"range": [0, 8000]},
    "stage": {"categories": list(STAGES)},
    "treated": {"categories": ["no", "yes"]},
}
TRUTH = {
    "age": 0.03,
    "enzyme": 2e-4,
    "stage=II": 0.9,
    "stage=III": 1.6,
    "treated=yes": -0.4,
    "age:stage=II": -0.01,
    "age:stage=III": -0.015,
}
INTERCEPT = -3.2
EVENTS = {"label": "y", "classes": ["0", "1"]}
OUTCOMES = {
    "binomial": EVENTS,
    "gaussian": {"label": "y", "task": "regression", "label_range": [-6, 6]},
    "poisson": {"label": "y", "task": "regression", "label_range": [0, 10]},
    "cox": EVENTS | {"task": "survival", "time": "years", "time_bins": [0.3, 0.7, 1.3, 2, 3, 6]},
}


class Measured(NamedTuple):
    """One value of each for every term of `TRUTH`."""

    given: np.ndarray  # the share of the studies that gave an interval
    covered: np.ndarray  # the share of those that hold the truth
    widths: np.ndarray  # their mean


def site_rows(family, count, site, rng):
    age, stage = rng.normal(55 + 3 * site, 11, count), rng.choice(3, count, p=[*STAGES.values()])
    enzyme, treated = rng.lognormal(7.5, 0.45, count), rng.random(count) < TREATED[site]
    columns = {"age": age, "enzyme": enzyme, "stage": stage, "treated": treated}
    second, third = stage == 1, stage == 2
    x = np.stack([age, enzyme, second, third, treated, age * second, age * third], 1)
    predictor = INTERCEPT + BASELINES[site] + x @ np.array(list(TRUTH.values()))
    if family == "cox":
        event = 3 * (rng.exponential(size=count) / np.exp(predictor)) ** (1 / SHAPES[site])
        end = rng.uniform(1, 6, count)
        return unmasked.rows_of(columns, np.stack([np.minimum(event, end), event < end], 1))
    draws = {
        "binomial": (rng.logistic(predictor) > 0) * 1,
        "gaussian": rng.normal(predictor),
        "poisson": rng.poisson(np.exp(predictor)) * 1.0,
    }
    return unmasked.rows_of(columns, draws[family])


def measure(family, rows, epsilon, studies, keys=None):
    """A study that gives no table counts as giving no interval."""
    method = "cox" if family == "cox" else "glm"
    keys = {"privacy.epsilon": epsilon, f"{method}.interactions": [["age", "stage"]]} | (keys or {})
    keys |= {"glm.family": family} if method == "glm" else {}
    data, sizes = OUTCOMES[family] | {"columns": COLUMNS}, [round(rows * each) for each in SHARES]
    plan, rng = unmasked.plan_for(method, data, sizes, keys), np.random.default_rng(0)
    intervals = np.full((studies, len(TRUTH), 2), np.nan)
    for study in range(studies):
        drawn = [site_rows(family, size, site, rng) for site, size in enumerate(sizes)]
        try:
            found = unmasked.coefficients(plan, drawn)[0]
        except InputError:
            continue
        intervals[study] = np.array([found[term][2:4] for term in TRUTH], float)
    low, high, values = intervals[..., 0], intervals[..., 1], np.array(list(TRUTH.values()))
    given, covering = ~np.isnan(low), (low <= values) & (values <= high)
    with np.errstate(invalid="ignore"):
        widths = np.where(given, high - low, 0).sum(0) / given.sum(0)
        return Measured(given.mean(0), covering.sum(0) / given.sum(0), widths)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(OUTCOMES))
    parser.add_argument("--studies", type=int, default=200)
    parser.add_argument("--rows", type=int, default=6000)
    parser.add_argument("--epsilon", default="inf,8,3")
    parser.add_argument("--noise", default="own", choices=["own", "shared"])
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    print("| Model | ε | Intervals given | Coverage | By term | Width: treatment | Widest |")
    treatment, epsilons = (
        list(TRUTH).index("treated=yes"),
        list(map(float, given.epsilon.split(","))),
    )
    for family in given.families:
        plain = measure(family, given.rows, math.inf, given.studies if math.inf in epsilons else 5)
        for epsilon in epsilons:
            shown, covered, widths = plain
            if epsilon < math.inf:
                keys = {"privacy.noise": given.noise}
                shown, covered, widths = measure(family, given.rows, epsilon, given.studies, keys)
            overall, ratios = np.nansum(covered * shown) / shown.sum(), widths / plain.widths
            print(
                f"| {family} | {epsilon:g} | {shown.mean():.0%} | {overall:.1%} | "
                f"{np.nanmin(covered):.1%} to {np.nanmax(covered):.1%} | "
                f"{ratios[treatment]:.2f}× | {np.nanmax(ratios):.2f}× |",
                flush=True,
            )


if __name__ == "__main__":
    main()
