"""A site accepts the true total and the true verdicts, and nothing else."""

from operator import mul

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from secure_fed.protocols import cell_tests, tags
from secure_fed.protocols.checked_totals import OpenedTotal, TaggedVector, check_total, read_total
from secure_fed.protocols.derive import derive_key
from secure_fed.protocols.errors import ViolationError
from secure_fed.protocols.fixed_point import BLOCK, TAG_WORDS, WORD, Contribution, Layout, Segment
from secure_fed.protocols.messages import Position
from secure_fed.protocols.prg import keystream
from secure_fed.transport.local import LocalSum
from tests.protocols.parties import Parties

SECRET, SITES = bytes(range(32)), "abc"


def summed(segments, values, survivors=SITES, **more):
    """Returns the sum's spec and its words. `values` has each site's tensors, in order."""
    parties = Parties(SITES)
    parties.layout = layout = Layout(segments, len(SITES))
    spec, total = parties.spec(**more), np.zeros(layout.size, WORD)
    for site, own in zip(survivors, values, strict=True):
        layout.add(total, TaggedVector(SECRET, spec, site, Contribution(layout, own)).words())
    return spec, total


def refused(*arguments):
    with pytest.raises(ViolationError, match="bad-total"):
        check_total(*arguments)


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from([1, 7, 4097, 2 * BLOCK + 1]), min_size=2, max_size=2),
    st.integers(0, 2**32),
    st.sampled_from([1, 2**15, 2**16, 2**31]),
)
def test_any_changed_word_is_refused(sizes, seed, change):
    draw = np.random.default_rng(seed)
    segments = [Segment("half", (sizes[0],), 1.0, 16), Segment("whole", (sizes[1],), 1.0)]
    values = [{s.name: draw.uniform(-1, 1, s.shape) for s in segments} for _ in SITES]
    spec, words = summed(segments, values)
    check_total(SECRET, spec, SITES, OpenedTotal(spec, SITES, words).shown())
    for place in (0, spec.layout.tagged - 1, draw.integers(spec.layout.size)):
        changed = words.copy()
        changed[place : place + 1] += np.uint32(change)
        refused(SECRET, spec, SITES, OpenedTotal(spec, SITES, changed).shown())


def test_a_total_serves_one_sum_broadcast_secret_and_set_of_sites_in_any_attempt():
    segments, values = [Segment("x", (5,), 1.0)], [{"x": np.full(5, 0.25)}] * 3
    spec, words = summed(segments, values)
    shown = OpenedTotal(spec, SITES, words).shown()
    np.testing.assert_allclose(read_total(spec.layout, shown)["x"], 0.75)
    parties = Parties(SITES)
    parties.layout = spec.layout
    check_total(SECRET, parties.spec(spec.position.again), SITES, shown)
    refused(SECRET, parties.spec(Position(3, 0)), SITES, shown)
    refused(SECRET, parties.spec(broadcast=b"\1" * 32), SITES, shown)
    refused(bytes(32), spec, SITES, shown)
    refused(SECRET, spec, "ab", shown)
    for other in (b"", shown[:-1], shown + b"\0", OpenedTotal(spec, SITES, 2 * words).shown()):
        refused(SECRET, spec, SITES, other)


@pytest.mark.parametrize("bits", [16, 32])
def test_parts_may_wrap_if_their_total_does_not(bits):
    segments = [Segment("x", (5000,), 1.0, bits, modular=True)]
    huge = np.random.default_rng(0).normal(0, 1000, 5000)
    spec, words = summed(segments, [{"x": huge}, {"x": -huge}, {"x": np.full(5000, 0.5)}])
    opened = OpenedTotal(spec, SITES, words)
    check_total(SECRET, spec, SITES, opened.shown())
    np.testing.assert_allclose(opened.values["x"], 0.5, atol=1e-3)
    spec, words = summed(segments, [{"x": huge}] * 3)
    refused(SECRET, spec, SITES, OpenedTotal(spec, SITES, words).shown())


def test_a_tag_is_exact_at_the_largest_integers():
    layout = Layout([Segment("x", (4096,), 1.0)], 3)
    small, large = tags.Tagger(SECRET, layout), tags.Tagger(SECRET, layout)
    signs = np.where(small._matrix[:, 0] < 0, -1, 1)
    small.add(signs, 0)
    large.add(signs * (tags.LARGEST - 1), 0)
    assert large.tag() == small.tag() * (tags.LARGEST - 1) % tags.PRIME


