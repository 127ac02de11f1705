"""Survival curves and cumulative incidence, against statsmodels on the pooled rows."""

from unittest.mock import ANY

import numpy as np
import pandas as pd
import pytest
from statsmodels.duration.survfunc import CumIncidenceRight, SurvfuncRight

from benchmarks import unmasked
from secure_fed.methods import Curves, Headline, Table
from tests.analyses.cohorts import WARDS, assert_same, cohort, fit, pooled, prepared

OFF = {"privacy.min_cell": 1}
Z = 1.959964


def published(frame, keys=None):
    results = unmasked.run(*prepared("cox", frame, keys))[0]
    table = next(part for part in results if getattr(part, "file", "") == "survival.csv")
    return pd.DataFrame(table.rows, columns=table.columns), results


def followed_for(months, rows=1500, competing=0.0):
    """Exact times, with follow-up that ends evenly up to `months`."""
    rng, frame = np.random.default_rng(0), cohort("cox", rows)
    event, end = rng.exponential(25, rows), rng.uniform(0, months, rows)
    other = rng.exponential(1 / max(competing, 1e-9), rows)
    first = np.argmin([end, event, other], 0)
    return frame.assign(months=np.min([end, event, other], 0), y=first)


def at(times, values, when):
    return np.insert(values, 0, np.nan)[np.searchsorted(times, when, "right")]


def test_with_whole_months_the_curves_are_kaplan_and_meiers():
    frame = cohort("cox")
    found = published(frame, OFF | {"curves": ["Ward"]})[0].query("time % 1 == 0")
    groups = {"all": frame} | {f"ward={ward}": frame[frame.ward == ward] for ward in WARDS}
    assert set(found.group) == groups.keys()
    for name, own in found.groupby("group"):
        part, expected = groups[name], SurvfuncRight(groups[name].months, groups[name].y)
        survival = at(expected.surv_times, expected.surv_prob, own.time)
        error = at(expected.surv_times, expected.surv_prob_se, own.time)
        power = np.exp(Z * error / survival / -np.log(survival))
        assert own.time.tolist() == list(range(1, 25))
        assert own.at_risk.tolist() == [(part.months >= time).sum() for time in own.time]
        assert own[["survival", "low"]].T.to_numpy() == pytest.approx(
            np.array([survival, survival**power])
        )


def test_a_curve_is_right_at_its_own_times_and_ends_with_follow_up():
    frame = followed_for(42)
    found, results = published(frame, {"data.time_bins": [2, 5, 10, 50]})
    expected = SurvfuncRight(frame.months, frame.y)
    survival = at(expected.surv_times, expected.surv_prob, found.time)
    assert found.survival.tolist() == pytest.approx(survival, abs=0.002)
    assert found.at_risk.tolist() == [(frame.months >= time).sum() for time in found.time]
    assert found.at_risk.min() >= 10
    plot = next(part for part in results if isinstance(part, Curves))
    (curve,), between = plot.curves, np.arange(0.5, 30, 0.7)
    assert plot.joined
    assert 30 < curve.times[-1] < 42
    truth = at(expected.surv_times, expected.surv_prob, between)
    assert np.interp(between, curve.times, curve.values) == pytest.approx(truth, abs=0.012)
    table = next(p for p in results if isinstance(p, Table) and p.columns[0].startswith("At risk"))
    assert table.columns[1:] == ["0", "12", "24", "36"]
    counts = [f"{(frame.months >= float(time)).sum():,}" for time in table.columns[1:]]
    assert table.rows == [["all", *counts[:3], ANY]]
    assert table.rows[0][4] in (counts[3], "about 50")


def test_with_whole_months_each_row_is_at_a_time_at_which_the_curve_is_known():
    frame = cohort("cox")
    found, expected = published(frame)[0], SurvfuncRight(frame.months, frame.y)
    assert len(found) >= 8
    assert found.at_risk.tolist() == [(frame.months >= time).sum() for time in found.time]
    survival = at(expected.surv_times, expected.surv_prob, found.time)
    assert found.survival.tolist() == pytest.approx(survival, abs=0.005)


