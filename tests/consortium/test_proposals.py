"""What a node does with each proposal that a hostile coordinator or analyst can send."""

import msgspec
import pytest
from msgspec.structs import replace

from benchmarks.standing import SITES
from secure_fed.clients.node import arrivals
from secure_fed.consortium import store
from secure_fed.consortium.calls import Update
from secure_fed.consortium.processes import MAX_CRASHES, JobResult
from secure_fed.consortium.proposals import MAX_BYTES, Decision, Sealed, open_decision
from secure_fed.errors import InputError
from secure_fed.protocols.identity import Identity


def edited(bench, old, new):
    study = bench.proposed()
    assert old in study.text
    return bench.signed(replace(study, text=study.text.replace(old, new)))


def with_other_text(bench):
    sealed = bench.signed(bench.proposed())
    return Sealed(sealed.body.replace(b"epsilon = 1", b"epsilon = 2"), sealed.signature)


BAD = [
    ("unsigned", lambda b: Sealed(b.signed(b.proposed()).body)),
    ("unsigned", with_other_text),
    ("unsigned", lambda b: b.signed(b.proposed(), signer=b.identity("coordinator"))),
    ("stranger", lambda b: b.signed(b.proposed(), author="x", signer=Identity.generate("x", 1))),
    ("stranger", lambda b: b.signed(b.proposed(), author="south")),
    ("stranger", lambda b: b.signed(replace(b.proposed(), datasets={"north": "heart", "x": "y"}))),
    ("too-large", lambda b: b.signed(replace(b.proposed(), text=" " * MAX_BYTES))),
    ("expired", lambda b: b.signed(b.proposed(), days=-1)),
    ("expired", lambda b: b.signed(b.proposed(), days=1000)),
    ("invalid", lambda b: Sealed(b"[" * 100_000)),
    ("invalid", lambda b: edited(b, "epsilon = 1", "epsilon = 2")),
    ("invalid", lambda b: edited(b, "[sites.north]", '[sites.north]\npath = "registry.csv"')),
    ("invalid", lambda b: edited(b, "[sites.north]", "[sites.north]\nlayout.header_line = 9")),
    ("unknown-dataset", lambda b: b.signed(b.proposed(dataset="lungs"))),
    ("plug-in", lambda b: edited(b, '"statistics"', '"theirs"')),
    ("policy", lambda b: b.signed(b.proposed({"aggregation.backend": "ckks"}))),
    ("policy", lambda b: b.signed(b.proposed({"data.reviewed": False}))),
    ("budget", lambda b: b.signed(b.proposed({"privacy.epsilon": 6}))),
    ("budget", lambda b: b.signed(b.proposed({"privacy.epsilon": float("inf")}))),
]


def test_each_bad_proposal_is_refused_and_logged_and_reads_no_data(bench):
    for code, make in BAD:
        item = bench.offer(make(bench))
        decision = open_decision(item.decision, bench.inbox.consortium)
        assert decision == Decision(item.id, "north", "refused", code), item.note
        *_, entry = bench.inbox.journal.verified(bench.inbox.consortium)
        assert (entry.event, entry.proposal, entry.text.split(":")[0]) == ("refused", item.id, code)
    assert {kind for kind, _ in bench.started} == {"review"}
    assert bench.study().state == "waiting"


def test_a_plug_in_is_refused_before_it_is_loaded(bench):
    data = {"kind": "tensors", "shape": [4], "classes": ["a", "b"], "reader": "digit-five"}
    assert "'digit-five'" in bench.study({"method": "fedavg", "data": data}).note


def test_a_repeated_or_changed_proposal_leaves_the_first_as_it_was(bench):
    first = bench.offer(sealed := bench.signed(bench.proposed()))
    bench.inbox.approve(first.id, "officer")
    approved = bench.item(first.id)
    assert bench.offer(sealed) == bench.offer(with_other_text(bench), first.id) == approved
    texts = [entry.text for entry in bench.inbox.journal.verified(bench.inbox.consortium)]
    assert [text.split(":")[0] for text in texts[-2:]] == ["repeated", "changed"]
    assert first.short in bench.study().note
    assert bench.study(again=True).state == "approved"


def test_a_proposal_changed_in_the_store_after_approval_never_runs(bench):
    item = bench.inbox.approve(bench.study().id, "officer")
    other = bench.signed(bench.proposed({"privacy.epsilon": 4}))
    bench.inbox.store.execute(
        "UPDATE bodies SET body = ?, signature = ?", other.body, other.signature
    )
    assert bench.begin(item.id).state == "failed"
    assert ("take_part", item.id) not in bench.started


