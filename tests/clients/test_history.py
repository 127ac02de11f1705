"""Each rule about history, by itself."""

import shutil

import pytest
import torch
from msgspec.structs import replace

from secure_fed.clients.memory import SiteMemory
from secure_fed.clients.run_store import read_site_progress
from secure_fed.protocols.errors import AttemptFailedError, Code
from secure_fed.protocols.history import History
from secure_fed.protocols.messages import Past, Position
from tests.clients.hostile import playing, rows_of

DP = {"privacy": {"epsilon": 3, "delta": 1e-5}}


@pytest.fixture
def play():
    with playing("copa-dg") as play:
        yield play


def kept(play, site):
    return SiteMemory(play.made.stores[site]).kept


def kept_head(play, site):
    return kept(play, site).get("head")


def test_a_step_is_kept_only_once_history_shows_it_even_across_a_restart(play):
    play.open(1, "update")
    assert kept_head(play, "a") is None
    sent = play.made.truth["a"]["head"]
    play.restart("a")
    assert play.begin("a", 2, "update") is None
    torch.testing.assert_close(kept_head(play, "a").float(), sent, atol=1e-6, rtol=0)


def test_a_step_sent_to_one_site_alone_leaves_no_mark(play):
    assert play.begin("a", 1, "update") is None
    play.open(2, "update")
    assert kept_head(play, "a") is None


def test_a_step_that_fails_leaves_no_mark(play):
    def spoil(step, given, memory):
        memory["head"].add_(1)
        memory["mark"] = torch.ones(1)
        raise ValueError

    play.open(1, "update")
    assert play.begin("a", 1, "evaluation") is None
    before = kept_head(play, "a")
    play.restart("a", instead=spoil)
    assert play.begin("a", 2, "update") is Code.SITTING_OUT
    assert kept(play, "a").keys() == {"head", "weight"}
    assert kept_head(play, "a").equal(before)


def test_a_site_that_history_leaves_out_undoes_its_step():
    with playing("copa-dg", threshold=3) as play:
        assert play.begin("a", 1, "update") is None
        play.open(1, "update", absent="a")
        play.open(2, "update")
        assert (kept_head(play, "a"), kept_head(play, "b") is None) == (None, False)


def test_a_link_shown_to_one_site_alone_opens_no_sum(play):
    empty = play.made.history
    play.open(1, "update")
    position = Position(2, 0)
    others = {s: play.made.showing(s, play.start(position, empty)) for s in "bcd"}
    with pytest.raises(AttemptFailedError):
        play.made.conduct(position, play.broadcast(position), play.made.handlers | others)


def test_a_link_that_is_shown_late_is_refused_even_by_a_site_that_it_does_not_list():
    with playing("copa-dg", threshold=3) as play:
        empty = play.made.history
        play.open(1, "update", absent="a")
        assert play.begin("a", 2, "update", history=empty) is None
        assert play.begin("a", 3, "update") is Code.BAD_HISTORY


def test_a_link_from_this_step_or_a_later_one_is_refused():
    with playing("copa-dg", threshold=3) as play:
        play.open(2, "update", absent="a")
        assert play.begin("a", 1, "update") is Code.BAD_HISTORY
        assert play.begin("a", 2, "update") is Code.BAD_HISTORY
        assert play.begin("a", 3, "update") is None


def test_a_history_must_extend_the_sites_own(play):
    empty = play.made.history
    (first,) = play.open(1, "update").links
    assert play.begin("a", 2, "update") is None
    assert play.begin("a", 3, "update", history=empty) is Code.BAD_HISTORY
    changed = Past(0, (replace(first, broadcast=b"x" * 32),))
    assert play.begin("a", 3, "update", past=changed) is Code.BAD_HISTORY
    assert play.begin("a", 3, "update", past=Past(2)) is Code.MISSING_BROADCAST
    assert play.begin("a", 3, "update", past=Past(1)) is None


