"""A faulty site is named. The sum opens without it, or later sums do."""

import os
import re
from collections import namedtuple
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from secure_fed.protocols.backends import backend_for
from secure_fed.protocols.broadcast import Broadcast
from secure_fed.protocols.errors import AttemptFailedError, Code, RunEndedError, ViolationError
from secure_fed.protocols.exclusions import FIRST_TERM, Exclusions
from secure_fed.protocols.faults import Evidence
from secure_fed.protocols.fixed_point import Contribution
from secure_fed.protocols.masked import shamir
from secure_fed.protocols.messages import (
    COORDINATOR,
    Endorsement,
    Keys,
    Position,
    Receipt,
    Refusal,
    Reveal,
    Shares,
    Start,
    SurvivorList,
)
from secure_fed.protocols.pods import form_groups
from secure_fed.protocols.site_sum import SiteSum
from secure_fed.protocols.wire import Outgoing, Packet, Payload
from secure_fed.transport.base import MemoryTransport
from secure_fed.transport.link import Link
from tests.protocols import faulty as bad
from tests.protocols.parties import Parties

# `survivors` is None if the sum failed.
Outcome = namedtuple("Outcome", "survivors error blame")


class Sums:
    """One sum after another. `habits` maps a site to its bad habits, and may be changed."""

    def __init__(self, habits, backend="masked", names="abcd", threshold=3):
        self.parties, self.backend = Parties(names, threshold), backend_for(backend)
        self.habits, self.exclusions, self.round = habits, Exclusions(), 0
        self.refusals, self.largest_request = [], 0

    def _site(self, name, spec):
        parties = self.parties
        values = {"x": np.full(4, 2.0 ** -parties.names.index(name))}
        machine = SiteSum(spec, self.backend, name, lambda: Contribution(parties.layout, values))

        def handle(packet):
            self.largest_request = max(self.largest_request, len(packet.envelope))
            message = parties.context.open(packet, sender=COORDINATOR, recipient=name).message
            try:
                starts = isinstance(message.body, Start)
                answer = (
                    machine.advertise() if starts else machine.receive(message, packet.payload.data)
                )
            except ViolationError as violation:
                self.refusals.append((name, violation.code))
                answer = Outgoing(Refusal(violation.code))
            return parties.sign(name, answer, spec.position)

        habits = self.habits.get(name, ())
        return bad.faulty(handle, parties.context, name, parties.keys[name], *habits)

    def next(self, step=0, **more):
        self.round += 1
        parties, broadcast = self.parties, Broadcast({})
        spec = parties.spec(Position(self.round, step), broadcast.digest, **more)
        transport = MemoryTransport({name: self._site(name, spec) for name in parties.names})
        link = Link(parties.context, parties.keys[COORDINATOR], transport)
        link.driver.holders.digest, link.driver.holders.sites = spec.secret, set(parties.names)
        running = link.start(spec, replace(self.backend, forms=()), broadcast, self.exclusions)
        machine = running.machine
        try:
            total = link.conduct(running)
        except AttemptFailedError as error:
            return Outcome(None, error, machine.blame)
        true = sum(2.0 ** -parties.names.index(name) for name in total.survivors)
        np.testing.assert_allclose(total.values["x"], true, atol=1e-7)
        return Outcome("".join(total.survivors), None, machine.blame)

    def survivors(self, count):
        return [self.next().survivors for _ in range(count)]


def blamed(outcome):
    return {fault.site for fault in outcome.blame.faults}


def noise(body, data):
    return lambda packet, key: Packet(packet.payload, b"noise")


