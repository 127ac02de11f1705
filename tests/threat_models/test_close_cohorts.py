"""Two cohorts that differ by one patient give that patient away only on the control."""

from secure_fed.threat_models.close_cohorts import one_patient_apart
from secure_fed.threat_models.repeated_sums import SumsLab
from tests.analyses.plans import study_of, table, trial


def test_it_succeeds_only_on_the_control(tmp_path):
    (found,) = one_patient_apart(SumsLab(study_of(tmp_path, trial(60), [table("t")]).compiled.plan))
    assert (found.control.score, found.defended.score) == (3, 0)