def test_new_links_need_a_quorums_signatures_on_the_whole_chain():
    with playing("copa-dg", threshold=3) as play:
        old_proof = play.open(1, "update", absent="a").proof
        history = play.open(2, "update", absent="a")
        (first, second), proof = history.links, history.proof
        blank = tuple(replace(link, broadcast=bytes(32)) for link in history.links)
        for links, signatures in [
            ((first, second), ()),
            ((first, second), proof[:2]),
            ((first, second), (*proof[:2], proof[0])),
            ((first, second), old_proof),
            ((second,), proof),
            ((replace(first, broadcast=b"x" * 32), second), proof),
            ((first, replace(second, broadcast=b"x" * 32)), proof),
            (blank, ()),
        ]:
            assert play.begin("a", 3, "update", past=Past(0, links, signatures)) is not None
        assert play.begin("a", 3, "update") is None


def test_links_must_be_in_order_and_list_a_quorum(play):
    history = History(play.made.context)
    first, second = (history.link(Position(n, 0), bytes(32), "abcd") for n in (1, 2))
    with pytest.raises(Exception, match="too-few"):  # sound links, which lack only their proof
        history.extended(Past(0, (first, second)), 4)
    few, stranger = replace(first, survivors=b"\x07"), replace(first, survivors=b"\x1f")
    for links in [(second, first), (first, first), (few,), (stranger,)]:
        with pytest.raises(Exception, match="bad-history"):
            history.extended(Past(0, links), 4)


def test_a_site_that_is_listed_in_a_sum_that_it_does_not_remember_refuses(play, tmp_path, caplog):
    folder = play.made.folders["a"]
    play.open(1, "update")
    shutil.copy(folder / "ledger.sqlite", tmp_path / "backup")
    play.open(2, "update")
    play.made.stores["a"].close()
    shutil.copy(tmp_path / "backup", folder / "ledger.sqlite")
    play.restart("a")
    assert play.begin("a", 3, "update") is Code.BAD_HISTORY
    assert "does not remember" in caplog.text


def test_a_draft_is_kept_only_for_the_broadcast_that_made_it(play, tmp_path):
    other = play.broadcast(Position(1, 0), scale=0.5)
    assert play.begin("a", 1, "update", broadcast=other) is None
    twin = play.made.folders["a"]
    play.made.seat("a", rows_of("a"))
    play.open(1, "update")
    play.made.folders["a"] = twin
    play.restart("a")
    assert play.begin("a", 2, "update") is Code.BAD_HISTORY


def test_groups_follow_from_who_was_in_the_extractors_sum():
    with playing("gala", "abcdefghi", threshold=8, gala={"groups": "sites"}) as play:
        assert play.begin("a", 1, "heads") is Code.BAD_HISTORY
        for round_, absent, grouped in [(1, "", "abcdefghi"), (2, "h", "abcdef")]:
            play.open(round_, "update", absent=absent)
            play.open(round_, "heads")
            moved = [s for s, own in play.made.truth.items() if any(map(torch.any, own.values()))]
            assert "".join(moved) == grouped


def test_a_spent_counter_makes_a_site_refuse_and_never_compute_again():
    with playing("copa", threshold=3, **DP) as play:
        round_ = play.schedule.steps[0].rounds[0]
        assert play.begin("a", round_, "agreement") is None
        spent = read_site_progress(play.made.folders["a"]).spent
        assert spent["train"] == [round_]
        play.restart("a")
        assert play.begin("a", round_, "update") is Code.SITTING_OUT
        assert read_site_progress(play.made.folders["a"]).spent == spent
        assert play.begin("a", round_ + 1, "update") is None


def test_under_dp_a_restart_between_two_opened_steps_loses_nothing():
    with playing("copa", **DP) as play:
        round_ = play.schedule.steps[0].rounds[0]
        play.open(round_, "agreement")
        play.restart("a")
        play.open(round_, "update")
        assert play.made.truth["a"]["head"].any()
