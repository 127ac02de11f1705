"""The log-rank test, medians, delayed entry and proportional hazards."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from statsmodels.duration.survfunc import SurvfuncRight, survdiff

from benchmarks import unmasked
from secure_fed import InputError
from secure_fed.analyses.cox.times import curve_times
from secure_fed.analyses.inference.limbs import join
from tests.analyses.cohorts import WARDS, assert_chi_square, cohort, design, files, prepared

BY_WARD = {"curves": ["ward"]}
ENTRY = {"entered": {"range": [0, 20]}}


def log_rank(frame):
    return survdiff(frame.months, frame.y, frame.ward, strata=frame.site)[0]


@pytest.mark.parametrize("keys", [BY_WARD, {}, {"formula": "Surv(months, y) ~ age + ward"}])
def test_the_log_rank_test_is_stratified_by_site(keys):
    frame = cohort("cox").assign(months=lambda f: f.months * (1 + f.site))
    assert_chi_square(files("cox", frame, keys)["tests"].loc["log-rank"], log_rank(frame), 2)


@pytest.mark.parametrize("where", ["index < 4", "site == 0 and index < 200"])
def test_a_group_of_few_patients_or_of_one_site_is_not_in_its_sum(where):
    frame, columns = cohort("cox"), {"ward": {"categories": [*WARDS, "attic"]}}
    frame.loc[frame.eval(where), "ward"] = "attic"
    for least, rows in ((10, frame[frame.ward != "attic"]), (1, frame)):
        keys = BY_WARD | {"columns": ["age"], "privacy.min_cell": least}
        solver = unmasked.coordinated(*prepared("cox", frame, keys, columns))[0]
        of_attic = join(solver.opened("curves")[0]["log_rank_0"], 3)[:, 3].astype(float)
        assert (np.abs(of_attic).max() > 1e-6) == (least == 1)
        tests = {name: rest for name, *rest in unmasked.file_in(solver.results(), "tests.csv")}
        assert_chi_square(tests["log-rank"], log_rank(rows), rows.ward.nunique() - 1)


def test_medians_and_their_intervals_are_those_of_the_pooled_curves():
    frame = cohort("cox", 1500)
    exact = files("cox", frame, BY_WARD | {"privacy.min_cell": 1})["medians"]
    binned = files("cox", frame, BY_WARD)["medians"]
    for name, own in [("all", frame), *((f"ward={w}", f) for w, f in frame.groupby("ward"))]:
        curve = SurvfuncRight(own.months, own.y)
        expected = [curve.quantile(0.5), *curve.quantile_ci(0.5, method="cloglog")]
        assert list(exact.loc[name]) == expected
        assert list(binned.loc[name]) == pytest.approx(expected, abs=1)


def test_a_median_that_is_not_reached_is_empty():
    frame = cohort("cox").assign(y=lambda f: f.y * (f.months < 4))
    assert files("cox", frame)["medians"].loc["all"].isna().all()


def log_rank_of_risk_sets(frame):
    """statsmodels cannot stratify the test with entries, so each risk set is made a stratum."""
    sets = [
        frame[(frame.entered < time) & (time <= frame.months)].assign(
            y=lambda f, time=time: f.y * (f.months == time),
            site=lambda f, time=time: f.site + 3 * time,
            months=1.0,
        )
        for time in np.unique(frame.months[frame.y == 1])
    ]
    return log_rank(pd.concat(sets, ignore_index=True))


def truncated(rows):
    """Nobody is seen who had the event before entry, which is late for most."""
    frame, rng = cohort("cox", rows), np.random.default_rng(1)
    frame["entered"] = rng.integers(0, 12, rows) * (rng.random(rows) < 0.8) * 1.0
    return frame


@pytest.mark.parametrize(
    "keys", [{"entry": "entered"}, {"formula": "Surv(entered, months, y) ~ age + platelets + ward"}]
)
def test_with_delayed_entry_a_patient_is_at_risk_only_after_it(keys):
    frame = truncated(2500)
    found, seen = files("cox", frame, keys | BY_WARD, ENTRY), frame.query("entered < months")
    entry = seen.entered + 0.5  # statsmodels has a patient at risk at the time of entry itself
    model = sm.PHReg(seen.months, design(seen), seen.y, entry, seen.site, ties="efron").fit()
    own = found["coefficients"].loc[list(design(seen))]
    assert np.abs((own.estimate - model.params) / model.bse).max() < 0.01
    assert list(own.standard_error) == pytest.approx(model.bse, rel=0.01)
    assert_chi_square(found["tests"].loc["log-rank"], log_rank_of_risk_sets(seen), 2)
    curve, listed = SurvfuncRight(seen.months, seen.y, entry=entry), found["survival"].loc["all"]
    assert len(listed) > 8
    for row in listed.itertuples():
        assert row.at_risk == ((seen.entered < row.time) & (row.time <= seen.months)).sum()
        expected = np.insert(curve.surv_prob, 0, 1)[
            curve.surv_times.searchsorted(row.time, "right")
        ]
        assert row.survival == pytest.approx(expected, abs=0.01)


@pytest.mark.slow
def test_delayed_entry_under_dp():
    frame, keys = truncated(20_000), {"entry": "entered"}
    exact, noisy = (
        files("cox", frame, keys | more, ENTRY) for more in ({}, {"privacy.epsilon": 5})
    )
    away = noisy["coefficients"].estimate - exact["coefficients"].estimate
    assert (away.abs() < 3 * noisy["coefficients"].standard_error).all()
    assert noisy["medians"]["median"]["all"] == pytest.approx(
        exact["medians"]["median"]["all"], abs=1.5
    )


def test_an_entry_that_is_no_number_is_refused():
    with pytest.raises(InputError, match="entry is 'ward', which is no column of numbers"):
        prepared("cox", cohort("cox"), {"entry": "ward"})


def score_test_of_trends(frame, clock):
    """The score test of the terms times the clock, on rows that are split at each event."""
    x = design(frame)
    at = sm.PHReg(frame.months, x, frame.y, strata=frame.site, ties="efron").fit().params
    at, gradient, hessian = np.append(at, 0 * at), 0, 0
    for time in np.unique(frame.months[frame.y == 1]):
        for _, own in frame[frame.months >= time].groupby("site"):
            if (events := (own.months == time) & (own.y == 1)).any() and len(own) > 1:
                both = np.hstack([design(own), clock(time) * design(own)])
                model = sm.PHReg(np.ones(len(own)), both, events * 1, ties="efron")
                gradient, hessian = gradient + model.score(at), hessian - model.hessian(at)
    return gradient @ np.linalg.solve(hessian, gradient)


def test_the_test_of_proportional_hazards_finds_an_effect_that_fades():
    frame = cohort("cox", 900).query("months <= 24")
    frame.loc[(frame.ward == "north") & (frame.index % 2 == 0), "months"] //= 8
    plan, rows = prepared("cox", frame := frame.assign(months=frame.months + 1))
    solver = unmasked.coordinated(plan, rows)[0]
    grid, clock = [0, *sorted(curve_times(plan))], solver.opened("diagnostics")[0]["clock"]
    tests = {name: rest for name, *rest in unmasked.file_in(solver.results(), "tests.csv")}
    expected = score_test_of_trends(frame, lambda time: np.interp(time, grid, clock))
    assert_chi_square(tests["proportional-hazards"], expected, 4)
    assert tests["proportional-hazards: ward"][2] < 0.001 < tests["proportional-hazards: age"][2]


def test_no_trend_is_summed_if_a_few_events_alone_would_make_it():
    frame = cohort("cox").assign(months=lambda f: np.where(f.y, 3 + (f.index < 8), 9))
    solver = unmasked.coordinated(*prepared("cox", frame))[0]
    (total,) = solver.opened("diagnostics")
    assert not join(total["trend_gradient"], 3).any()
    assert not join(total["trend_hessians"], 3).any()
    assert "proportional-hazards" in files("cox", frame, {"privacy.min_cell": 1})["tests"].index
