import numpy as np
import pytest
from statsmodels.duration.survfunc import SurvfuncRight

from benchmarks import unmasked
from tests.inference.cohorts import WARDS, cohort, prepared


def curves(frame, keys):
    found = {}
    results = unmasked.run(*prepared("cox", frame, keys))[0]
    for group, *numbers in unmasked.file_in(results, "survival.csv"):
        found.setdefault(group, []).append(numbers)
    return {group: np.array(rows, float) for group, rows in found.items()}


def test_with_times_at_the_bins_ends_the_curves_are_kaplan_and_meiers():
    frame = cohort("cox")
    found = curves(frame, {"curves": ["Ward"], "data.time_bins": list(range(1, 7))})
    groups = {"all": frame} | {f"ward={ward}": frame[frame.ward == ward] for ward in WARDS}
    assert found.keys() == groups.keys()
    for name, part in groups.items():
        expected = SurvfuncRight(part.months, part.y)
        survival, error = expected.surv_prob[:6], expected.surv_prob_se[:6]
        power = np.exp(1.959964 * error / survival / -np.log(survival))
        columns = [range(1, 7), expected.n_risk[:6], survival, survival**power]
        assert found[name][:, :4] == pytest.approx(np.transpose(columns))


def test_censoring_within_wide_bins_leaves_little_bias():
    rng, frame = np.random.default_rng(0), cohort("cox", rows=20_000)
    event, end = rng.exponential(20, len(frame)), rng.uniform(0, 40, len(frame))
    found = curves(frame.assign(months=np.minimum(event, end), y=(event < end) * 1), {})["all"]
    assert found[:, 2] == pytest.approx(np.exp(-found[:, 0] / 20), abs=0.012)


def test_a_curve_ends_when_few_are_at_risk():
    frame = cohort("cox")
    found = curves(frame, {"min_cell": 30, "data.time_bins": list(range(1, 40))})["all"]
    assert found[-1, 1] >= 30 > (frame.months > found[-1, 0]).sum()
