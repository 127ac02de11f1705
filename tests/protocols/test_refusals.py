"""What a site refuses, whatever the coordinator says."""

from contextlib import contextmanager
from copy import copy
from dataclasses import replace

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from secure_fed.protocols.errors import Code, ViolationError
from secure_fed.protocols.masked.double_masking import ABSENT
from secure_fed.protocols.messages import (
    COORDINATOR,
    Delivery,
    EncryptedShare,
    KeyList,
    Keys,
    OpenRequest,
    Position,
    Refusal,
    Reveal,
)
from secure_fed.protocols.pods import form_groups
from secure_fed.protocols.wire import Outgoing, Signer, decode
from tests.protocols.parties import HERE, Parties, listed


@contextmanager
def refused(code):
    with pytest.raises(ViolationError) as caught:
        yield
    assert caught.value.code is code


@pytest.fixture
def parties():
    return Parties()


def test_the_honest_path_reaches_the_reveal(parties):
    endorsements = parties.endorsements(parties.all_receipts(), "abcd")
    parties.ask("a", OpenRequest(endorsements, tuple("abcd"), ("e",)))
    assert parties.said["a"] == Reveal()


def test_keys_swapped_for_the_coordinators_own(parties):
    keys = parties.all_keys()
    impostor = Signer(parties.context, "b", parties.keys[COORDINATOR])
    swapped = impostor.sign(HERE, COORDINATOR, Outgoing(Keys(bytes(range(96)))))
    with refused(Code.FORGED):
        parties.ask("a", KeyList((keys["a"], decode(swapped.envelope)[0], keys["c"])))
    parties.ask("a", KeyList(tuple(keys.values())))  # the refusal changed nothing
    assert len(parties.said["a"].shares) == 4


@pytest.mark.parametrize("sender", ["invented", COORDINATOR])
def test_keys_from_outside_the_roster(parties, sender):
    keys = parties.all_keys()
    signer = Signer(parties.context, sender, parties.keys.get(sender, Ed25519PrivateKey.generate()))
    extra = decode(signer.sign(HERE, COORDINATOR, Outgoing(Keys(bytes(range(96))))).envelope)[0]
    with refused(Code.FORGED):
        parties.ask("a", KeyList((keys["a"], keys["b"], extra)))


def test_keys_replayed_from_an_earlier_sum(parties):
    old = parties.start("b", position=Position(1, 0))
    keys = parties.all_keys()
    with refused(Code.REPLAYED):
        parties.ask("a", KeyList((keys["a"], old, keys["c"])))


def test_keys_replayed_from_another_run(parties):
    keys = parties.all_keys()
    signer = Signer(replace(parties.context, run="other"), "b", parties.keys["b"])
    old = decode(signer.sign(HERE, COORDINATOR, Outgoing(parties.said["b"])).envelope)[0]
    with refused(Code.WRONG_RUN):
        parties.ask("a", KeyList((keys["a"], old, keys["c"])))


@pytest.mark.parametrize(
    ("members", "code"), [("bcd", Code.BAD_KEYS), ("ab", Code.TOO_FEW), ("abb", Code.REPLAYED)]
)
def test_a_short_or_padded_key_list(parties, members, code):
    keys = parties.all_keys()
    with refused(code):
        parties.ask("a", KeyList(tuple(keys[name] for name in members)))


def test_a_peer_that_copies_anothers_keys(parties):
    keys = parties.all_keys()
    copied = decode(parties.sign("b", Outgoing(parties.said["c"])).envelope)[0]
    with refused(Code.BAD_KEYS):
        parties.ask("a", KeyList((keys["a"], copied, keys["c"])))


def test_shares_that_are_too_few_or_of_another_length(parties):
    first, *rest = parties.all_shares(parties.all_keys())["a"]
    for wrong in (b"", first.sealed[:-1], first.sealed + b"x"):
        with refused(Code.BAD_SHARES):
            parties.ask("a", Delivery((EncryptedShare("b", wrong), *rest)))
    with refused(Code.TOO_FEW):
        parties.ask("a", Delivery((first,)))


def test_a_share_that_is_changed_or_misdirected_draws_one_complaint():
    for wrong in (
        lambda shares: shares["a"][0].sealed[::-1],
        lambda shares: shares["c"][1].sealed,
        lambda shares: shares["b"][0].sealed,
    ):
        parties = Parties()
        shares = parties.all_shares(parties.all_keys())
        changed = (EncryptedShare("b", wrong(shares)), *shares["a"][1:])
        parties.ask("a", Delivery(changed))
        assert parties.said["a"] == Refusal(Code.BAD_SHARES, ("b",))
        with refused(Code.REPLAYED):
            parties.ask("a", Delivery(changed))


