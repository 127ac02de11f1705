"""How far Table 1's medians, which come from bins, lie from the pooled ones on 500 patients."""

import numpy as np

from benchmarks import unmasked

ROWS, COHORTS = 500, 24
SHAPES = {
    "Normal": lambda rng: rng.normal(0, 1, ROWS),
    "Uniform": lambda rng: rng.random(ROWS),
    "Log-normal, σ = 1.2": lambda rng: rng.lognormal(2, 1.2, ROWS),
    "Zero in 55% of patients": lambda rng: (rng.random(ROWS) < 0.45) * rng.exponential(30, ROWS),
    "Poisson, mean 2.7": lambda rng: rng.poisson(2.7, ROWS),
    "Whole numbers, deviation 10": lambda rng: rng.normal(60, 10, ROWS).round(),
    "Whole numbers, deviation 15": lambda rng: rng.normal(60, 15, ROWS).round(),
    "Whole numbers, deviation 19": lambda rng: rng.normal(130, 19, ROWS).round(),
    "Days within three years": lambda rng: rng.integers(738000, 739000, ROWS),
}


def errors(seed):
    """Each shape's error in one cohort, in standard deviations."""
    rng = np.random.default_rng(1000 + seed)
    site = rng.choice(3, ROWS, p=[0.6, 0.28, 0.12] if seed % 2 else None)
    y = rng.integers(0, 2, ROWS)
    values = {f"x{place}": draw(rng) for place, draw in enumerate(SHAPES.values())}
    rows = [
        unmasked.rows_of({name: own[site == n] for name, own in values.items()}, y[site == n])
        for n in range(3)
    ]
    columns = {name: {"range": [0, 1e6]} for name in values}
    data = {"label": "y", "classes": ["0", "1"], "columns": columns}
    results, _ = unmasked.run(unmasked.plan_for("statistics", data, map(len, rows)), rows)
    found = {tuple(key): value for *key, value in unmasked.file_in(results, "statistics.csv")}
    return [abs(found[n, "median", ""] - np.median(own)) / own.std() for n, own in values.items()]


def main():
    print("| Column | Mean error | Largest error | Cohorts over 0.05 |\n|---|---|---|---|")
    for name, own in zip(SHAPES, np.transpose(list(map(errors, range(COHORTS)))), strict=True):
        print(f"| {name} | {own.mean():.3f} | {own.max():.3f} | {(own > 0.05).sum()} |")


if __name__ == "__main__":
    main()