@pytest.mark.parametrize("dropouts", [0, 4])
def test_follow_up_that_ends_for_all_at_once_leaves_the_curve_its_points(dropouts):
    frame = followed_for(1e9, rows=600)
    frame = frame.assign(y=(frame.months < 24) * 1, months=frame.months.clip(upper=24))
    if dropouts:  # these are then the only censored patients
        frame["y"] = (frame.index >= dropouts) * 1
    found = published(frame)[0].query("time < 24")
    assert len(found) >= 12
    assert found.at_risk.tolist() == [(frame.months >= time).sum() for time in found.time]
    assert found.survival.tolist() == pytest.approx(found.at_risk / 600, abs=0.01)


@pytest.mark.filterwarnings("ignore::RuntimeWarning:statsmodels")
def test_with_a_competing_event_the_risk_is_aalen_and_johansens():
    frame = followed_for(80, competing=0.08).assign(months=lambda f: np.ceil(f.months))
    found = published(frame, OFF)[0].query("time % 1 == 0")
    expected = CumIncidenceRight(frame.months, frame.y)
    event, other = (at(expected.times, each, found.time) for each in expected.cinc)
    assert found.cumulative_incidence.tolist() == pytest.approx(event)
    assert found.competing_incidence.tolist() == pytest.approx(other)
    assert found.survival.tolist() == pytest.approx(1 - event)
    errors = (found.high - found.low) / (2 * Z)
    assert errors.tolist() == pytest.approx(
        at(expected.times, expected.cinc_se[0], found.time), rel=0.02
    )
    naive = SurvfuncRight(frame.months, frame.y == 1)
    assert 1 - at(naive.surv_times, naive.surv_prob, 24) > 1.5 * event[-1]
    assert_same(fit("cox", frame), pooled("cox", frame.assign(y=(frame.y == 1) * 1)))


@pytest.mark.parametrize("each_visit_has_its_time", [False, True])
def test_a_death_counts_once_however_many_visits(each_visit_has_its_time):
    once = cohort("cox").rename_axis("patient").reset_index()
    later = once.loc[once.index.repeat(1 + once.index % 4)].assign(age=lambda f: f.age + 9)
    first = once.assign(months=0.0, y=0) if each_visit_has_its_time else once
    visits = pd.concat([later, first] if each_visit_has_its_time else [first, later])
    found, results = published(visits)
    assert found.equals(published(once)[0])
    figures = next(part for part in results if isinstance(part, Headline)).figures
    assert figures == [("600", "patients"), (str(once.y.sum()), "events")]
    assert_same(fit("cox", visits), pooled("cox", once))


@pytest.mark.parametrize(("repeats", "shift"), [("first-event", 0), ("last-row", 2)])
def test_the_study_chooses_between_a_patients_events(repeats, shift):
    once = cohort("cox").rename_axis("patient").reset_index()
    again = once[once.y == 1].assign(months=lambda f: f.months + 2)
    expected = pooled("cox", once.assign(months=once.months + shift * once.y))
    assert_same(fit("cox", pd.concat([once, again]), {"repeats": repeats}), expected)


@pytest.mark.parametrize("whole_months", [False, True])
def test_under_dp_a_curve_is_near_the_pooled_one(whole_months):
    frame = followed_for(42, rows=6000)
    frame["months"] = np.ceil(frame.months) if whole_months else frame.months
    found = published(frame, {"privacy.epsilon": 8, "data.time_bins": [2, 5, 10, 50]})[0]
    expected = SurvfuncRight(frame.months, frame.y)
    survival = at(expected.surv_times, expected.surv_prob, found.time)
    assert 30 < found.time.max() < 42
    assert found.survival.tolist() == pytest.approx(survival, abs=0.05)
    counts = [(frame.months >= time).sum() for time in found.time]
    assert found.at_risk.tolist() == pytest.approx(counts, abs=200)
