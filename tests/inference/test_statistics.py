"""Table 1 from sums: the pooled figures, with small cells kept out of what is published."""

import itertools
import tomllib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from benchmarks import unmasked
from secure_fed.methods import Listing
from secure_fed.methods.statistics.summary import with_overall
from secure_fed.methods.statistics.suppression import hidden_cells
from tests.inference.cohorts import WARDS, cohort, prepared


def results(family, frame, keys=None, columns=None):
    return unmasked.run(*prepared(family, frame, keys, columns, "statistics"))[0]


def statistics(*arguments):
    rows = unmasked.file_in(results(*arguments), "statistics.csv")
    found = {tuple(key): value for *key, value in rows}
    assert len(found) == len(rows)
    return found


def assert_describes(found, name, level, values):
    expected = {"count": values.count(), "missing": values.isna().sum(), "sd": values.std()}
    assert {key: found[name, key, level] for key in expected} == pytest.approx(expected, rel=1e-7)
    assert found[name, "mean", level] == pytest.approx(values.mean(), rel=1e-11)
    quartiles = [found[name, key, level] for key in ("q1", "median", "q3")]
    expected = values.quantile([0.25, 0.5, 0.75]).tolist()
    assert quartiles == pytest.approx(expected, abs=1e-5 * values.std() + 1e-11 * abs(expected[1]))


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
    assert_describes(statistics("binomial", frame), "age", "", frame.age)


def test_a_column_with_no_values_and_a_study_with_no_numbers():
    frame = cohort("binomial").assign(age=np.nan)
    found = statistics("binomial", frame)
    assert [found["age", key, ""] for key in ("count", "missing", "median")] == [0, 600, None]
    found = statistics("binomial", frame, {}, {"age": None, "platelets": None})
    assert found["ward", "count", "east"] == (frame.ward == "east").sum()


def test_a_small_cell_is_suppressed_and_cannot_be_had_by_subtraction():
    frame = cohort("binomial")
    frame.loc[frame.index[frame.y == 1][:2], "ward"] = "attic"
    columns = {"ward": {"categories": [*WARDS, "attic"]}}
    found = statistics("binomial", frame, {}, columns)
    for ending in ("", " | y=1"):
        counts = [found["ward", "count", ward + ending] for ward in ("attic", *WARDS)]
        assert counts[0] is None
        assert counts.count(None) == 2
    assert statistics("binomial", frame, {"min_cell": 1}, columns)["ward", "count", "attic"] == 2


def test_a_small_group_hides_its_figures_and_another_groups():
    frame = cohort("binomial").assign(y=lambda f: (f.index < 3) * 1)
    found = statistics("binomial", frame)
    assert {value for (_, _, level), value in found.items() if "y=" in level} == {None}
    assert found["y", "count", "0"] is found["y", "count", "1"] is None
    assert_describes(found, "age", "", frame.age)


@given(
    arrays(np.float64, st.tuples(st.integers(2, 3), st.integers(2, 4)), elements=st.integers(0, 12))
)
def test_no_published_total_gives_a_small_cell(by_group):
    table = with_overall(by_group)
    hidden = hidden_cells(table, 5)
    assert hidden[(table > 0) & (table < 5)].all()
    for line in itertools.chain(hidden, hidden.T):
        assert line.sum() != 1


def test_ranges_for_a_later_study_come_from_the_sums():
    frame, wide = cohort("binomial"), {"age": {"range": [0, 1e6], "missing": ["999"]}}
    (listing,) = (r for r in results("binomial", frame, {}, wide) if isinstance(r, Listing))
    columns = tomllib.loads(listing.text)["data"]["columns"]
    low, high = columns["age"]["range"]
    assert frame.age.between(low, high).mean() > 0.98
    assert high - low < 10 * frame.age.std()  # the declared range is 100,000 deviations wide
    assert (columns["age"]["missing"], columns["ward"]) == (["999"], {"categories": WARDS})


def test_the_mean_of_a_rare_flag_is_a_small_cell_too():
    frame = cohort("binomial").assign(age=lambda f: (f.index < 3) * 1.0)
    found = statistics("binomial", frame)
    assert (found["age", "mean", ""], found["age", "count", ""]) == (None, 600)