LOW_ORDER = bytes.fromhex("e0eb7a7c3b41b8ae1656e3faf19fc46ada098deb9c32b1fd866205165f49b800")
CAUGHT_BEFORE_THE_UPLOAD = {
    "padded keys": bad.padded(Keys),
    "short keys": bad.keys_that_are(lambda public: public[:-1] or b"x"),
    "long keys": bad.keys_that_are(lambda public: public + b"x"),
    "zero key": bad.keys_that_are(lambda public: bytes(32) + public[32:]),
    "key of order 8": bad.keys_that_are(lambda public: LOW_ORDER + public[32:]),
    "key with its top bit set": bad.keys_that_are(lambda k: k[:31] + b"\xc0" + k[32:]),
    "keys with a payload": bad.payload_that_is(Keys, lambda data: b"x"),
    "padded shares": bad.padded(Shares),
    "a share too few": bad.on(Shares, lambda body, data: Outgoing(Shares(body.shares[1:]))),
    "long shares": bad.junk_shares("c", lambda sealed: sealed + bytes(2**20)),
    "shares of one byte": bad.junk_shares(junk=lambda sealed: b"x"),
    "shares with a long payload": bad.payload_that_is(Shares, lambda data: data + b"x"),
    "padded receipt": bad.padded(Receipt),
    "short upload": bad.payload_that_is(Receipt, lambda data: data[:-1]),
    "long upload": bad.payload_that_is(Receipt, lambda data: data + data[16:] + b"x"),
    "wrong receipt": bad.on(
        Receipt, lambda body, data: Outgoing(Receipt(bytes(32), body.keys), Payload(data))
    ),
    "unsigned upload": bad.on(Receipt, noise),
    "complaint of itself": bad.on(Receipt, lambda body, data: bad.complaint("b")),
    "complaint of a stranger": bad.on(Receipt, lambda body, data: bad.complaint("z")),
    "doubled complaint": bad.on(Receipt, lambda body, data: bad.complaint("a", "a")),
}
CAUGHT_AFTER_IT = {
    "padded endorsement": bad.padded(Endorsement),
    "wrong list": bad.wrong_list,
    "a request": bad.on(Endorsement, lambda body, data: Outgoing(SurvivorList(()))),
    "padded reveal": bad.padded(Reveal),
    "long reveal": bad.payload_that_is(Reveal, lambda data: data + b"x"),
}


@pytest.mark.parametrize("backend", ["masked", "ckks", "plain"])
@pytest.mark.parametrize("fault", CAUGHT_BEFORE_THE_UPLOAD | CAUGHT_AFTER_IT)
def test_a_bad_answer_is_named_and_reaches_no_peer(backend, fault):
    sums = Sums({"b": [(CAUGHT_BEFORE_THE_UPLOAD | CAUGHT_AFTER_IT)[fault]]}, backend)
    outcome = sums.next()
    assert outcome.survivors == ("abcd" if fault in CAUGHT_AFTER_IT else "acd")
    assert blamed(outcome) == {dropout.site for dropout in outcome.blame.dropouts} == {"b"}
    assert not sums.refusals
    assert sums.largest_request < 2000


@pytest.mark.parametrize(
    ("habit", "first"),
    [
        (bad.equal_keys, "bcdefg"),
        (bad.keys_that_are(lambda public: public[:32] + LOW_ORDER + public[64:]), "bcdefg"),
        (bad.junk_shares(), "bcdefg"),
        (bad.junk_shares(junk=lambda sealed: sealed[:-1] + bytes([sealed[-1] ^ 1])), "bcdefg"),
        (bad.junk_shares("bcdef"), "bcdef"),
        (bad.junk_shares("bcd"), None),
        (bad.complains_of(), "bcdefg"),
        (bad.junk_reveal, "abcdefg"),
        (bad.payload_that_is(Reveal, lambda data: data[:64] + b"\xff" * 384), "abcdefg"),
    ],
    ids=[
        "equal keys",
        "mask key of low order",
        "junk to all",
        "wrong commitments",
        "junk to five",
        "junk to three",
        "complains of all",
        "junk reveal",
        "withholds shares that it took",
    ],
)
def test_a_site_that_would_spoil_every_masked_sum_spoils_at_most_one(habit, first):
    sums = Sums({"a": [habit]}, names="abcdefg", threshold=5)
    outcome = sums.next()
    assert (outcome.survivors, blamed(outcome)) == (first, {"a"})
    assert sums.survivors(2) == ["bcdefg"] * 2
    assert all(site == "a" for site, _ in sums.refusals)


def test_a_copied_key_drops_the_later_site():
    seen = []
    note = bad.on(Keys, lambda body, data: seen.append(body.public))
    outcome = Sums({"a": [note], "c": [bad.keys_that_are(lambda _: seen[-1])]}).next()
    assert (outcome.survivors, blamed(outcome)) == ("abd", {"c"})


def test_junk_to_a_few_is_tolerated_and_puts_nobody_out():
    sums = Sums({"a": [bad.junk_shares("b")]})
    (fault,) = sums.next().blame.faults
    assert (fault.site, fault.evidence) == ("a", Evidence.DISPUTED)
    assert sums.survivors(2) == ["abcd"] * 2


