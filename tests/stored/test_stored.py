"""Files as earlier releases wrote them must keep opening. Add a folder; never rewrite one.

The data is made up, and the keys protect nothing.
"""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest

import secure_fed
from secure_fed.app.review.audit import audit
from secure_fed.clients.budget import Budget
from secure_fed.clients.policy import load_policy
from secure_fed.study.identities import load_card, load_identity


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format-*")), ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


@pytest.mark.parametrize(
    ("model", "data"), [("finished", "target.csv"), ("cnn.safetensors", "images.npz")]
)
def test_a_model_gives_the_same_predictions(stored, model, data):
    loaded = secure_fed.load_model(stored / model)
    with (stored / f"{Path(data).stem}-predictions.csv").open(newline="") as file:
        expected = [list(map(float, row[2:])) for row in list(csv.reader(file))[1:]]
    found = loaded(loaded.read(stored / data)).softmax(1).detach()
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_logs_verify(stored):
    assert audit(stored / "finished")["problem"] is None


def test_a_study_loads_and_its_stopped_run_resumes(stored):
    study = secure_fed.Study.load(stored / "study.toml")
    run = secure_fed.simulate(study, stored / "stopped", resume=True, progress=False)
    assert not any(step["failure"] or step["dropouts"] for step in run.metrics["steps"])
    assert audit(run.path)["sites"]["a"]["epsilon"] == pytest.approx(3, rel=0.02)


def test_an_identity_its_budget_and_a_policy_open(stored):
    (stored / "identity/private-key.json").chmod(0o600)
    assert load_identity(stored / "identity").card.der == load_card(stored / "identity/a.card").der
    budget = Budget(stored / "identity/budget.sqlite")
    assert budget.caps() == {"ward": (8, 1e-4)}
    assert [charge.epsilon for charge in budget.charges()] == [3]
    assert load_policy(stored / "policy.toml").max_epsilon == 3


def test_a_later_format_is_refused_by_name(stored):
    card = stored / "identity/a.card"
    card.write_text(card.read_text().replace('"format": 1', '"format": 99'))
    with pytest.raises(secure_fed.InputError, match=r"format 99.*upgrade"):
        load_card(card)
