"""No published file gives away a figure that rests on fewer than `privacy.min_cell` patients.

Each attack reads only what is published. Its control is the same run with the rule turned down.
"""

import itertools
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.optimize import linprog
from statsmodels.duration.survfunc import SurvfuncRight

from benchmarks import unmasked
from secure_fed import InputError
from secure_fed.analyses.inference.count_tests import Grade
from secure_fed.analyses.statistics.cells import hidden_cells
from secure_fed.analyses.statistics.summary import with_overall
from secure_fed.data.read_counts import ColumnCounts, ReadCounts
from secure_fed.methods import Curves, Table
from tests.analyses.cohorts import WARDS, cohort, fit, prepared
from tests.analyses.test_statistics import assert_describes, results, statistics

OFF = {"privacy.min_cell": 1}
ATTIC = {"ward": {"categories": [*WARDS, "attic"]}}
FLAG = {"flag": {"range": [0, 1]}}


def test_five_cases_values_cannot_be_solved_from_their_summary():
    frame = cohort("binomial").assign(y=lambda f: (f.index < 5) * 1)

    def solved(keys):
        found = statistics("binomial", frame, keys)
        figures = [found["age", key, "y=1"] for key in ("mean", "sd", "q1", "median", "q3")]
        if None in figures:
            return None
        mean, sd, *middle = figures
        total, squares = 5 * mean - sum(middle), 4 * sd**2 + 5 * mean**2 - np.square(middle).sum()
        gap = (2 * squares - total**2) ** 0.5
        return [(total - gap) / 2, *middle, (total + gap) / 2]

    assert solved(OFF) == pytest.approx(sorted(frame.age[:5]))
    assert solved({}) is None
    found = statistics("binomial", frame)
    assert {value for (_, _, level), value in found.items() if "y=" in level} == {None}
    assert found["y", "count", "0"] is found["y", "count", "1"] is None
    assert_describes(found, "age", "", frame.age)


def test_a_quartile_needs_enough_patients_on_each_side():
    found = statistics("binomial", cohort("binomial").assign(y=lambda f: (f.index < 25) * 1))
    shown = [found["age", key, "y=1"] is not None for key in ("mean", "q1", "median", "q3")]
    assert shown == [True, False, True, False]


@pytest.mark.parametrize("usual", [[0], [40], [1, 2]])
def test_a_number_in_which_one_patient_differs_has_no_mean(usual):
    frame = cohort("binomial").assign(age=lambda f: np.resize(usual, len(f)) * 1.0)
    others = frame.age[1:].sum()
    frame.loc[0, "age"] = 73.5
    assert 600 * statistics("binomial", frame, OFF)["age", "mean", ""] - others == pytest.approx(
        73.5
    )
    found = statistics("binomial", frame)
    assert {found["age", key, at] for key in ("mean", "sd") for at in ("", "y=0", "y=1")} == {None}


def test_such_a_group_cannot_be_had_from_the_overall_mean_and_the_other_groups():
    frame = cohort("binomial")
    frame.loc[frame.index[frame.y == 1][2:], "age"] = 0
    found = statistics("binomial", frame)
    assert [found["age", "mean", at] is None for at in ("", "y=0", "y=1")] == [False, True, True]


def test_a_rare_flag_and_a_rare_category_are_hidden_with_a_second_cell():
    frame = cohort("binomial").assign(flag=lambda f: (f.index < 3) * 1.0)
    frame.loc[frame.index[frame.y == 1][:2], "ward"] = "attic"
    control = statistics("binomial", frame, OFF, ATTIC | FLAG)
    assert (control["ward", "count", "attic"], control["flag", "mean", ""]) == (2, 3 / 600)
    found = statistics("binomial", frame, {}, ATTIC | FLAG)
    assert found["flag", "mean", ""] is found["flag", "count", "0"] is None
    for ending in ("", " | y=1"):
        counts = [found["ward", "count", ward + ending] for ward in ("attic", *WARDS)]
        assert (counts[0], counts.count(None)) == (None, 2)
    assert found["ward", "count_under", "attic"] == 10
    table = next(p for p in results("binomial", frame, {}, ATTIC | FLAG) if isinstance(p, Table))
    assert ["attic", "<10", "–", "–"] in [[cell.strip() for cell in row] for row in table.rows]