@pytest.mark.parametrize("leaves", [Receipt, Endorsement, Reveal])
def test_junk_to_a_few_from_a_dealer_that_then_leaves(leaves):
    sums = Sums({"a": [bad.junk_shares("b"), bad.silent(leaves)]})
    outcome = sums.next()
    assert (outcome.survivors, blamed(outcome), outcome.blame.narrowed) == (None, {"a"}, True)
    assert sums.next().survivors == "bcd"


def test_a_junk_share_of_its_own_seed_is_done_without():
    habit = bad.payload_that_is(Reveal, lambda data: bytes(64) + data[64:])
    assert Sums({"a": [habit]}).next().survivors == "abcd"


@pytest.mark.parametrize("habits", [[], [bad.silent(Receipt)]], ids=["seed", "key"])
def test_shares_of_another_secret_are_their_dealers_fault(monkeypatch, habits):
    split, dealers = shamir.split, iter("abcd")

    def crooked(secret, *more):
        return split(os.urandom(64) if next(dealers, None) == "c" else secret, *more)

    monkeypatch.setattr(shamir, "split", crooked)
    sums = Sums({"c": habits})
    outcome = sums.next()
    assert "c dealt shares that do not give the secret" in str(outcome.error)
    assert (blamed(outcome), sums.exclusions.proven) == ({"c"}, ["c"])
    assert sums.next().survivors == "abd"


@pytest.mark.parametrize("backend", ["masked", "ckks"])
def test_false_accusers_within_the_threshold_put_no_honest_site_out(backend):
    sums = Sums({name: [bad.complains_of("a")] for name in "fg"}, backend, "abcdefg", 5)
    assert sums.survivors(3) == ["abcde"] * 3


def test_a_site_left_out_on_suspicion_comes_back_and_a_proven_one_does_not():
    habits = {"a": [bad.junk_shares()], "b": [bad.junk_reveal]}
    sums = Sums(habits, names="abcdefg", threshold=5)
    sums.next()
    habits.clear()
    sums.round = FIRST_TERM - 1
    assert sums.survivors(2) == ["cdefg", "acdefg"]


def test_a_damaged_packet_is_forgiven_unless_another_follows_soon():
    sums = Sums({"a": [bad.on(Endorsement, noise)]})
    sums.next()
    sums.round += 10
    assert sums.survivors(3) == ["abcd", "abcd", "bcd"]


def test_a_site_is_not_left_out_of_a_sum_that_needs_it():
    sums = Sums({"a": [bad.junk_reveal]})
    sums.next()
    sums.habits = {"d": [bad.silent(Keys)]}
    assert sums.next().survivors == "abc"


@pytest.mark.parametrize(
    "habit", [bad.padded(Keys), bad.equal_keys, bad.junk_shares(), bad.junk_reveal]
)
def test_at_a_threshold_of_n_the_error_names_the_site(habit):
    outcome = Sums({"c": [habit]}, threshold=4).next()
    assert (blamed(outcome), outcome.blame.narrowed) == ({"c"}, False)
    assert set(re.findall(r"\b([a-d])(?::|'s)", str(outcome.error))) == {"c"}


def test_a_site_that_keeps_splitting_its_pod_is_left_out():
    admits = form_groups("abcdef", set("abcdef"), 0, 1).admits
    sums = Sums({"a": [bad.silent(Receipt)]}, names="abcdef", threshold=4)
    assert [blamed(sums.next(admits=admits)) for _ in range(2)] == [{"a"}] * 2
    sums.habits = {}
    assert sums.next().survivors == "bcdef"


# In round 1, b deals the CKKS key, and b and c are the first openers.


@pytest.mark.parametrize("habit", [bad.junk_shares(), bad.junk_key], ids=["shares", "key"])
def test_another_site_deals_if_the_ckks_key_does_not_open(habit):
    outcome = Sums({"b": [habit]}, "ckks").next()
    assert (outcome.survivors, blamed(outcome)) == ("acd", {"b"})


def test_a_dealer_can_keep_a_peer_out_only_in_its_own_turn():
    sums = Sums({"b": [bad.junk_shares("a")]}, "ckks")
    assert sums.survivors(4) == ["bcd", "abcd", "abcd", "abcd"]