def test_a_run_begins_only_on_every_sites_signed_approval_of_that_proposal(bench):
    item, other = bench.study(), bench.study({"privacy.epsilon": 3})
    assert bench.begin(item.id).state == "waiting"
    bench.inbox.approve(item.id, "officer")
    two, as_east = bench.approvals(item.id, SITES[:2]), Decision(item.id, "east", "approved")
    for third in (
        Sealed.by(bench.identity("coordinator"), as_east),
        Sealed.by(bench.identity("east"), replace(as_east, verdict="declined")),
        *bench.approvals(other.id, ["east"]),
    ):
        assert bench.begin(item.id, [*two, third]).state == "approved"
    assert ("take_part", item.id) not in bench.started
    assert bench.begin(item.id).state == "running"
    assert ("take_part", item.id) in bench.started


def test_an_approval_that_was_taken_back_or_closed_cannot_be_used(bench):
    first, second = bench.study(), bench.study({"privacy.epsilon": 3})
    for item in (first, second):
        bench.inbox.approve(item.id, "officer")
    bench.inbox.decline(first.id, "officer")
    bench.tell(updates={second.id: Update("cancelled")})
    assert [bench.begin(item.id).state for item in (first, second)] == ["declined", "closed"]
    assert bench.inbox.balances()[0].left[0] == 5


def test_approved_studies_never_promise_more_than_the_cap(bench):
    first, second = (bench.study({"privacy.epsilon": 3, "purpose": p}) for p in "ab")
    bench.inbox.approve(first.id, "officer")
    with pytest.raises(InputError, match="has spent 3 of its cap of 5"):
        bench.inbox.approve(second.id, "officer")
    bench.inbox.decline(first.id, "officer")
    assert bench.inbox.approve(second.id, "officer").state == "approved"


def test_no_more_runs_start_than_the_site_allows(bench):
    bench.reopen(limits={"runs_at_once": 1})
    first = bench.inbox.approve(bench.study().id, "officer")
    second = bench.study({"purpose": "Another"})
    for item in (first, second):
        bench.begin(item.id)
    assert [id_ for kind, id_ in bench.started if kind == "take_part"] == [first.id]
    bench.endings[first.id] = JobResult("done", value=msgspec.Raw(b"[]"))
    bench.settle()
    assert bench.started[-1] == ("take_part", second.id)


def test_a_run_that_keeps_crashing_is_given_up(bench):
    item = bench.begin(bench.inbox.approve(bench.study().id, "officer").id)
    for _ in range(MAX_CRASHES + 1):
        assert bench.item(item.id).state == "running"
        bench.endings[item.id] = JobResult("crashed", "it died")
        bench.settle()
        bench.supervisor._not_before.clear()
        bench.settle()
    assert bench.item(item.id).state == "failed"


def test_a_flood_takes_bounded_room(bench, monkeypatch):
    monkeypatch.setattr(arrivals, "MAX_A_DAY", 30)
    monkeypatch.setattr(store, "_SPARE_KEPT", 10)
    for number in range(60):
        bench.offer(Sealed(b"%d" % number * 10_000))
    counts = [
        bench.inbox.store.execute(f"SELECT count(*) FROM {table}")[0][0]
        for table in ("proposals", "bodies", "journal")
    ]
    assert (counts, bench.link._poll().has_room) == ([10, 0, 31], False)


@pytest.mark.parametrize(
    "tampering",
    [
        "DELETE FROM journal WHERE seq = 2",
        "UPDATE journal SET entry = CAST(replace(entry, 'officer', 'another') AS BLOB)",
    ],
)
def test_the_log_names_who_decided_and_shows_tampering(bench, tampering):
    inbox, item = bench.inbox, bench.study()
    inbox.approve(item.id, "officer")
    inbox.decline(item.id, "deputy", "no ethics approval")
    entries = [(each.event, each.by) for each in inbox.journal.verified(inbox.consortium)]
    assert entries[1:] == [("approved", "officer"), ("declined", "deputy")]
    sent = msgspec.msgpack.encode(bench.link._poll())
    assert (b"declined" in sent, b"deputy" in sent, b"ethics" in sent) == (True, False, False)
    inbox.store.execute(tampering)
    with pytest.raises(InputError, match="entry 2 of the log"):
        list(inbox.journal.verified(inbox.consortium))