def test_a_tag_of_many_rows_is_its_definition_in_whole_numbers():
    integers = np.random.default_rng(0).integers(-(2**31), 2**31, BLOCK + 5000)
    tagger = tags.Tagger(SECRET, Layout([Segment("x", integers.shape, 1.0)], 3))
    tagger.add(integers[BLOCK:], BLOCK)
    tagger.add(integers[:BLOCK], 0)
    rows = np.append(integers, np.zeros(-len(integers) % 4096, int)).reshape(-1, 4096)
    matrix = np.frombuffer(keystream(derive_key(SECRET, "tag rows"), 8 * 4096), np.int8)
    products = (rows @ matrix.reshape(-1, 8)).ravel().tolist()
    drawn = np.frombuffer(keystream(derive_key(SECRET, "tag products"), 8 * len(products)), "<u8")
    assert tagger.tag() == sum(map(mul, drawn.tolist(), products)) % tags.PRIME


def test_each_site_has_its_own_pad_and_the_pads_add_up():
    pads = [tags.pad_of(SECRET, [site], SITES) for site in SITES]
    assert len(set(pads)) == len(SITES)
    assert tags.pad_of(SECRET, SITES[1:], SITES) == sum(pads[1:]) % tags.PRIME


COUNTS = st.lists(st.lists(st.integers(0, 6), min_size=3, max_size=3), min_size=1, max_size=9)


@given(COUNTS, st.sampled_from([1, 2, 3, 10]))
def test_a_cell_passes_if_it_is_empty_or_large_and_no_small_one_can_be_made_to(counts, least):
    counts = np.array(counts, float).T
    spec, words = summed(
        [Segment("n", (counts.shape[1],), 99, least=least)], [{"n": n} for n in counts]
    )
    opened, total = OpenedTotal(spec, SITES, words), counts.sum(0)
    passes, shown = (total == 0) | (total >= least), opened.shown()
    assert opened.values["n"].tolist() == read_total(spec.layout, shown)["n"].tolist() == [*passes]
    check_total(SECRET, spec, SITES, shown)
    for cell in np.flatnonzero(~passes):
        lie = bytearray(shown)
        lie[4 * TAG_WORDS + cell // 8] |= 128 >> cell % 8
        refused(SECRET, spec, SITES, bytes(lie))
    if not passes.all():  # a coordinator that fills in the zeros gets a proof that fails
        words[:-TAG_WORDS] += np.uint32(1)
        refused(SECRET, spec, SITES, OpenedTotal(spec, SITES, words).shown())


def test_neither_the_coordinator_nor_a_site_sees_a_tested_count():
    test, seen, shown = Segment("n", (2000,), 999, least=10), [], []
    for counts in ((10, 0, 0), (300, 300, 300), (0, 0, 0)):
        spec, words = summed([test], [{"n": np.full(2000, float(n))} for n in counts])
        seen.append(words[:-TAG_WORDS].reshape(-1, 2).mean(0))
        shown.append(OpenedTotal(spec, SITES, words).shown())
    assert shown[0] == shown[1] == shown[2]
    np.testing.assert_allclose(seen, [[1.5 * 2**16, 1.5 * 2**15]] * 3, rtol=0.01)


def test_the_place_of_the_zero_does_not_give_a_small_count_away():
    _, words = summed([Segment("n", (900,), 9, least=10)], [{"n": np.ones(900)}] * 3)
    limbs = words[:-TAG_WORDS].astype(np.int64).reshape(3, 900, 9, 2)[0]
    zeros = (limbs[..., 0] + (limbs[..., 1] << 16)) % cell_tests.PRIME == 0
    assert (zeros.sum(1) == 1).all()
    assert zeros.sum(0).min() > 60


def test_no_cell_passes_if_a_site_that_was_to_be_counted_is_missing():
    test, values = [Segment("n", (4,), 99, least=3)], [{"n": np.full(4, 50.0)}] * 2
    for tested, passes in (((), 0), (("a", "b"), 1)):
        spec, words = summed(test, values, "ab", tested=tested)
        opened = OpenedTotal(spec, "ab", words)
        assert opened.values["n"].tolist() == [passes] * 4
        check_total(SECRET, spec, "ab", opened.shown())


@pytest.mark.parametrize(("backend", "threshold"), [("masked", 4), ("masked", 3), ("ckks", 3)])
def test_every_form_carries_the_tag_and_the_secret_never_travels_in_the_clear(backend, threshold):
    layout, wire = Layout([Segment("x", (9,), 1.0)], 4), []
    parts = {site: Contribution(layout, {"x": np.full(9, 0.25)}) for site in "abcd"}
    local = LocalSum(parts, backend, threshold, {})
    for site, handler in local.handlers.items():
        local.handlers[site] = lambda p, h=handler: wire.append(h(p)) or wire[-1]
    for last in (False, True):
        spec, total = local._spec, local.run(last=last)
        (secret,) = {driver.common.secret for driver in local._drivers.values()}
        check_total(secret, spec, total.survivors, total.opened.shown())
        refused(secret, spec, total.survivors, b"\1" + total.opened.shown()[1:])
    assert not any(secret in bytes(packet) for packet in wire)
