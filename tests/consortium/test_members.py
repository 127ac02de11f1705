"""The consortium changes only by consent, and the coordinator's register refuses what it should."""

from dataclasses import replace

import pytest

from benchmarks.standing import SITES
from secure_fed.clients.node.inbox import Inbox
from secure_fed.consortium import calls
from secure_fed.consortium.members import Change, Consortium
from secure_fed.consortium.proposals import Enactment, Sealed
from secure_fed.coordinator.standing import register as register_module
from secure_fed.coordinator.standing.keys import read_serve_keys
from secure_fed.coordinator.standing.register import Register
from secure_fed.coordinator.standing.switchboard import StandingSwitchboard
from secure_fed.errors import InputError
from secure_fed.protocols.identity import Identity


@pytest.mark.parametrize(("action", "name"), [("add", "west"), ("replace", "east")])
def test_a_change_needs_the_consent_of_every_other_site(bench, action, name):
    before, card = bench.inbox.consortium, Identity.generate(name, 9).card
    change = Change(before.digest, action, "site", name, card.pin)
    assert bench.offer(bench.signed(change=change)).state == "refused"  # an analyst's
    item = bench.offer(sealed := bench.signed(change=change, author="coordinator"))
    assert item.state == "waiting"
    others = [site for site in SITES if site != name]
    for lacking in others:
        consents = bench.approvals(item.id, [site for site in others if site != lacking])
        with pytest.raises(InputError, match="lacks a site's consent"):
            bench.tell(enactment=Enactment(sealed, consents))
    assert bench.inbox.consortium == before
    bench.tell(enactment=(enactment := Enactment(sealed, bench.approvals(item.id, others))))
    assert Consortium.read(bench.inbox.keys.consortium).sites[name] == card.pin
    with pytest.raises(InputError, match="another state of the consortium"):
        bench.tell(enactment=enactment)


def test_a_consortium_file_that_was_edited_is_not_taken_on_trust(bench, command):
    own, keys = bench.inbox.consortium, bench.inbox.keys
    replace(own, sites=own.sites | {"west": Identity.generate("west", 9).card.pin}).write(
        keys.consortium
    )
    with pytest.raises(InputError, match="differs from the consortium that this site has"):
        Inbox(keys)
    assert "west" in Inbox(keys, enrol_anew="the operator").consortium.sites
    status, _, err = command("consortium", "c.toml", "north/identity/north.card")
    assert (status, "secure-fed amend" in err) == (2, True)


def test_the_coordinator_refuses_and_logs_bad_submissions(bench, caplog, monkeypatch):
    monkeypatch.setattr(register_module, "MAX_OPEN_BY_ONE", 2)
    board = StandingSwitchboard(Register(read_serve_keys(bench.group.file_of("coordinator"))), None)

    def call(caller, request):
        return board.answer(caller, calls.encode_call(request), may_wait=False)

    call("analyst", calls.Submit(first := bench.signed(bench.proposed())))
    call("analyst", calls.Submit(bench.signed(bench.proposed(again=True))))
    for caller, sealed, why in (
        ("analyst", first, "submitted before"),
        ("analyst", bench.signed(bench.proposed()), "add --again"),
        ("analyst", Sealed(first.body), "not signed"),
        ("analyst", Sealed(bytes(2**20 + 1)), "shorten the study"),
        ("coordinator", bench.signed(bench.proposed({"purpose": "a"})), "not coordinator's"),
        ("analyst", bench.signed(bench.proposed({"purpose": "a"})), "2 proposals waiting"),
    ):
        with pytest.raises(InputError, match=why):
            call(caller, calls.Submit(sealed))
        assert why in caplog.records[-1].getMessage()
    call(
        "coordinator",
        calls.Submit(own := bench.signed(bench.proposed({"purpose": "b"}), author="coordinator")),
    )
    for caller, request in (
        ("north", calls.Look()),
        ("north", calls.Fetch(first.id)),
        ("analyst", calls.Cancel(own.id)),
        ("analyst", calls.Fetch(own.id)),
        ("analyst", calls.Poll("", 1, True, [], [])),
    ):
        with pytest.raises(InputError, match=r"is a site|is not a"):
            call(caller, request)
