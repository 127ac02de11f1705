"""Each bad caller is refused with a reason, and the sum goes on for the others."""

import itertools
import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import grpc
import msgspec
import pytest
from grpc import ChannelConnectivity
from hypothesis import given
from hypothesis import strategies as st

from secure_fed.protocols.errors import ViolationError
from secure_fed.protocols.identity import TLS_NAME, Identity
from secure_fed.protocols.messages import COORDINATOR, WIRE_VERSION, Keys
from secure_fed.protocols.wire import Outgoing, Signer, decode
from secure_fed.transport.rpc import frames
from secure_fed.transport.rpc.admission import CALLS_AT_ONCE, OPEN_CALLS
from secure_fed.transport.rpc.dialer import Dialer, RefusedError
from secure_fed.transport.rpc.frames import CHUNK, METHOD, SERVICE, Hello
from secure_fed.transport.rpc.route import Route
from tests.transport.network import DEADLINES, STUDY, Network, local_sum, wait_until

HELLO = msgspec.msgpack.encode(Hello(WIRE_VERSION, STUDY, "raw"))
PATH = f"/{SERVICE}/{METHOD}"
HEALTH = "/grpc.health.v1.Health"


@pytest.fixture
def busy(tmp_path):
    """A network in which a, b and c wait to do a sum. It must still work after the test."""
    expired = Identity.generate("e", 1, datetime.now(UTC) - timedelta(days=5))
    local = local_sum(10, "abcde")
    deadlines = replace(DEADLINES, reconnect=0.1)
    with closing(Network(tmp_path, "abcde", deadlines, identities={"e": expired})) as network:
        network.join({name: local.handlers[name] for name in "abc"})
        network.local = local
        yield network
        if network.local:
            assert local.run(network.server).survivors == tuple("abc")


def serve(dialer):
    dialer.serve(lambda welcome: pytest.fail("it was let in"), 0, lambda: 30)


def test_no_certificate(busy):
    credentials = grpc.ssl_channel_credentials(busy.cards[COORDINATOR].pem)
    options = [("grpc.ssl_target_name_override", TLS_NAME), ("grpc.enable_http_proxy", 0)]
    with grpc.secure_channel(str(busy.address), credentials, options) as channel:
        with pytest.raises(grpc.RpcError) as caught:
            next(channel.stream_stream(PATH)(iter([HELLO]), timeout=10))
        assert caught.value.code() is grpc.StatusCode.UNAVAILABLE


@pytest.mark.parametrize("who", [Identity.generate("d", 1), "e"], ids=["unknown", "expired"])
def test_a_certificate_that_is_unknown_or_expired(busy, who):
    with pytest.raises(RefusedError, match="does not accept this certificate"):
        serve(busy.dialer(who))


def test_a_coordinator_that_is_not_the_pinned_one(busy):
    other = Identity.generate(COORDINATOR, 1).card
    with pytest.raises(RefusedError, match=f"the study pins {other.fingerprint}"):
        serve(Dialer(busy.identities["d"], other, Route(busy.address), STUDY, DEADLINES))


def test_another_study(busy, caplog):
    with pytest.raises(RefusedError, match="use the same study file"):
        serve(busy.dialer("d", study="cd" * 32))
    assert "refused d: its study's digest" in caplog.text


def test_a_second_process_with_the_same_identity(busy):
    with pytest.raises(RefusedError, match="another process is connected"):
        serve(busy.dialer("a"))


def test_one_site_speaking_as_another(busy):
    answers = []

    def as_a(request):
        signer = Signer(busy.local._context, "a", busy.local._keys["a"])
        position = decode(request.envelope)[1].position
        answers.append(signer.sign(position, COORDINATOR, Outgoing(Keys(bytes(range(96))))))
        return answers[-1]

    busy.join({"d": as_a})
    assert busy.local.run(busy.server).survivors == tuple("abc")
    assert len(answers) == 1
    busy.local = None


@pytest.mark.parametrize(
    ("first", "reason"),
    [
        (msgspec.msgpack.encode({"version": 99, "news": 1}), "wire version 99"),
        (b"\xc1", "not a Hello"),
        (bytes(CHUNK + 1), "larger than max|ABORTED"),
    ],
    ids=["version", "malformed", "oversized"],
)
def test_a_bad_first_frame(busy, first, reason):
    with busy.dialer("d").channel() as channel, pytest.raises(grpc.RpcError, match=reason):
        next(channel.stream_stream(PATH)(iter([first]), timeout=10))


