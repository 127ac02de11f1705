import pytest

import secure_fed
from tests import examples
from tests.notebook.tables import three_sites


@pytest.fixture(scope="session")
def frames_study():
    study = secure_fed.draft(three_sites(), label="outcome", leave_out="days", method="fedavg")
    return study.replace({"rounds": 2})


@pytest.fixture(scope="session")
def frames_run(frames_study, tmp_path_factory):
    examples.run(frames_study, out := tmp_path_factory.mktemp("frames"))
    return out
