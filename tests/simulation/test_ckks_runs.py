import json
from dataclasses import replace

import pytest
from safetensors.torch import load

from secure_fed import SecureFedError
from secure_fed.clients.run_store import read_site_progress
from secure_fed.protocols.backends import BACKENDS
from secure_fed.protocols.ckks.backend import CkksCoordinator
from tests import examples
from tests.simulation.recording import entries_of, metrics_of

CKKS = {"aggregation.backend": "ckks"}


@pytest.mark.parametrize(("groups", "protection"), [("rows", "ckks"), ("sites", "masked")])
def test_sums_over_groups_of_sites_stay_masked(tmp_path, groups, protection):
    keys = {"method": "gala", "gala.groups": groups, "aggregation.threshold": 6, "rounds": 1}
    examples.run(examples.table_study(tmp_path, 6), tmp_path / "run", CKKS | keys)
    ledger = entries_of(tmp_path / "run/sites/a/ledger.sqlite", "a")
    used = {(entry.step, entry.protection) for entry in ledger if entry.kind == "Receipt"}
    assert used == {(0, "ckks"), (1, "ckks"), (2, protection)}


def kinds_of(out, site):
    entries = entries_of(out / "sites" / site / "ledger.sqlite", site)
    return [json.loads(e.fields)[0]["name"] if e.kind == "Refusal" else e.kind for e in entries]


def test_at_a_threshold_of_n_a_refused_total_ends_the_run_at_the_model_before(
    table_study, tmp_path, monkeypatch
):
    out, keys, to_open = tmp_path / "run", CKKS | {"method": "fedavg"}, CkksCoordinator.to_open
    monkeypatch.setattr(
        CkksCoordinator,
        "to_open",
        lambda self: to_open(self) if self._spec.position.round < 2 else bytes(16),
    )
    assert load(examples.run(table_study, out, keys))
    assert (
        "in round 2 of 3, at the step update, since the sites found"
        in metrics_of(out)["problems"][0]
    )
    openers = [site for site in "abcd" if read_site_progress(out / "sites" / site).ended]
    assert len(openers) == 2
    assert kinds_of(out, openers[0])[-3:] == ["code: bad-sum", "ModelSignature", "LedgerHead"]
    assert metrics_of(out)["signed"]


def test_a_site_refuses_a_limited_number_of_totals_across_restarts(
    table_study, tmp_path, monkeypatch
):
    out, keys = (
        tmp_path / "run",
        CKKS | {"method": "fedavg", "rounds": 30, "aggregation.threshold": 3},
    )
    monkeypatch.setitem(BACKENDS, "ckks", replace(BACKENDS["ckks"], max_bad_totals=2))
    monkeypatch.setattr(CkksCoordinator, "to_open", lambda self: bytes(16))
    for resume in (False, True):
        with pytest.raises(SecureFedError, match="rounds in a row failed"):
            examples.run(table_study, out, keys, resume=resume)
    for site in "abcd":
        kinds = kinds_of(out, site)
        assert kinds.count("code: bad-sum") == 2
        assert "Receipt" in kinds[kinds.index("code: policy") :]
