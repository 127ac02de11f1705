"""Whole runs in which one site misbehaves in every sum."""

import logging

import pytest
import torch
from safetensors.torch import load_file

from secure_fed import SecureFedError
from secure_fed.app.progress import Display
from secure_fed.coordinator.monitor import Monitor
from secure_fed.protocols.messages import Endorsement, Keys, ModelSignature, PairKey, Reveal
from secure_fed.protocols.wire import Outgoing
from secure_fed.simulation.folder import RunFolder
from secure_fed.simulation.simulation import Tap
from tests import examples
from tests.protocols import faulty as bad
from tests.simulation.recording import entries_of, metrics_of


class BadSite(Tap):
    def __init__(self, study, out, name, *habits):
        self._folder, self._name, self._habits = RunFolder(out, study.compiled.plan), name, habits

    def wire(self, site, handler):
        context, keys = self._folder.open()
        habits = self._habits if site == self._name else ()
        return bad.faulty(handler, context, site, keys[site], *habits)


def run(study, out, keys, name, *habits, **more):
    study = study.replace({"method": "fedavg", "aggregation.threshold": 3} | keys)
    return examples.run(study, out, tap=BadSite(study, out, name, *habits), **more)


def updates(out):
    steps = metrics_of(out)["steps"]
    return [None if s["failure"] else s["survivors"] for s in steps if s["name"] == "update"]


@pytest.mark.parametrize(
    ("backend", "habit", "expected"),
    [
        ("masked", bad.padded(Keys), [3, 3, 3]),
        ("masked", bad.padded(Endorsement), [4, 3, 3]),
        ("masked", bad.equal_keys, [3, 3, 3]),
        ("masked", bad.junk_shares(), [3, 3, 3]),
        ("masked", bad.junk_shares("ac"), [None, 3, 3]),
        ("masked", bad.junk_reveal, [4, 3, 3]),
        ("ckks", bad.junk_key, [3, 3, 3]),
        ("ckks", bad.refuses(Keys), [3, 3, 3]),
        ("ckks", bad.refuses(Reveal), [4, 4, 4]),
        ("ckks", bad.wrong_tag, [None, None, 3]),
    ],
    ids=[
        "padded keys",
        "padded endorsement",
        "equal keys",
        "junk shares",
        "some junk shares",
        "junk reveal",
        "junk key",
        "bad-sum for keys",
        "false bad-sum",
        "wrong tag",
    ],
)
def test_the_run_finishes_and_the_log_blames_that_site_alone(
    table_study, tmp_path, caplog, backend, habit, expected
):
    out, keys = tmp_path / "run", {"aggregation.backend": backend, "evaluation.holdout": 0.2}
    logger = logging.getLogger("secure_fed")
    logger.addHandler(caplog.handler)
    try:
        display = Display(table_study.compiled.plan, as_log=True)
        run(table_study, out, keys, "b", habit, monitor=display)
    finally:
        logger.removeHandler(caplog.handler)
    assert updates(out) == expected
    events = [r for r in caplog.records if getattr(r, "event", "") in ("fault", "dropout")]
    assert {record.site for record in events} == {"b"}
    assert (out / "coordinator/checkpoint.safetensors").stat().st_size < 100_000
    for site in "acd":
        assert entries_of(out / "sites" / site / "ledger.sqlite", site)[-1].kind == "LedgerHead"


def test_a_padded_signature_on_the_final_model_reaches_no_peer(table_study, tmp_path):
    run(table_study, tmp_path / "run", {"rounds": 1}, "a", bad.padded(ModelSignature))
    last = entries_of(tmp_path / "run/sites/b/ledger.sqlite", "b")[-1]
    assert (last.kind, len(last.evidence) < 10_000) == ("LedgerHead", True)


def test_the_model_is_that_of_a_run_without_the_site(table_study, tmp_path):
    away = [{"site": "b", "round": number, "phase": "advertise keys"} for number in (1, 2, 3)]
    keys = {"method": "gala", "aggregation.threshold": 3}
    run(table_study, tmp_path / "away", keys | {"simulation.dropouts": away}, "nobody")
    run(table_study, tmp_path / "bad", keys, "b", bad.junk_shares())
    one, other = (load_file(tmp_path / name / "model.safetensors") for name in ("away", "bad"))
    assert all(torch.equal(one[name], other[name]) for name in one)


def test_honest_ledgers_with_complaints_pass_the_audit(table_study, tmp_path, command):
    run(table_study, tmp_path / "run", {"rounds": 1}, "b", bad.junk_shares())
    entries = entries_of(tmp_path / "run/sites/a/ledger.sqlite", "a")
    assert [entry.cohort for entry in entries if entry.kind == "Refusal"] == ['["b"]']
    assert command("audit", "run/sites/a")[0] == 0


def test_a_search_outlasts_three_failed_rounds(table_study, tmp_path):
    keys = {"aggregation.backend": "ckks", "rounds": 6, "evaluation.holdout": 0.0}
    run(table_study, tmp_path / "run", keys, "d", bad.wrong_tag)
    assert updates(tmp_path / "run") == [None] * 4 + [3, 3]


def test_a_restarted_coordinator_still_leaves_the_site_out(table_study, tmp_path, capsys):
    class Pausing(Monitor):
        def round_finished(self, record):
            self.stop_requested = True

    out, keys = tmp_path / "run", {"rounds": 2}
    with pytest.raises(KeyboardInterrupt):
        run(table_study, out, keys, "b", bad.junk_reveal, monitor=Pausing())
    run(
        table_study, out, keys, "nobody", resume=True, monitor=Display(table_study.compiled.plan, 1)
    )
    assert updates(out) == [4, 3]
    assert "b was left out of the update sum for an earlier fault" in capsys.readouterr().err


def test_at_a_threshold_of_n_the_run_stops_and_names_the_site(table_study, tmp_path):
    low_order = bad.on(PairKey, lambda body, data: Outgoing(PairKey(bytes(32))))
    with pytest.raises(SecureFedError, match=r"3 rounds in a row .* c's answer .* not a usable"):
        run(table_study, tmp_path / "run", {"aggregation.threshold": 4}, "c", low_order)