def test_spoiling_a_sites_shares_takes_no_mask_off_its_upload_and_reveals_no_more(parties):
    shares = parties.all_shares(parties.all_keys())
    twin = copy(parties.sites["a"])  # the same secrets, given the true shares
    twin._protector = copy(twin._protector)
    twin._protector._held = dict(twin._protector._held)
    intact = twin._upload(Delivery(shares["a"]), b"")
    shares["a"] = tuple(EncryptedShare(share.peer, share.sealed[::-1]) for share in shares["a"])
    parties.ask("a", Delivery(shares["a"]))
    receipts = {name: parties.ask(name, Delivery(shares[name], again=True)) for name in shares}
    assert parties.packets["a"].payload.data == intact.payload.data
    with refused(Code.OUT_OF_ORDER):
        parties.ask("a", Delivery(shares["a"][:2], again=True))
    parties.ask("a", OpenRequest(parties.endorsements(receipts, "abcd"), tuple("abcd"), ("e",)))
    assert parties.packets["a"].payload.data[64:] == 4 * ABSENT


def test_a_second_demand_for_the_upload(parties):
    shares = parties.all_shares(parties.all_keys())
    parties.ask("a", Delivery(shares["a"]))
    with refused(Code.OUT_OF_ORDER):
        parties.ask("a", Delivery(shares["a"][:2]))


def test_a_request_from_another_sum(parties):
    with refused(Code.REPLAYED):
        parties.ask("a", KeyList(tuple(parties.all_keys().values())), position=Position(1, 0))


def test_a_peer_that_was_shown_a_different_broadcast(parties):
    keys = parties.all_keys() | {"c": parties.start("c", broadcast=b"x" * 32)}
    receipts = parties.all_receipts(keys)
    for name in "ac":
        with refused(Code.DIFFERENT_BROADCAST):
            parties.ask(name, listed(receipts, "abcde"))


def test_a_peer_that_masked_against_different_keys(parties):
    shares = parties.all_shares(parties.all_keys())
    shares["c"] = shares["c"][:-1]
    receipts = {name: parties.ask(name, Delivery(shares[name])) for name in shares}
    with refused(Code.DIFFERENT_KEYS):
        parties.ask("a", listed(receipts, "abc"))


@pytest.mark.parametrize(("members", "code"), [("bcd", Code.NOT_A_SURVIVOR), ("ab", Code.TOO_FEW)])
def test_a_survivor_list_that_is_short_or_lacks_the_site(parties, members, code):
    receipts = parties.all_receipts()
    with refused(code):
        parties.ask("a", listed(receipts, members))


def test_a_second_survivor_list(parties):
    receipts = parties.all_receipts()
    parties.ask("a", listed(receipts, "abcde"))
    with refused(Code.OUT_OF_ORDER):
        parties.ask("a", listed(receipts, "abcd"))


def test_two_survivor_lists_shown_to_different_sites(parties):
    receipts = parties.all_receipts()
    with_e = tuple(parties.ask(name, listed(receipts, "abcde")) for name in "ab")
    without_e = tuple(parties.ask(name, listed(receipts, "abcd")) for name in "cd")
    for endorsements, code in [
        (with_e + without_e, Code.DIFFERENT_SURVIVORS),
        (with_e, Code.TOO_FEW),
        (with_e + with_e, Code.REPLAYED),
    ]:
        with refused(code):
            parties.ask("a", OpenRequest(endorsements, tuple("abcde"), ()))


def test_a_demand_for_both_kinds_of_share(parties):
    endorsements = parties.endorsements(parties.all_receipts(), "abcde")
    with refused(Code.BOTH_SHARES):
        parties.ask("a", OpenRequest(endorsements, tuple("abcde"), ("e",)))


def test_a_demand_for_the_key_of_a_survivor_before_or_after_its_seed(parties):
    endorsements = parties.endorsements(parties.all_receipts(), "abcde")
    lie = OpenRequest(endorsements, tuple("abcd"), ("e",))
    with refused(Code.DIFFERENT_SURVIVORS):
        parties.ask("a", lie)
    parties.ask("a", OpenRequest(endorsements, tuple("abcde"), ()))
    with refused(Code.OUT_OF_ORDER):
        parties.ask("a", lie)


def test_a_group_sum_that_splits_a_pod():
    parties = Parties("abcdef", threshold=4)
    groups = form_groups("abcdef", set("abcdef"), 0, 1)
    receipts = parties.all_receipts(parties.all_keys(admits=groups.admits))
    for members in ("abcd", "bcdef"):
        with refused(Code.SPLIT_POD):
            parties.ask("c", listed(receipts, members))


def test_a_threshold_that_two_disjoint_lists_could_reach():
    with pytest.raises(ValueError, match="unsafe"):
        Parties("abcdef", threshold=3).spec()