def test_a_few_missing_values_cannot_be_counted_from_the_means_digits():
    frame = cohort("binomial")
    frame.loc[:2, "age"] = np.nan

    def fitting(keys):
        found = statistics("binomial", frame, keys)
        mean = Fraction(found["age", "mean", ""]).limit_denominator(600)
        return found, [600 - n for n in range(591, 600) if n % mean.denominator == 0]

    assert fitting(OFF)[1] == [3]
    found, candidates = fitting({})
    assert found["age", "count", ""] is found["age", "missing", ""] is None
    assert candidates != [3]
    assert found["age", "mean", ""] == pytest.approx(frame.age.mean(), abs=0.02 * frame.age.std())


def test_cells_that_misfit_are_counted_in_bands():
    frame = cohort("binomial")
    plan, rows = prepared("binomial", frame, method="statistics")
    tally = ReadCounts(len(rows[0]), dict.fromkeys(plan.data.columns, ColumnCounts(0, 0, 3, 24)))
    found = unmasked.run(plan, [replace(rows[0], tally=tally), *rows[1:]])[0]
    table = next(part for part in found if isinstance(part, Table) and "Censored" in part.columns)
    assert table.rows[0] == ["age", "0", "fewer than 10", "10 or more"]


@settings(max_examples=60)
@given(
    arrays(np.float64, st.tuples(st.integers(2, 4), st.integers(2, 4)), elements=st.integers(0, 12))
)
def test_no_linear_program_pins_a_small_cell(by_group):
    table, (groups, levels) = with_overall(by_group), by_group.shape
    verdicts = np.select([table == 0, table < 5], [Grade.EMPTY, Grade.FEW_PATIENTS], Grade.LARGE)
    verdicts[1:, verdicts[0] != Grade.LARGE] = Grade.UNTESTED
    assume((table.sum(1) >= 5).all())
    hidden = hidden_cells(verdicts, range(levels)).ravel()
    makes = np.kron(with_overall(np.eye(groups)), np.eye(levels))  # each cell, from the groups'
    is_known = ~hidden | (verdicts.ravel() == Grade.EMPTY)
    known = np.vstack([makes[is_known], np.kron(np.eye(groups), np.ones(levels))])
    for cell in np.flatnonzero((table > 0) & (table < 5)):
        assert hidden[cell]
        ends = [
            linprog(sign * makes[cell], A_eq=known, b_eq=known @ by_group.ravel()).fun
            for sign in (1, -1)
        ]
        assert -ends[1] - ends[0] >= 1


def _with_a_rare_ward(rare):
    frame, rng = cohort("cox", rows=1500), np.random.default_rng(1)
    frame["months"] = (frame.months - rng.random(len(frame))).round(2)
    frame.loc[:2, "ward"], frame.loc[:2, "y"] = rare, 1
    return frame


def _curves(frame, keys):
    keys = keys | {"curves": ["ward"], "columns": ["age"]}
    found = unmasked.run(*prepared("cox", frame, keys, ATTIC))[0]
    at_risk = {}
    for group, time, count, *_ in unmasked.file_in(found, "survival.csv"):
        at_risk.setdefault(group, {})[time] = count
    return at_risk, found


@pytest.mark.parametrize("rare", ["attic", None])
def test_a_small_groups_curve_does_not_follow_from_the_others(rare):
    def small_differences(keys):
        at_risk = _curves(_with_a_rare_ward(rare), keys)[0]
        at_risk.pop("ward=attic", None)  # as it was when only that curve was suppressed
        at_risk.pop("ward=missing", None)
        everyone = at_risk.pop("all")
        left = [n - sum(own.get(t, 0) for own in at_risk.values()) for t, n in everyone.items()]
        return {count for count in left if 0 < count < 10}, at_risk

    assert small_differences(OFF)[0] >= {1, 2, 3}
    differences, curves = small_differences({})
    assert not differences
    assert len(curves) == 3
    assert sum(name.endswith(f" or {rare or 'missing'}") for name in curves) == 1
    assert min(map(len, curves.values())) >= 4


