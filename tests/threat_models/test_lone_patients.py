"""Attacks on Table 1 and the curves win with `privacy.min_cell = 1`, and not at the default."""

import pytest

from secure_fed.threat_models import lone_patients
from secure_fed.threat_models.repeated_sums import SumsLab
from tests.analyses.cohorts import cohort
from tests.analyses.test_runs import draft


@pytest.mark.parametrize(
    ("method", "experiment", "least"),
    [
        pytest.param("statistics", lone_patients.values_from_table_1, 3, marks=pytest.mark.slow),
        ("cox", lone_patients.times_from_curves, 20),
    ],
)
def test_it_succeeds_only_on_the_control(command, tmp_path, method, experiment, least):
    study = draft(command, tmp_path, "cox", cohort("cox", 300), method)
    findings = list(experiment(SumsLab(study.compiled.plan)))
    assert [each.control.score >= least for each in findings] == [True, True]
    assert [each.defended.score for each in findings] == [0, 0]
