"""The patient as the unit: of every release under DP, and of holding out."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from secure_fed import Study
from secure_fed.app.drafting.draft import draft_study
from secure_fed.clients.dataset import _held_out
from secure_fed.data.rows import Rows
from secure_fed.data.units import Units
from secure_fed.methods.fedsgd import CENTRE, SCALE
from secure_fed.privacy.randomness import SecureRandom
from secure_fed.runtime.assembly import site_half
from secure_fed.runtime.broadcasts import StepInput
from tests import examples
from tests.privacy.sites import UnlimitedAccount

VALUE = st.floats(width=32) | st.floats(-2, 2, width=32)
VISITS = st.lists(
    st.tuples(st.lists(VALUE, min_size=5, max_size=5), st.integers(0, 1)), min_size=1, max_size=3
)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    keys = {"privacy.epsilon": 1, "evaluation.holdout": 0.2, "copa.confidence": 0.5}
    made = examples.table_study(tmp_path_factory.mktemp("study"))
    return made.replace(keys | {"data.patient": "who", "training.batch_size": 100})


def before_noise(plan, step, rows):
    """Each release of the step, in order. Training is one step, on all rows."""
    account = UnlimitedAccount(plan)
    method = site_half(plan, "a", (rows, rows), account, 0)
    head = 20 * method.extractor.initial_head
    model = method.extractor.state() | {"head": head, "initial_head": head}
    notes = {CENTRE: torch.ones(5), SCALE: torch.full((5,), 1e-4)}  # as FedSGD may be sent
    method.contribute(step, StepInput(2, model, b"", notes), {})
    return {name: torch.cat(parts) for name, parts in account.sums.items()}, account.plan


@pytest.mark.parametrize(
    ("method", "step"),
    [
        ("fedavg", "update"),
        ("fedavg", "evaluation"),
        ("fedsgd", "moments"),
        ("fedsgd", "gradient"),
        ("centroids", "class_sums"),
        ("copa", "agreement"),
        ("gala", "centroids"),
        ("gala", "heads"),
    ],
)
@settings(max_examples=6)
@given(visits=VISITS, copies=st.sampled_from([1, 7, 150]))
def test_one_patient_moves_a_release_by_at_most_its_sensitivity(
    study, method, step, visits, copies
):
    plan, generator = (
        study.replace({"method": method}).compiled.plan,
        torch.Generator().manual_seed(0),
    )
    x, y = torch.randn(20, 5, generator=generator), torch.randint(2, (20,), generator=generator)
    rows = Rows(x, y, patients=torch.arange(20) % 8)
    x, y = (torch.tensor(column * copies) for column in zip(*visits, strict=True))
    more = Rows.join([Rows(x, y, patients=torch.full((len(x),), -5)), rows])
    with pytest.MonkeyPatch.context() as patch:  # COPA's strong view would differ between runs
        patch.setattr("secure_fed.learning.extractor.strong_views_for", lambda _: lambda x, _: x)
        (without, releases), (with_, _) = (before_noise(plan, step, own) for own in (rows, more))
    assert without
    for name, total in without.items():
        assert (with_[name] - total).norm() <= releases[name].sensitivity * (1 + 1e-4)


def test_without_patients_the_same_rows_move_it_many_times_as_far(study):
    plan, visit = study.replace({"method": "fedsgd"}).compiled.plan, torch.ones(1, 5)
    moved = [
        before_noise(plan, "gradient", Rows(visit.repeat(k, 1), torch.ones(k).long(), (), ids))[0]
        for k, ids in ((1, None), (30, None), (30, torch.zeros(30).long()))
    ]
    one, rows, patient = (each["gradient"] for each in moved)
    assert one.norm() > 0
    torch.testing.assert_close((rows, patient), (30 * one, one), rtol=1e-4, atol=1e-9)


def test_a_patients_rows_are_sampled_and_held_out_together():
    ids = torch.randint(-(2**62), 2**62, (2000,), generator=torch.Generator().manual_seed(0))
    rows = Rows(torch.rand(6000, 1), torch.zeros(6000).long(), patients=ids.repeat(3))
    units = Units.of(rows)
    sample = units.rows_of(SecureRandom().poisson_sample(units.count, 0.2))
    for chosen in (sample, _held_out(rows, 0.2)):
        sizes = rows.patients[chosen].unique(return_counts=True)[1]
        assert set(sizes.tolist()) == {3}
        assert len(sizes) == pytest.approx(400, abs=100)
    other_visits = Rows(torch.rand(2000, 1), torch.ones(2000).long(), patients=ids)
    assert _held_out(other_visits, 0.2).equal(_held_out(rows, 0.2)[:2000])


@pytest.mark.slow
def test_noise_labels_score_near_a_half_only_when_patients_are_held_out_whole(tmp_path):
    rng, paths = np.random.default_rng(0), []
    for site in "abc":
        table = [["who", *(f"x{n}" for n in range(40)), "label"]]
        for patient in range(60):
            body, label = rng.normal(size=40), rng.integers(2)
            for _ in range(10):
                table.append(
                    [f"{site}{patient}", *(body + rng.normal(0, 0.02, 40)).round(3), label]
                )
        paths.append(examples.write_csv(tmp_path / f"{site}.csv", table))
    draft_study(paths, None, "label", tmp_path / "study.toml", patient="who")
    keys = {"method": "fedavg", "rounds": 3, "training.epochs": 5, "evaluation.holdout": 0.4}
    by_patient = Study.load(tmp_path / "study.toml", keys)
    assert by_patient["sites.a.rows"] == 60

    def auc(name, study):
        examples.run(study, tmp_path / name)
        return json.loads((tmp_path / name / "metrics.json").read_text())["auc"]

    assert auc("patients", by_patient) == pytest.approx(0.5, abs=0.17)
    assert auc("rows", by_patient.replace({"data.patient": None})) > 0.85