def test_no_step_of_a_curve_or_of_a_difference_of_curves_rests_on_a_few_patients():
    frame = _with_a_rare_ward("attic")

    def fewest(keys):
        at_risk, counts = _curves(frame, keys)[0], []
        wards = {name: name.removeprefix("ward=").split(" or ") for name in at_risk if "=" in name}
        for shown in itertools.chain(*(itertools.combinations(wards, k) for k in range(3))):
            inside = frame.ward.isin([ward for name in shown for ward in wards[name]])
            times = sorted(set(at_risk["all"]).intersection(*(at_risk[name] for name in shown)))
            for part in (frame[inside], frame[~inside]):
                for start, end in itertools.pairwise([0, *times, np.inf]):
                    counts.append(part.y[part.months.between(start, end, "left")].sum())
                    counts.append((1 - part.y)[part.months.between(start, end, "left")].sum())
        return min(filter(None, counts))

    assert fewest(OFF | {"data.time_bins": [3, 6]}) == 1
    assert fewest({}) >= 10


def test_with_little_censoring_the_plot_keeps_its_points():
    frame = _with_a_rare_ward("east").assign(y=lambda f: (f.index % 100 > 0) * 1)
    at_risk, found = _curves(frame, {})
    (curve,) = next(part for part in found if isinstance(part, Curves)).curves
    assert sum(0 < t < 12 for t in at_risk["all"]) <= 1 < 15 < sum(t < 12 for t in curve.times)
    expected = SurvfuncRight(frame.months, frame.y)
    for time, value in zip(curve.times[1:], curve.values[1:], strict=True):
        assert value == pytest.approx(expected.surv_prob[expected.surv_times <= time][-1], abs=0.01)


def test_the_models_baseline_has_no_hazard_of_a_few_events():
    frame = cohort("cox")
    keys = {"data.time_bins": [3, 6, 12, 20, 30]}
    assert 0 < frame.y[frame.months > 20].sum() < 10

    def hazards(more):
        coordinator = unmasked.coordinated(*prepared("cox", frame, keys | more))[0]
        return len(np.unique(coordinator.model["intercepts"]))

    assert hazards(OFF) > hazards({}) == 4


@pytest.mark.parametrize("family", ["gaussian", "cox"])
def test_a_regression_refuses_a_term_that_rests_on_a_few_patients(family):
    frame = cohort(family).assign(flag=lambda f: (f.index % 2) * 1.0)
    few = frame.index[frame.y > 0][:3]
    rare_ward, rare_flag, rare_pair = frame.copy(), frame.assign(flag=1.0), frame.copy()
    rare_ward.loc[few, "ward"], rare_flag.loc[few, "flag"] = "attic", 0.0
    west = frame.index[(frame.ward == "west") & (frame.y > 0)]
    rare_pair.loc[frame.ward == "west", "flag"], rare_pair.loc[west[:3], "flag"] = 1.0, 0.0
    for rows, keys, columns, named in (
        (rare_ward, {}, ATTIC, "the category 'attic' of 'ward', so"),
        (rare_flag, {}, FLAG, "a value of 'flag' other than 1, so"),
        (
            rare_pair,
            {"interactions": [["ward", "flag"]]},
            FLAG,
            "the category 'west' of 'ward' with",
        ),
    ):
        assert fit(family, rows, keys | OFF, columns)["age"][1] > 0
        with pytest.raises(InputError, match=f"^fewer than 10 patients have {named}"):
            fit(family, rows, keys, columns)


def test_a_cell_counts_patients_and_not_their_visits():
    frame = cohort("gaussian").rename_axis("patient").reset_index()
    frame.loc[0, "ward"] = "attic"
    with pytest.raises(InputError, match="fewer than 10 patients have the category 'attic'"):
        fit("gaussian", frame.loc[[0] * 20 + list(frame.index)], {}, ATTIC)


def test_a_logistic_fit_does_not_give_a_table_with_a_few_events():
    frame = cohort("binomial").assign(flag=lambda f: (f.index < 100) * 1.0)
    frame.loc[:99, "y"] = [1] * 3 + [0] * 97
    keys = {"columns": ["flag"], "sites": "ignored"}
    found = fit("binomial", frame, keys | OFF, FLAG)
    assert 100 / (1 + np.exp(-found["intercept"][0] - found["flag"][0])) == pytest.approx(3)
    with pytest.raises(InputError, match=r"among those with .*, fewer than 10 patients have the"):
        fit("binomial", frame, keys, FLAG)
    with pytest.raises(InputError, match="fewer than 10 patients have the event"):
        fit("binomial", frame.assign(y=(frame.index < 5) * 1))
