"""A site's store for a run: one transaction for each answer, and nothing readable of the rows."""

import pytest

from secure_fed.clients.run_store import RunStore, check_store, read_site_progress
from tests.clients.hostile import playing


def test_the_ledger_can_be_handed_over_in_mid_run():
    with playing("copa-dg") as play:
        play.open(1, "update")
        head = play.made.sites["a"]._memory.draft["head"].numpy().tobytes()
        assert head in play.made.stores["a"].memory()
        assert all(head not in path.read_bytes() for path in play.made.folders["a"].iterdir())


def test_a_write_that_fails_half_way_leaves_neither_the_entry_nor_the_state(monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    with playing("copa-dg") as play:
        play.open(1, "update")
        folder, key = play.made.folders["a"], play.made.keys["a"]
        before = read_site_progress(folder), check_store(folder, key, joined=True)
        monkeypatch.setattr(RunStore, "_write_memory", full)
        with pytest.raises(OSError, match="No space"):
            play.begin("a", 2, "update")
        assert (read_site_progress(folder), check_store(folder, key, joined=True)) == before


def test_a_memory_of_several_parts_comes_back_whole(monkeypatch):
    monkeypatch.setattr("secure_fed.clients.run_store._PART_BYTES", 7)
    with playing("fedavg") as play:
        store = play.made.stores["a"]
        store.keep_memory(lambda: bytes(range(30)))
        store.save()
        assert (store.memory(), store.progress.memory_parts) == (bytes(range(30)), 5)
