"""Whatever a coordinator changes in a request, no site computes from it, and none signs it."""

import hashlib
from collections import Counter

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from safetensors.torch import load

from secure_fed.clients.closeness import are_alike, first_difference
from secure_fed.learning.final_model import notes_in
from secure_fed.learning.tensor_files import pack
from secure_fed.protocols.broadcast import Broadcast
from secure_fed.protocols.checked_totals import shown_bytes
from secure_fed.protocols.errors import Code
from secure_fed.protocols.fixed_point import TAG_WORDS
from secure_fed.protocols.messages import Position, Proposal, Refusal, Start
from secure_fed.protocols.wire import Outgoing, decode
from secure_fed.runtime.broadcasts import EARLIER_STATE, STATE, TARGET_STEPS, TOTAL
from secure_fed.runtime.replay import FINAL_MODEL
from secure_fed.threat_models.federation import federation
from secure_fed.threat_models.tampering import AttackOverError, honest_half, run_tampered
from tests.clients.hostile import plan_of, rows_of
from tests.slow import slow_except

SITES, ROWS = "abc", 60
KEYS = {
    "fedavg": {"rounds": 2, "aggregation": {"bits": 16}},
    "copa-dg": {"rounds": 2},
    "fedsgd": {"rounds": 2},
    "centroids": {"rounds": 1},
    "copa": {"rounds": 2},
    "gala": {"rounds": 2, "gala": {"warmup": 0.0}, "aggregation": {"max_target_step": 0.01}},
    "glm": {},
    "cox": {},
    "statistics": {"rounds": 24},
}
IN_CI = ("fedavg", "gala", "glm")


def flipped(data, place):
    return data[:place] + bytes([data[place] ^ 128]) + data[place + 1 :]


def scaled(data, factor, prefix=""):
    """The same file with its largest tensor scaled, or None if it has only zeros."""
    tensors = load(data)
    sizes = {k: float(v.abs().sum()) for k, v in tensors.items() if v.is_floating_point()}
    sizes = {name: size for name, size in sizes.items() if size and prefix in name}
    if not sizes:
        return None
    name = max(sizes, key=sizes.get)
    return pack(
        tensors | {name: factor * tensors[name]}, notes_in(data) if b"secure-fed" in data else None
    )


def with_other_result(data):
    notes = notes_in(data)
    for result in notes.get("published", {}).get("results", ()):
        if result["type"] == "Table" and result["rows"]:
            result["rows"][0][-1] = 0.4242
            return pack(load(data), notes)
    return None


def changes(parts, layout):
    """Each way to alter a request, as the part and its new bytes. None drops the part."""
    found = {}
    if total := parts.get(TOTAL):
        tag = 4 * layout.tagged
        found["tag"] = TOTAL, flipped(total, tag)
        found["no total"] = TOTAL, None
        if tag:
            found["total"] = TOTAL, flipped(total, tag - 4)
        if shown_bytes(layout) > tag + 4 * TAG_WORDS:
            found["verdict"] = TOTAL, flipped(total, tag + 4 * TAG_WORDS)
            found["proof"] = TOTAL, flipped(total, len(total) - 1)
    for name in ("model", "notes", STATE, EARLIER_STATE, FINAL_MODEL):
        if name in parts and (other := scaled(parts[name], 1.01)):
            found[name] = name, other
    if FINAL_MODEL in parts and (other := with_other_result(parts[FINAL_MODEL])):
        found["result"] = FINAL_MODEL, other
    if "grid" in parts:
        found["grid"] = "grid", bytes([parts["grid"][0] ^ 1]) + parts["grid"][1:]
    if TARGET_STEPS in parts and (other := scaled(parts[TARGET_STEPS], 3.0, "model/")):
        found["long step on the target"] = TARGET_STEPS, other
    found["foreign step on the target"] = TARGET_STEPS, pack({"9/0/model/head": torch.ones(1)})
    return found


