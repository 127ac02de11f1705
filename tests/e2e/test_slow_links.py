"""A slow link is kept, a dead one is noticed, and neither holds up the other sites."""

import gc
import itertools
import math
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from secure_fed.protocols.messages import WIRE_VERSION, Phase
from secure_fed.protocols.wire import Packet, Payload
from secure_fed.transport.rpc import frames
from secure_fed.transport.rpc.frames import (
    CHUNK,
    METHOD,
    PULSE,
    SERVICE,
    SMALL_CHUNK,
    Deadlines,
    Hello,
)
from secure_fed.transport.rpc.route import Route
from tests.transport.network import DEADLINES, STUDY, Network, Relay, ask, echo, wait_until

DEFAULTS = Deadlines(join=86_400, training=3600, phase=600, reconnect=60, keepalive=20)
PATIENT = replace(DEADLINES, training=120, phase=120, reconnect=120)


def carry(folder, deadlines, down, up, **link):
    """One request and its answer, of these sizes, through a relay. Returns the relay."""
    data, received = np.random.default_rng(0).bytes(max(down, up)), []

    def site(request):
        received.append(bytes(request.payload.data))
        return Packet(Payload(data[:up]), b"answer")

    with (
        closing(Network(folder, "a", deadlines)) as network,
        closing(Relay(network.address, **link)) as relay,
    ):
        network.join({"a": site}, {"a": Route(relay.address)})
        requests = {"a": Packet(Payload(data[:down]), b"request")}
        answers = network.server.exchange(requests, Phase.ADVERTISE_KEYS, up)
        assert [bytes(packet.payload.data) == data[:up] for _, packet in answers] == [True]
    assert received == [data[:down]]
    return relay


@pytest.mark.parametrize(("down", "up"), [(1_200_000, 0), (0, 1_200_000)], ids=["down", "up"])
def test_a_link_that_needs_longer_than_the_silence_for_a_mebibyte_is_kept(tmp_path, down, up):
    rate = 300_000
    assert CHUNK / rate > PATIENT.silence
    assert carry(tmp_path, PATIENT, down, up, rate=rate).connections == 1


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "size"), [(30_000, 3_000_000), (1000, 100_000)])
def test_slow_links_are_kept_at_the_default_deadlines(tmp_path, rate, size):
    assert carry(tmp_path, DEFAULTS, size, size, rate=rate).connections == 1


@pytest.mark.parametrize("upward", [False, True], ids=["down", "up"])
def test_a_link_that_dies_with_its_buffers_full_is_replaced(tmp_path, upward):
    link = {"fault": "blocked", "after": 200_000, "upward": upward}
    relay = carry(tmp_path, PATIENT, 8 * CHUNK, 8 * CHUNK, **link)
    assert relay.failed


def test_a_link_that_dies_during_training_is_not_waited_for(tmp_path):
    over, deadlines = threading.Event(), replace(DEADLINES, training=3600, reconnect=0.1)
    with (
        closing(Network(tmp_path, "a", deadlines)) as network,
        closing(Relay(network.address, "silent", math.inf)) as relay,
    ):

        def train(packet):
            relay.after = 0
            over.wait(120)
            return packet

        network.join({"a": train}, {"a": Route(relay.address)})
        assert ask(network, b"1") == []
        over.set()
        assert relay.failed


def only_pulses(over, *first):
    """A site that sends these frames, and from then on only signs of life."""
    yield msgspec.msgpack.encode(Hello(WIRE_VERSION, STUDY, "raw"))
    yield from first
    while not over.wait(0.05):
        yield PULSE