@pytest.mark.parametrize("threshold", [3, 4])
@pytest.mark.parametrize("habit", [bad.refuses(Reveal), bad.junk_reveal], ids=["bad-sum", "junk"])
def test_a_lying_opener_is_outvoted(habit, threshold):
    outcome = Sums({"b": [habit]}, "ckks", threshold=threshold).next()
    assert (outcome.survivors, blamed(outcome)) == ("abcd", {"b"})


@pytest.mark.parametrize("kind", [Keys, Shares, Receipt])
def test_bad_sum_from_a_site_that_opened_nothing_is_a_dropout(kind):
    assert Sums({"b": [bad.refuses(kind)]}, "ckks").survivors(2) == ["acd"] * 2


def settled(sums, most):
    """The outcomes up to the one that names a site with strong evidence."""
    outcomes = []
    while not sums.exclusions.back_in:
        assert len(outcomes) < most
        outcomes.append(sums.next())
    return outcomes


@pytest.mark.parametrize(
    ("names", "threshold", "spoiler"),
    [*(("abcd", 3, name) for name in "abd"), *(("abcdefg", 5, name) for name in "bg")],
)
def test_a_search_finds_the_site_whose_tags_are_wrong(names, threshold, spoiler):
    sums = Sums({spoiler: [bad.wrong_tag]}, "ckks", names, threshold)
    outcomes = settled(sums, 7)
    failed = [outcome for outcome in outcomes if outcome.error]
    assert len(failed) <= 4
    assert all(outcome.blame.narrowed for outcome in failed)
    assert set().union(*map(blamed, outcomes)) == {spoiler}
    assert sums.next().survivors == names.replace(spoiler, "")


def test_one_bad_total_blames_nobody():
    sums = Sums({"c": [bad.wrong_tag]}, "ckks")
    assert sums.next().error
    sums.habits = {}
    assert sums.survivors(3) == ["bcd", "abcd", "abcd"]


def test_a_total_of_another_step_clears_no_suspect():
    sums = Sums({"c": [bad.wrong_tag]}, "ckks")
    sums.survivors(2)
    sums.habits = {}
    assert not blamed(sums.next(step=1))
    assert "c" in sums.exclusions.suspects


@pytest.mark.parametrize(
    "then",
    [bad.wrong_tag, bad.silent(Receipt), bad.complains_of("b")],
    ids=["spoils", "leaves", "accuses"],
)
def test_a_spoiler_that_frames_a_site_is_found_when_it_goes_on(then):
    sums = Sums({}, "ckks")
    for habits in ([bad.wrong_tag], [], [bad.wrong_tag]):  # it behaves while a is out
        sums.habits = {"d": habits}
        outcome = sums.next()
    assert blamed(outcome) == {"a"}
    sums.habits = {"d": [then]}
    assert all("a" in survivors for survivors in sums.survivors(5)[-2:])


def test_a_bad_total_ends_a_run_that_needs_every_site():
    assert isinstance(Sums({"a": [bad.wrong_tag]}, "ckks", threshold=4).next().error, RunEndedError)


HABITS = st.one_of(
    st.sampled_from([*CAUGHT_BEFORE_THE_UPLOAD.values(), *CAUGHT_AFTER_IT.values()]),
    st.sampled_from([bad.equal_keys, bad.junk_reveal, bad.junk_key]),
    st.sets(st.sampled_from("abcde"), min_size=1).map(bad.junk_shares),
    st.sets(st.sampled_from("abcde")).map(lambda sites: bad.complains_of(*sites)),
    st.sampled_from([Keys, Shares, Receipt, Endorsement, Reveal]).map(bad.silent),
    st.builds(bad.refuses, st.sampled_from([Keys, Receipt, Reveal]), st.sampled_from(Code)),
)


@settings(max_examples=40)
@given(st.lists(HABITS, min_size=1, max_size=3), st.sampled_from(["masked", "ckks"]), st.data())
def test_no_mix_of_habits_spoils_two_sums_or_bars_an_honest_site(habits, backend, data):
    site, threshold = data.draw(st.sampled_from("bce")), data.draw(st.integers(3, 4))
    sums = Sums({site: habits}, backend, "abcde", threshold)
    assert sums.survivors(3).count(None) <= 1
    assert set(sums.exclusions.barred(Position(4, 0))) <= {site}
