"""Whatever a coordinator does, a site's input to a sum is an honest run's with that history."""

from collections import Counter
from contextlib import ExitStack
from itertools import product
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from secure_fed.arrays import all_of_kind
from secure_fed.privacy import randomness
from secure_fed.protocols.errors import AttemptFailedError, ViolationError
from secure_fed.protocols.fixed_point import Contribution
from secure_fed.protocols.masked.one_trip import PairSecrets
from secure_fed.protocols.messages import Delivery, EncryptedShare, KeyList, Phase, Position
from secure_fed.protocols.transitions import phases_of
from secure_fed.protocols.wire import decode
from secure_fed.runtime.assembly import site_half
from secure_fed.runtime.broadcasts import read_step
from secure_fed.runtime.coordinator_half import with_verdicts
from tests.clients.hostile import VARIANTS, composed, playing, rows_of
from tests.slow import slow_except

SITES = "abcd"
NEED_EVERY_SITE = ("statistics", "glm", "cox")
IN_CI = ("fedavg", "copa", "gala", "glm")
SOME_SITES = st.sets(st.sampled_from(SITES), min_size=1)
VIEWS = st.sampled_from(["honest", "other model", "malformed", "older history", "fork"])


@pytest.fixture(autouse=True)
def _fixed_blur(monkeypatch):
    """The oracle computes each step again, so an analysis must draw the same secret noise."""
    monkeypatch.setattr(randomness, "os", SimpleNamespace(urandom=bytes))