def test_an_endless_upload_blocks_nobody_and_ends_with_its_request(tmp_path):
    over, deadlines = threading.Event(), replace(PATIENT, training=3600)
    with (
        closing(Network(tmp_path, "abc", deadlines, spool=CHUNK)) as network,
        network.dialer("a").channel() as channel,
        ThreadPoolExecutor() as pool,
    ):

        def honest(_):
            wait_until(lambda: network.server.spool.used)  # let the endless one in first
            return Packet(Payload(bytes(2 * CHUNK)), b"done")

        network.join({"b": honest, "c": honest})
        endless = only_pulses(over, (4 * CHUNK).to_bytes(8, "big"), bytes(SMALL_CHUNK))
        call = channel.stream_stream(f"/{SERVICE}/{METHOD}")(endless, timeout=120)
        rest = pool.submit(list, call)
        requests = dict.fromkeys("abc", Packet(Payload(), b"1"))
        with closing(network.server.exchange(requests, Phase.ADVERTISE_KEYS, 4 * CHUNK)) as answers:
            assert sorted(site for site, _ in itertools.islice(answers, 2)) == ["b", "c"]
        assert "still on its way at its deadline" in rest.exception().details()
        over.set()
        wait_until(lambda: network.server.spool.used == 0)


def test_a_site_that_never_reads_keeps_no_old_model_in_memory(tmp_path, request):
    gc.disable()  # a full collection is rare in a process that has imported torch
    request.addfinalizer(gc.enable)
    over = threading.Event()
    with (
        closing(Network(tmp_path, "a", replace(PATIENT, training=0.5))) as network,
        network.dialer("a").channel() as channel,
    ):
        call = channel.stream_stream(f"/{SERVICE}/{METHOD}")(only_pulses(over))
        next(call)
        model = Packet(Payload(bytes(20 * CHUNK)), b"1")
        held = weakref.ref(model)
        network.start_deadlines_when(lambda: next(filter(None, call)))  # the packet's size
        assert list(network.server.exchange({"a": model}, Phase.ADVERTISE_KEYS, 0)) == []
        del model
        wait_until(lambda: held() is None)
        assert network.server._admission.open_calls["a"] == 1
        over.set()


def test_a_link_too_slow_for_the_deadline_is_a_dropout_and_is_told_why(tmp_path, caplog):
    with (
        closing(Network(tmp_path, "a", replace(PATIENT, training=0.5))) as network,
        closing(Relay(network.address, rate=300_000)) as relay,
    ):
        network.join({"a": echo}, {"a": Route(relay.address)})
        network.start_deadlines_when(lambda: relay.passed > 50_000)
        assert ask(network, b"1", payload=bytes(100 * CHUNK)) == []
        wait_until(lambda: "raise deployment.phase_seconds" in caplog.text)


def chunks_of(packet, rate_at):
    """The chunks that go out on a link whose rate depends on the bytes sent so far."""
    now = sent = 0
    for chunk in itertools.islice(frames.frames_of(packet, lambda: now), 1, None):  # noqa: B023
        now, sent = now + len(chunk) / rate_at(sent), sent + len(chunk)
        yield chunk


def test_chunks_are_large_only_while_the_link_is_fast():
    packet = Packet(Payload(bytes(16 * CHUNK - 5)), b"e")
    assert {len(chunk) for chunk in chunks_of(packet, lambda _: 1e6)} == {SMALL_CHUNK}
    slowing = chunks_of(packet, lambda sent: 1e8 if sent < 10 * CHUNK else 3e4)
    runs = [(size, len(list(run))) for size, run in itertools.groupby(map(len, slowing))]
    assert runs == [(SMALL_CHUNK, 128), (CHUNK, 7), (SMALL_CHUNK, 160)]


@given(
    st.integers(0, 200).map(lambda chunks: chunks * SMALL_CHUNK),
    st.integers(-8, 8),
    st.sampled_from([1, 3, SMALL_CHUNK, 3 * SMALL_CHUNK + 1]),
    st.sampled_from([1e3, 1e9]),
)
def test_the_chunks_of_any_packet_are_accepted_and_make_it_up(whole, more, envelope, rate):
    random = np.random.default_rng(0)
    packet = Packet(Payload(random.bytes(max(whole + more, 0))), random.bytes(envelope))
    wire = bytearray()
    for chunk in chunks_of(packet, lambda _: rate):
        wire += frames.checked_chunk(chunk, packet.size - len(wire))
    assert wire == bytes(packet)
