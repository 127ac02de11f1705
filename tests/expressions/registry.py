"""A made-up registry of three hospitals, and ways to analyse it without the protocol."""

from datetime import date
from functools import cache

import numpy as np
import pandas as pd
import pytest

from benchmarks import unmasked
from secure_fed.data.read import read
from secure_fed.study.checks import validate

DAYS = [date(2015, 1, 1), date(2024, 1, 1)]
COLUMNS = {
    "age": {"range": [18, 95]},
    "crp": {"range": [0.1, 300]},
    "sex": {"categories": ["F", "M"]},
    "stage": {"categories": ["I", "II", "III"]},
    "treated": {"range": [0, 1]},
    "ph.ecog": {"range": [0, 2]},
    "blood pressure": {"range": [60, 220]},
    "w": {"range": [0, 10]},
    "start": {"dates": DAYS},
    "end": {"dates": DAYS},
}
DATA = {
    "kind": "table",
    "task": "survival",
    "label": "status",
    "classes": ["alive", "dead"],
    "time": "days",
    "time_bins": [100, 200, 400, 800],
    "columns": COLUMNS,
}


@cache
def _registry(rows, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"site": np.arange(rows) % 3, "sex": rng.choice(["F", "M"], rows)})
    frame["age"] = (rng.normal(55, 12, rows) + 3 * frame.site).clip(18, 95).round()
    frame["crp"] = rng.lognormal(2, 0.7, rows).round(1)
    frame["stage"] = rng.choice(["I", "II", "III"], rows)
    frame["ph.ecog"] = rng.integers(0, 3, rows)
    frame["blood pressure"] = (rng.normal(100, 12, rows) + frame.age / 2).round()
    sick = 0.04 * (frame.age - 58) + 0.4 * (frame.stage == "III") + 0.3 * np.log(frame.crp / 7)
    frame["treated"] = (rng.logistic(sick + 0.4 * frame.site - 0.4) > 0) * 1
    frame["w"] = rng.uniform(0.5, 3, rows).round(2)
    event, end = (
        rng.exponential(500 * np.exp(0.5 * frame.treated - sick)),
        rng.uniform(0, 800, rows),
    )
    frame["days"] = np.ceil(np.minimum(event, end))
    frame["status"] = np.where(event < end, "dead", "alive")
    frame["start"] = pd.Timestamp("2016-01-01") + pd.to_timedelta(rng.integers(0, 1500, rows), "D")
    frame["end"] = frame.start + pd.to_timedelta(frame.days, "D")
    return frame


def registry(rows=1500, seed=0):
    return _registry(rows, seed).copy()


def document(method="glm", rows=500, **keys):
    sites = {f"s{number}": {"rows": rows} for number in range(3)}
    return {"method": method, "sites": sites, "data": DATA} | keys


def plan_of(method="glm", earlier=None, **keys):
    return validate(document(method, **keys), None, earlier).plan


def saved(frame, folder):
    paths = {f"s{site}": folder / f"s{site}.csv" for site in sorted(set(frame.site))}
    for (_, part), path in zip(frame.groupby("site"), paths.values(), strict=True):
        part.drop(columns="site").to_csv(path, index=False)
    return paths


def solved(plan, paths, earlier=None):
    """The solver after its last sum. `earlier` is the solver whose fit gives the weights."""
    rows = [read(path, plan.data_of(name), "required") for name, path in paths.items()]
    return unmasked.coordinated(plan, rows, earlier)[0]


def estimates(solver):
    """Each term's estimate and standard error, without the intercept."""
    rows = unmasked.file_in(solver.results(), "coefficients.csv")
    return {term: numbers[:2] for term, *numbers in rows if term != "intercept"}


def assert_equal(found, values, errors):
    """To 0.01 of a standard error. The terms are in the same order."""
    assert len(found) == len(values)
    for (term, own), value, error in zip(found.items(), values, errors, strict=True):
        assert own == pytest.approx([value, error], abs=0.01 * error), term
