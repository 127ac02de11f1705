"""Made-up DataFrames with every usual type of column."""

import numpy as np
import pandas as pd


def patients(seed, count=120):
    rng = np.random.default_rng(seed)
    ill = rng.random(count) < 0.5

    def gaps():
        return rng.random(count) < 0.1

    frame = pd.DataFrame(
        {
            "ward": pd.Categorical(rng.choice(["west", "east", "north"], count)),
            "age": pd.Series(rng.normal(45 + 20 * ill, 8).round()).astype("Int64").mask(gaps()),
            "dose": pd.Series(rng.normal(2 + ill, 0.7).round(2), dtype="float32").mask(gaps()),
            "weight": rng.normal(80, 9, count),
            "smoker": pd.Series(rng.random(count) < 0.4, dtype="boolean").mask(gaps()),
            "seen": pd.Series(np.datetime64("2020-01-01") + rng.integers(900, size=count)),
            "band": pd.cut(rng.random(count), [0, 0.5, 1]),
            "stage": pd.Series([[1, "2b", 3.0, None][n] for n in rng.integers(4, size=count)]),
            "days": rng.exponential(200 - 100 * ill).round() + 1,
            "outcome": np.where(ill, "yes", "no"),
        }
    )
    frame["seen"] = frame["seen"].mask(gaps())
    frame.index = rng.permutation(count) // 2 * 7  # out of order, and with repeats
    return frame[list(rng.permutation(frame.columns))] if seed else frame


def three_sites():
    return {name: patients(seed) for seed, name in enumerate("abc")}


def saved(frames, folder):
    for name, frame in frames.items():
        frame.to_csv(folder / f"{name}.csv", index=False)
    return {name: folder / f"{name}.csv" for name in frames}