def sized(size):
    return size.to_bytes(8, "big")


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        ([sized(2**40)], "over this step's limit"),
        ([b"\x01"], "does not begin with its size"),
        ([sized(4), b"\xff" * 4], "no envelope"),
        (itertools.chain([sized(2 * CHUNK)], itertools.repeat(b"crumb")), "does not fit"),
        (itertools.chain([sized(CHUNK + 1)], itertools.repeat(bytes(CHUNK))), "does not fit"),
        ([sized(2 * CHUNK), bytes(CHUNK)], "stood still"),
    ],
    ids=["oversized", "no size", "malformed", "crumbs", "never-ending", "stalled"],
)
def test_a_bad_answer(busy, answer, reason):
    over = threading.Event()

    def sent():
        yield HELLO
        yield from answer
        over.wait()

    with busy.dialer("d").channel() as channel, ThreadPoolExecutor() as pool:
        call = channel.stream_stream(PATH)(sent(), timeout=30)
        next(call)
        rest = pool.submit(list, call)
        total = busy.local.run(busy.server)
        over.set()
        assert reason in rest.exception().details()
    assert total.survivors == tuple("abc")
    busy.local = None


def test_a_flood_of_requests(busy, caplog, monkeypatch):
    monkeypatch.setattr(
        "secure_fed.transport.rpc.admission.time", SimpleNamespace(monotonic=lambda: 1e12)
    )
    codes = []
    with busy.dialer("d").channel() as channel:
        for _ in range(4 * CALLS_AT_ONCE):
            call = channel.stream_stream(PATH)(iter([b"\xc1"]), timeout=10)
            codes.append(call.exception().code())
    assert codes.count(grpc.StatusCode.RESOURCE_EXHAUSTED) == 3 * CALLS_AT_ONCE
    assert len(caplog.records) == 2
    busy.dialer("a").probe()


def nothing_until(over):
    over.wait()
    yield from ()


@pytest.mark.parametrize("path", [PATH, *(f"{HEALTH}/{name}" for name in ("Check", "Watch"))])
def test_calls_that_are_left_open_are_capped_for_that_site_alone(tmp_path, path):
    over, deadlines = threading.Event(), replace(DEADLINES, keepalive=600)
    with closing(Network(tmp_path, "ab", deadlines)) as network:
        open_calls = network.server._admission.open_calls
        with ExitStack() as stack:
            stack.callback(over.set)
            channels = [
                stack.enter_context(network.dialer("a").channel()) for _ in range(OPEN_CALLS)
            ]
            calls = [channel.stream_stream(path)(nothing_until(over)) for channel in channels]
            wait_until(lambda: open_calls["a"] == len(calls))
            with pytest.raises(RefusedError, match="calls open"):
                network.dialer("a").probe()
            network.dialer("b").probe()
        wait_until(lambda: open_calls["a"] == 0)
        network.dialer("a").probe()


def test_a_connection_with_no_call_is_closed(tmp_path):
    states = []
    with closing(Network(tmp_path, "a")) as network, network.dialer("a").channel() as channel:
        channel.subscribe(states.append, try_to_connect=True)
        wait_until(lambda: states[-2:] == [ChannelConnectivity.READY, ChannelConnectivity.IDLE])
        channel.unsubscribe(states.append)


def test_connections_leave_the_coordinator_some_descriptors(tmp_path, monkeypatch):
    monkeypatch.setattr("resource.getrlimit", lambda _: (8, 8))
    deadlines = replace(DEADLINES, keepalive=600)
    with closing(Network(tmp_path, "a", deadlines)) as network, ExitStack() as stack:
        address = network.address.host, network.address.port
        links = [stack.enter_context(socket.create_connection(address)) for _ in range(8)]
        wait_until(lambda: len(select.select(links, [], [], 0)[0]) == 4)  # closed by the server
        assert len(select.select(links, [], [], 0.2)[0]) == 4


def test_a_site_that_comes_and_goes_does_not_fill_the_log(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("secure_fed.transport.rpc.service._LINES_AT_ONCE", 4)
    monkeypatch.setattr("secure_fed.transport.rpc.service._LINES_A_SECOND", 0)
    caplog.set_level("INFO", "secure_fed")
    over = threading.Event()
    with closing(Network(tmp_path, "a")) as network, network.dialer("a").channel() as channel:
        for _ in range(10):
            call = channel.stream_stream(PATH)(itertools.chain([HELLO], nothing_until(over)))
            next(call)
            call.cancel()
        over.set()
    assert len(caplog.records) == 4


@given(
    st.binary(max_size=64)
    | st.dictionaries(st.sampled_from(["version", "study"]), st.text()).map(msgspec.msgpack.encode)
)
def test_noise_is_never_a_hello(noise):
    with pytest.raises(ViolationError):
        frames.parse(noise, Hello)