class Hostile:
    """Stands between the real coordinator and the site `a`, and first tries every altered request.

    A site that refuses a total leaves the run, so that is undone after each try.
    """

    def __init__(self, made, seen):
        self.made, self.seen, self.site = made, seen, made.sites["a"]
        made.handlers["a"] = self.handle

    def handle(self, packet):
        message = decode(packet.envelope)[1]
        body, at = message.body, message.position
        if isinstance(body, Start | Proposal):
            shown = self.site._driver.broadcast.followed_by(body.parts, packet.payload.data)
            history = self.site._history.extended(body.past, self.site._threshold)
            layout = self.made.schedule.newest(history).spec.layout if history.links else None
            for way, (name, data) in changes(shown.parts, layout).items():
                parts = {k: v for k, v in (shown.parts | {name: data}).items() if v is not None}
                self.must_refuse(way, at, body, parts)
            if isinstance(body, Start):
                self.must_refuse(
                    "skipped round", Position(at.round + 1, at.step), body, shown.parts
                )
        return self.site.handle(packet)

    def must_refuse(self, way, at, body, parts):
        past, pairs, self.made.truth = body.past, self.site._driver.pairs, {}
        if past.links and TOTAL in parts:  # the history names whichever total is shown
            newest = replace(past.links[-1], total=hashlib.sha256(parts[TOTAL]).digest())
            past = replace(past, links=(*past.links[:-1], newest))
        listed, payload = Broadcast(parts).offer(set())
        answer = self.made.ask("a", at, Outgoing(replace(body, parts=listed, past=past), payload))
        assert isinstance(answer, Refusal), way
        assert answer.code.startswith("bad-") or answer.code is Code.POLICY, way
        assert not self.made.truth
        assert self.site._state.ended == (answer.code is Code.BAD_TOTAL)
        self.site._state.ended, self.site._driver.pairs = False, pairs
        self.seen[way] += 1


def played(variant, **more):
    keys = {"rows": ROWS, "evaluation": {"holdout": 0.0}}
    plan = plan_of(variant, SITES, **keys | KEYS[variant] | more)
    return federation(plan, {site: rows_of(site, plan, ROWS) for site in SITES}, checking=True)


@pytest.mark.parametrize("variant", slow_except(KEYS, *IN_CI))
def test_every_altered_request_of_a_whole_run_is_refused_and_the_true_one_is_taken(variant):
    seen = Counter()
    with played(variant) as made:
        Hostile(made, seen)
        target = rows_of("t", count=40).x if made.plan.declaration.needs_target else None
        run_tampered(made, honest_half(made), target=target)
        assert all(site._state.signed_model for site in made.sites.values())
    due = {"total", "tag", "no total", STATE, EARLIER_STATE, "skipped round"}
    due |= {"verdict", "proof", "result", "notes"} if variant in ("glm", "cox") else set()
    due |= {"fedavg": {"grid", "model", FINAL_MODEL}, "gala": {"long step on the target"}}.get(
        variant, set()
    )
    assert due <= seen.keys()


def test_a_site_that_has_refused_a_total_begins_no_step_even_on_the_true_one_or_after_a_restart():
    with played("fedavg") as made:
        site, answers = made.sites["a"], []

        def handle(packet):
            message = decode(packet.envelope)[1]
            if not (isinstance(message.body, Start) and message.position.round == 2):
                return site.handle(packet)
            body, true = message.body, Outgoing(message.body, packet.payload)
            past = replace(body.past, links=(replace(body.past.links[0], total=bytes(32)),))
            answers.append(
                made.ask("a", message.position, Outgoing(replace(body, past=past), packet.payload))
            )
            made.seat("a", rows_of("a", made.plan, ROWS), resume=True)
            answers.append(
                made.ask("a", message.position, Outgoing(replace(body, keys=None), true.payload))
            )
            raise AttackOverError

        made.handlers["a"] = handle
        run_tampered(made, honest_half(made))
    assert answers == [Refusal(Code.BAD_TOTAL)] * 2


def test_a_site_computes_from_its_own_replay_and_not_from_a_copy_within_the_tolerance():
    models = []
    for factor in (1.0, 1 + 2e-5):
        with played("fedavg", aggregation={"bits": 32}) as made:

            class Nudging(honest_half(made)):
                def update(self, round_, factor=factor):
                    super().update(round_)
                    self.model["head"] = self.model["head"] * factor

            run_tampered(made, Nudging)
            assert all(site._state.signed_model for site in made.sites.values())
            models.append(made.truth["a"]["head"])
    assert models[0].equal(models[1])


def test_an_exact_analysis_cannot_deny_a_sum_and_ask_again():
    with played("glm") as made:
        honest = honest_half(made)

        class Denying(honest):
            def _stage(self, step):
                stage = super()._stage(step)
                return lambda round_: (
                    None if (round_.number, step) == (2, "newton") else stage(round_)
                )

        run_tampered(made, Denying)
    assert list(made.refusals) == [Code.BAD_BROADCAST]


@settings(max_examples=20)
@given(st.floats(-1e6, 1e6).filter(lambda value: abs(value) > 1e-6))
@example(1.0)
def test_numbers_may_differ_by_rounding_and_no_more(value):
    for factor, is_close in ((1 + 1e-9, True), (1.001, False), (-1, False)):
        own, theirs = (
            {"x": torch.tensor([v], dtype=torch.float64)} for v in (value, value * factor)
        )
        assert (first_difference(own, theirs, 1e-4) is None) == is_close
        texts = ([{"cell": v, "text": f"it is {v:.12e} or so"}] for v in (value, value * factor))
        assert are_alike(*texts, 1e-4) == is_close
    assert not are_alike("it is 1", "it is not 1", 1e-4)
