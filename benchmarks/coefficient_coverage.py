"""How often the 95% intervals of `glm` and `cox` cover the truth, with DP and without.

    python -m benchmarks.coefficient_coverage [--studies 300] [--epsilon inf,3,1] [FAMILY ...]

Each study has four sites that differ in age, a skewed laboratory value in the thousands, and two
columns of categories. Survival times are Weibull, so no bin's hazard is constant.
"""

import argparse
import logging
import math

import numpy as np

from benchmarks import unmasked

SITES = 4
COLUMNS = {
    "age": {"range": [18, 100]},
    "enzyme": {"range": [0, 8000]},
    "stage": {"categories": ["I", "II", "III"]},
    "treated": {"categories": ["no", "yes"]},
}
TRUTH = {"age": 0.03, "enzyme": 2e-4, "stage=II": 0.3, "stage=III": 0.7, "treated=yes": -0.5}
INTERCEPT = -3.0
EVENTS = {"label": "y", "classes": ["0", "1"]}
OUTCOMES = {
    "binomial": EVENTS,
    "gaussian": {"label": "y", "task": "regression", "label_range": [-6, 6]},
    "poisson": {"label": "y", "task": "regression", "label_range": [0, 10]},
    "cox": EVENTS | {"task": "survival", "time": "years", "time_bins": [0.5, 1, 2, 3, 5]},
}


def site_rows(family, count, site, rng):
    columns = {
        "age": rng.normal(55 + 3 * site, 11, count),
        "enzyme": rng.lognormal(7.5, 0.45, count),
        "stage": rng.choice(3, count, p=[0.45, 0.35, 0.2]),
        "treated": rng.integers(0, 2, count),
    }
    stage = columns["stage"]
    x = np.stack([columns["age"], columns["enzyme"], stage == 1, stage == 2, columns["treated"]], 1)
    predictor = INTERCEPT + x @ np.array(list(TRUTH.values()))
    if family == "cox":
        event = 3 * (rng.exponential(size=count) / np.exp(predictor)) ** (1 / 1.3)
        end = rng.uniform(1, 6, count)
        return unmasked.rows_of(columns, np.stack([np.minimum(event, end), event < end], 1))
    draws = {
        "binomial": (rng.logistic(predictor) > 0) * 1,
        "gaussian": rng.normal(predictor),
        "poisson": rng.poisson(np.exp(predictor)) * 1.0,
    }
    return unmasked.rows_of(columns, draws[family])


def measure(family, rows, epsilon, studies, keys=None):
    """For each term: the share of intervals that are given, their coverage, and their width."""
    method = "cox" if family == "cox" else "glm"
    keys = {"privacy.epsilon": epsilon} | (keys or {})
    keys |= {"glm.family": family} if method == "glm" else {}
    data, sizes = OUTCOMES[family] | {"columns": COLUMNS}, [rows // SITES] * SITES
    plan, rng = unmasked.plan_for(method, data, sizes, keys), np.random.default_rng(0)
    truth = TRUTH | ({"intercept": INTERCEPT} if method == "glm" else {})
    intervals = np.empty((studies, len(truth), 2))
    for study in range(studies):
        drawn = [site_rows(family, size, site, rng) for site, size in enumerate(sizes)]
        found = unmasked.coefficients(plan, drawn)[0]
        intervals[study] = np.array([found[term][2:4] for term in truth], float)
    low, high, values = intervals[..., 0], intervals[..., 1], np.array(list(truth.values()))
    given, covering = ~np.isnan(low), (low <= values) & (values <= high)
    widths = np.where(given, high - low, 0).sum(0) / given.sum(0).clip(min=1)
    return given.mean(0), covering.sum(0) / given.sum(0).clip(min=1), widths


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(OUTCOMES))
    parser.add_argument("--studies", type=int, default=300)
    parser.add_argument("--rows", type=int, default=3000)
    parser.add_argument("--epsilon", default="inf,3,1")
    parser.add_argument("--noise", default="own", choices=["own", "shared"])
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    print("| Model | ε | Intervals given | Coverage | By term | Width, over that without DP |")
    for family in given.families:
        plain = measure(family, given.rows, math.inf, given.studies)
        for epsilon in map(float, given.epsilon.split(",")):
            shown, covered, widths = plain
            if epsilon < math.inf:
                keys = {"privacy.noise": given.noise}
                shown, covered, widths = measure(family, given.rows, epsilon, given.studies, keys)
            overall = np.average(covered, weights=shown + 1e-12)
            print(
                f"| {family} | {epsilon:g} | {shown.mean():.0%} | {overall:.1%} | "
                f"{covered.min():.1%} to {covered.max():.1%} | {np.mean(widths / plain[2]):.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
