"""A total that a faulty upload has spoilt reaches no model."""

import pytest
from safetensors.torch import load_file

from secure_fed.audit.verify import audit
from secure_fed.protocols.messages import Receipt
from secure_fed.protocols.wire import Outgoing, Payload
from tests import examples
from tests.simulation.recording import metrics_of
from tests.simulation.test_bad_site import BadSite


def flips_a_bit(when):
    def habit(asked, body, data):
        if isinstance(body, Receipt) and when(asked.position):
            return Outgoing(body, Payload(data[:3] + bytes([data[3] ^ 64]) + data[4:]))
        return None

    return habit


def run(study, out, when):
    examples.run(study, out, tap=BadSite(study, out, "b", flips_a_bit(when)))
    return metrics_of(out)


@pytest.fixture
def study(table_study):
    keys = {"method": "fedavg", "evaluation.holdout": 0.0, "training.decay_every": 1000}
    return table_study.replace(keys | {"rounds": 3})


@pytest.mark.parametrize("round_", [1, 2, 3])
def test_with_all_sites_needed_the_run_ends_at_the_last_accepted_model(study, tmp_path, round_):
    metrics = run(study, tmp_path / "run", lambda at: at.round == round_)
    assert f"in round {round_} of 3" in metrics["problems"][0]
    assert "not the sum of their uploads" in metrics["problems"][0]
    found = load_file(tmp_path / "run/model.safetensors")
    if round_ == 1:
        assert not found
        return
    examples.run(study, tmp_path / "shorter", {"rounds": round_ - 1})
    expected = load_file(tmp_path / "shorter/model.safetensors")
    assert all(found[name].equal(expected[name]) for name in expected)
    assert "unsigned" not in metrics["problems"][0]


def test_below_that_threshold_the_sum_is_undone_and_the_faulty_site_is_found(study, tmp_path):
    study = study.replace({"aggregation.threshold": 3, "rounds": 14})
    metrics = run(study, tmp_path / "run", lambda at: True)
    sums = [step for step in metrics["steps"] if step["name"] == "update"]
    assert "not the sum" in sums[0]["failure"]
    assert {fault["site"] for step in sums for fault in step["faults"]} == {"b"}
    assert (sums[-1]["failure"], sums[-1]["survivors"]) == (None, 3)
    assert (
        max(float(v.abs().max()) for v in load_file(tmp_path / "run/model.safetensors").values())
        < 8
    )


def test_the_audit_counts_each_sites_checks_and_the_steps_on_the_target(table_study, tmp_path):
    keys = {"method": "gala", "gala.warmup": 0.0, "aggregation.max_target_step": 1e-4}
    examples.run(table_study, tmp_path / "run", keys)
    found, steps = audit(tmp_path / "run"), metrics_of(tmp_path / "run")["steps"]
    sums = sum(step["is_sum"] for step in steps)
    for site in found.sites.values():
        assert (site.checks.totals, site.checks.broadcasts, site.checks.final_model) == (
            sums,
            sums,
            True,
        )
        shares = [step.share for step in site.checks.target_steps]
        assert (len(shares), max(shares)) == (3, pytest.approx(1e-4, rel=0.01))
    assert any("trains the model on the target" in line for line in found.not_checked)