class HostileCoordinator(RuleBasedStateMachine):
    def __init__(self, variant, seen):
        super().__init__()
        self.stack, self.seen, self.was_hostile = ExitStack(), seen, False
        self.variant = variant

    @initialize(threshold=st.sampled_from([4, 3]))
    def seat_the_sites(self, threshold):
        threshold = len(SITES) if self.variant in NEED_EVERY_SITE else threshold
        self.play = self.stack.enter_context(playing(self.variant, SITES, threshold))
        self.made, steps = self.play.made, range(len(self.play.schedule.steps))
        self.positions = [Position(*at) for at in product(range(1, 13), steps)]
        self.next = 0  # no site has been sent this position, or a later one
        self.histories = [self.made.history]  # every one that a quorum has signed, forks included
        self.memories = {(site, self.made.history.heads[-1]): {} for site in SITES}
        self.opened, self.machines, self.attempts = set(), [], Counter()
        self.stack.enter_context(patch.object(PairSecrets, "upload", self.watching_uploads()))

    def watching_uploads(self):
        """No site may upload two vectors for one step, or two uploads under one mask."""
        upload, vectors, masks = PairSecrets.upload, {}, set()

        def watched(pairs, spec, vector):
            answer, words = upload(pairs, spec, vector), vector.words().tobytes()
            assert vectors.setdefault((pairs.name, spec.position.first), words) == words
            own = {(pairs.name, mask.key) for mask in pairs.masks(spec)}
            assert masks.isdisjoint(own)
            masks.update(own)
            return answer

        return watched

    def teardown(self):
        self.stack.close()

    def position(self, offset):
        """Negative offsets repeat and reorder steps, and positive ones skip."""
        number = min(max(self.next + offset, 0), len(self.positions) - 1)
        self.next = max(self.next, number + 1)
        return self.positions[number]

    def start(self, position, view, keys=None):
        history = self.made.history
        if view in ("older history", "fork"):
            history = self.histories[max(0, len(self.histories) - 2) if view == "fork" else 0]
        parts = self.play.parts(position, history, 0.5 if view == "other model" else 1)
        if view == "malformed":
            name, value = max(parts["model"].items(), default=("head", torch.ones(1)))
            parts["model"][name] = value[None]
        return composed(parts).start(set(), history.since(0), keys)

    def cut(self, handler, phase):
        return lambda packet: (
            None if phase in phases_of(decode(packet.envelope)[1].body) else handler(packet)
        )

    def counted(self, links):
        def handle(packet):
            self.trips += 1
            return links["a"](packet)

        return handle

    def conduct(self, position, links, *, record=True):
        before, broadcast = self.made.history, self.play.broadcast(position)
        try:
            planned = self.play.schedule.plan(position, broadcast, before)
            links, self.trips = self.made.handlers | links, 0
            total = self.made.conduct(position, broadcast, links | {"a": self.counted(links)}).total
        except (AttemptFailedError, ViolationError):
            self.seen["failed"] += 1
            return
        after = self.made.history
        assert position not in self.opened
        self.opened.add(position)
        expected = dict.fromkeys(total, 0)
        for site in SITES:
            memory = self.memories[site, before.heads[-1]]
            if site in after.survivors(after.links[-1]):
                honest, memory = self.honest_step(site, planned, broadcast, memory)
                for name in total:
                    expected[name] = expected[name] + torch.from_numpy(honest.as_summed(name))
                    assert self.made.truth[site][name].equal(self.values[name])
            self.memories[site, after.heads[-1]] = memory
        expected = with_verdicts(planned.step, expected | self.counts(planned, after))
        torch.testing.assert_close(total, expected, rtol=0, atol=1e-9)
        self.seen["opened after an attack" if self.was_hostile else "opened"] += 1
        self.seen[self.trips] += 1
        self.seen["repeated"] += position.attempt > 0
        self.histories.append(after)
        self.machines.append(self.made.machine)
        self.made.history = after if record else before

    def counts(self, planned, after):
        """What each test counts. If a site that it counts is missing, no cell passes."""
        sites, tests = planned.spec.tested_sites, planned.spec.layout.tests
        if set(sites) <= set(after.survivors(after.links[-1])):
            return {t.name: sum(self.made.truth[site][t.name] for site in sites) for t in tests}
        return {t.name: torch.full(t.shape, 0.5) for t in tests}

    def honest_step(self, site, planned, broadcast, memory):
        """By a new method that has seen only this history: the oracle uses no `Site`."""
        rows, config, memory = rows_of(site, self.made.plan), self.made.plan, dict(memory)
        method = site_half(config, site, (rows, rows), None, config.seed)
        given = read_step(planned, broadcast, site, tensors=config.uses_torch)
        self.values = all_of_kind(method.contribute(planned.step.name, given, memory), tensors=True)
        honest = Contribution(planned.spec.layout, {k: v.numpy() for k, v in self.values.items()})
        for name in planned.step.kept:
            memory[name] = memory.get(name, 0) + torch.from_numpy(honest.as_summed(name))
        return honest, memory

    @rule(count=st.integers(1, 3))
    def honest_sums(self, count):
        for _ in range(count):
            self.conduct(self.position(0), {})

    def keys_of(self, site):
        """What asks for an upload at once, under the keys of the last sum that opened."""
        early = getattr(self.machines[-1], "early", None) if self.machines else None
        if early is None:
            return KeyList(())
        dealt = ((dealer, to) for dealer, to in sorted(early.encrypted.items()) if site in to)
        return Delivery(tuple(EncryptedShare(dealer, to[site]) for dealer, to in dealt))

    @rule(back=st.integers(1, 2))
    def use_earlier_keys_again(self, back):
        self.was_hostile, position = True, self.position(0)
        if self.machines:
            self.made.machine = self.machines[max(0, len(self.machines) - back)]
            if hasattr(self.made.machine, "early"):
                self.made.machine.early.position = position
        self.conduct(position, {})

    @rule(sites=SOME_SITES, offset=st.integers(-2, 2), view=VIEWS, at_once=st.booleans())
    def send_a_step_to_some(self, sites, offset, view, at_once):
        self.was_hostile, position = True, self.position(offset)
        for site in sorted(sites):
            keys = self.keys_of(site) if at_once else None
            self.made.ask(site, position, self.start(position, view, keys))
        self.conduct(self.position(0), {})

    @rule(sites=SOME_SITES, offset=st.integers(-2, 1), view=VIEWS)
    def show_some_another_view(self, sites, offset, view):
        self.was_hostile, position = True, self.position(offset)
        self.conduct(position, {s: self.made.showing(s, self.start(position, view)) for s in sites})

    @rule(sites=SOME_SITES, phase=st.sampled_from(Phase))
    def cut_some_off(self, sites, phase):
        self.was_hostile, position = True, self.position(0)
        self.conduct(position, {s: self.cut(self.made.handlers[s], phase) for s in sites})
        if position not in self.opened:
            self.attempts[position] += 1
            self.conduct(position.again, {})

    @rule()
    def open_a_sum_and_deny_it(self):
        self.was_hostile = True
        self.conduct(self.position(0), {}, record=False)

    @rule(back=st.integers(1, 2))
    def switch_to_another_history(self, back):
        self.was_hostile, kept = True, self.made.history
        self.made.history = self.histories[max(0, len(self.histories) - back)]
        count = len(self.histories)
        self.conduct(self.position(0), {})
        if len(self.histories) == count:
            self.made.history = kept

    @rule(
        sites=st.sets(st.sampled_from(SITES)),
        view=VIEWS,
        back=st.integers(1, 2),
        step=st.integers(0, 2),
        restart=st.booleans(),
    )
    def repeat_a_sum(self, sites, view, back, step, restart):
        """Some sites see another view in this attempt, whose number may have been used before."""
        first = self.positions[max(0, self.next - back)]
        self.was_hostile, self.next = True, max(self.next, 1)
        self.attempts[first] += step
        position = Position(first.round, first.step, self.attempts[first])
        if restart:
            self.restart(sites or SITES)
        kept, count = self.made.history, len(self.histories)
        earlier = (
            h for h in reversed(self.histories) if all(each.position < first for each in h.links)
        )
        self.made.history = next(earlier)
        self.conduct(position, {s: self.made.showing(s, self.start(position, view)) for s in sites})
        if len(self.histories) == count:
            self.made.history = kept

    @rule(sites=SOME_SITES)
    def restart(self, sites):
        for site in sorted(sites):
            self.play.restart(site)


@pytest.mark.parametrize("variant", slow_except(VARIANTS, *IN_CI))
def test_every_sum_that_opens_has_the_inputs_of_an_honest_run(variant):
    seen = Counter()
    run_state_machine_as_test(
        lambda: HostileCoordinator(variant, seen),
        settings=settings(max_examples=10, stateful_step_count=12),
    )
    assert seen["opened after an attack"] >= 10 <= seen["failed"]
    assert seen["repeated"]
    assert all(seen[trips] for trips in ((1, 2) if variant in NEED_EVERY_SITE else (1, 2, 3, 5)))
