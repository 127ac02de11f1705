"""Each bad caller is refused with a reason, and the sum goes on for the others."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import grpc
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from protocols.errors import ViolationError
from protocols.identity import TLS_NAME, Identity
from protocols.messages import COORDINATOR, WIRE_VERSION, Keys
from protocols.rpc import frames
from protocols.rpc.admission import CALLS_AT_ONCE
from protocols.rpc.dialer import Dialer, RefusedError
from protocols.rpc.frames import CHUNK, METHOD, SERVICE, Hello
from protocols.rpc.route import Route
from protocols.wire import Outgoing, Signer, decode
from tests.deployment.network import DEADLINES, STUDY, Network, local_sum

HELLO = msgspec.msgpack.encode(Hello(WIRE_VERSION, STUDY, "raw"))
PATH = f"/{SERVICE}/{METHOD}"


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


def test_a_flood_of_requests(busy, caplog):
    codes = []
    with busy.dialer("d").channel() as channel:
        for _ in range(4 * CALLS_AT_ONCE):
            call = channel.stream_stream(PATH)(iter([b"\xc1"]), timeout=10)
            codes.append(call.exception().code())
    assert codes.count(grpc.StatusCode.RESOURCE_EXHAUSTED) > CALLS_AT_ONCE
    assert len(caplog.records) == 2
    busy.dialer("a").probe()


@given(
    st.binary(max_size=64)
    | st.dictionaries(st.sampled_from(["version", "study"]), st.text()).map(msgspec.msgpack.encode)
)
def test_noise_is_never_a_hello(noise):
    with pytest.raises(ViolationError):
        frames.parse(noise, Hello)
