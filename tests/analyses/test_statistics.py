"""Table 1 from sums: the pooled figures, with small cells kept out of what is published."""

import tomllib

import numpy as np
import pandas as pd
import pytest

from benchmarks import unmasked
from secure_fed.methods import Listing, Table
from tests.analyses.cohorts import WARDS, cohort, prepared


def results(family, frame, keys=None, columns=None):
    return unmasked.run(*prepared(family, frame, keys, columns, "statistics"))[0]


def statistics(*arguments):
    rows = unmasked.file_in(results(*arguments), "statistics.csv")
    found = {tuple(key): value for *key, value in rows}
    assert len(found) == len(rows)
    return found


def assert_describes(found, name, level, values, within=0.15):
    expected = {"count": values.count(), "missing": values.isna().sum(), "sd": values.std()}
    assert {key: found[name, key, level] for key in expected} == pytest.approx(expected, rel=1e-7)
    assert found[name, "mean", level] == pytest.approx(values.mean(), rel=1e-11)
    quartiles = [found[name, key, level] for key in ("q1", "median", "q3")]
    expected = values.quantile([0.25, 0.5, 0.75]).tolist()
    assert quartiles == pytest.approx(
        expected, abs=within * values.std() + 1e-11 * abs(expected[1])
    )


@pytest.mark.parametrize("family", ["binomial", "gaussian", "cox"])
def test_figures_are_the_pooled_ones_overall_and_by_outcome(family):
    frame = cohort(family)
    frame.loc[::9, "age"], frame.loc[::11, "ward"] = np.nan, None
    found = statistics(family, frame)
    groups = {} if family == "gaussian" else {f"y={y}": part for y, part in frame.groupby("y")}
    for level, part in ({"": frame} | groups).items():
        for name in ("age", "platelets", {"gaussian": "y", "cox": "months"}.get(family, "age")):
            assert_describes(found, name, level, part[name])
        for ward, count in part.ward.value_counts().items():
            assert found["ward", "count", f"{ward} | {level}" if level else ward] == count
        assert found["ward", "missing", level] == part.ward.isna().sum()
    assert found["age", "median", ""] == frame.age.median()
    assert family == "gaussian" or found["y", "count", "1"] == frame.y.sum()


@pytest.mark.parametrize(
    "change",
    [
        lambda age: age * 1e-9,
        lambda age: age + 1e9,
        lambda age: np.exp(age / 4),
        lambda age: -age,
        lambda age: (age > 75) * 1.0,
        lambda age: age * 0 + 0.5,
    ],
)
def test_values_need_not_be_near_their_declared_range(change):
    frame = cohort("binomial")
    frame["age"] = change(frame.age)
    assert_describes(
        statistics("binomial", frame, {"privacy.min_cell": 1}), "age", "", frame.age, 1e-3
    )


SHAPES = {
    "normal": lambda rng: rng.normal(0, 1, 500),
    "ages": lambda rng: rng.normal(60, 11, 500).round(),
    "pressures": lambda rng: rng.normal(130, 19, 500).round(),
    "tens": lambda rng: 10 * rng.normal(13, 2, 500).round(),
    "tenths": lambda rng: rng.normal(4.2, 0.4, 500).round(1),
    "skewed": lambda rng: rng.lognormal(2, 1.2, 500),
    "visits": lambda rng: 1.0 * rng.poisson(2.7, 500),
    "mostly 0": lambda rng: (rng.random(500) < 0.45) * rng.exponential(30, 500),
    "negative": lambda rng: -rng.integers(738000, 739000, 500) * 1.0,
}


@pytest.mark.parametrize("seed", range(2))
def test_on_500_rows_a_median_is_within_a_twentieth_of_a_deviation(seed):
    rng = np.random.default_rng(seed)
    frame = cohort("binomial", 500, seed).assign(**{n: draw(rng) for n, draw in SHAPES.items()})
    found = statistics("binomial", frame, {}, {name: {"range": [-1e6, 1e6]} for name in SHAPES})
    for name in SHAPES:
        error = found[name, "median", ""] - frame[name].median()
        assert abs(error) < 0.05 * frame[name].std(), name


def test_groups_that_hardly_overlap_get_their_own_medians():
    frame = cohort("binomial").assign(platelets=lambda f: f.platelets + 6000 * f.y)
    found = statistics("binomial", frame)
    for y, part in frame.groupby("y"):
        assert found["platelets", "median", f"y={y}"] == pytest.approx(
            part.platelets.median(), abs=90
        )


def test_a_column_with_no_values_and_a_study_with_no_numbers():
    frame = cohort("binomial").assign(age=np.nan)
    found = statistics("binomial", frame)
    assert [found["age", key, ""] for key in ("count", "missing", "median")] == [0, 600, None]
    found = statistics("binomial", frame, {}, {"age": None, "platelets": None})
    assert found["ward", "count", "east"] == (frame.ward == "east").sum()


def test_a_column_of_0_and_1_is_shown_as_a_count():
    frame = cohort("binomial").assign(age=lambda f: (f.age > 60) * 1.0)
    table = next(part for part in results("binomial", frame) if isinstance(part, Table))
    assert table.rows[1][:2] == [
        "age = 1, n (%)",
        f"{frame.age.sum():.0f} ({frame.age.mean():.1%})",
    ]
    found = statistics("binomial", frame)
    assert found["age", "count", "1 | y=1"] == frame.age[frame.y == 1].sum()
    assert found["age", "mean", ""] == pytest.approx(frame.age.mean())


@pytest.mark.parametrize("family", ["binomial", "cox"])
def test_a_patient_counts_once_however_many_visits(family):
    once = cohort(family).rename_axis("patient").reset_index()
    later = once[once.y == 1].assign(age=lambda f: f.age + 5)
    assert statistics(family, pd.concat([once, later, later])) == statistics(family, once)


def test_ranges_for_a_later_study_come_from_the_sums():
    frame, wide = cohort("binomial"), {"age": {"range": [0, 1e6], "missing": ["999"]}}
    (listing,) = (r for r in results("binomial", frame, {}, wide) if isinstance(r, Listing))
    columns = tomllib.loads(listing.text)["data"]["columns"]
    low, high = columns["age"]["range"]
    assert frame.age.between(low, high).mean() > 0.98
    assert high - low < 10 * frame.age.std()  # the declared range is 100,000 deviations wide
    assert (columns["age"]["missing"], columns["ward"]) == (["999"], {"categories": WARDS})
