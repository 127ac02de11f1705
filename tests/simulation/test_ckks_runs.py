import pytest

from clients.state import SiteState
from coordinator.checkpoint import load_checkpoint, save_checkpoint
from protocols.ckks import CkksCoordinator
from secure_fed import SecureFedError
from tests import examples
from tests.simulation.recording import entries_of

CKKS = {"aggregation.backend": "ckks"}


def test_group_sums_stay_masked(table_study, tmp_path):
    examples.run(table_study, tmp_path / "run", CKKS | {"method": "gala"})
    ledger = entries_of(tmp_path / "run/sites/a/ledger.sqlite", "a")
    used = {(entry.step, entry.protection) for entry in ledger if entry.kind == "Receipt"}
    assert used == {(0, "ckks"), (1, "ckks"), (2, "masked")}


def test_a_refused_total_is_put_on_disk_and_ends_the_run_for_good(
    table_study, tmp_path, monkeypatch
):
    out = tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr(CkksCoordinator, "to_open", lambda self: bytes(16))
        with pytest.raises(SecureFedError, match="ended for good, since b found"):
            examples.run(table_study, out, CKKS)
    assert SiteState(out / "sites/b").ended
    with pytest.raises(SecureFedError, match="ended for good"):
        examples.run(table_study, out, CKKS, resume=True)
    # The site holds to it even if the coordinator forgets.
    progress, model, carry = load_checkpoint(path := out / "coordinator/checkpoint.safetensors")
    progress.ended = None
    save_checkpoint(path, progress, model, carry)
    with pytest.raises(SecureFedError, match="ended for good, since b found"):
        examples.run(table_study, out, CKKS, resume=True)
    kinds = [entry.kind for entry in entries_of(out / "sites/b/ledger.sqlite", "b")]
    assert kinds[-3:] == ["Endorsement", "Refusal", "Refusal"]
