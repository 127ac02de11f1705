"""Sums over real sockets."""

import threading
import time
from contextlib import closing
from dataclasses import replace

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from secure_fed.protocols.messages import COORDINATOR, Phase
from secure_fed.transport.rpc.frames import CHUNK
from secure_fed.transport.rpc.route import Route
from tests.transport.network import DEADLINES, Network, Relay, ask, echo, local_sum


@pytest.mark.parametrize("size", [1, CHUNK // 4 - 60, CHUNK // 4, 700_000])
@pytest.mark.parametrize("backend", ["masked", "ckks"])
def test_both_transports_give_the_same_bits(tmp_path, size, backend):
    local = local_sum(size, backend=backend)
    with closing(Network(tmp_path)) as network:
        network.join(local.handlers)
        total = local.run(network.server)
    assert total.values["x"].tobytes() == local_sum(size).run().values["x"].tobytes()


def test_the_spool_stays_within_its_cap_and_leaves_no_file(tmp_path):
    local = local_sum(500_000, "abcdef"[:5])
    with closing(Network(tmp_path, "abcde", spool=4_500_000)) as network:
        network.join(local.handlers)
        assert len(local.run(network.server).survivors) == 5
    assert 2_000_000 < network.server.spool.peak <= 4_500_000
    assert network.server.spool.used == 0
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_an_update_of_600_mb_passes_a_smaller_spool(tmp_path):
    size, deadlines = 150_000_000, replace(DEADLINES, keepalive=20, phase=300)
    local = local_sum(size, "abc")
    with closing(Network(tmp_path, "abc", deadlines, spool=10**8)) as network:
        network.join(local.handlers)
        total = local.run(network.server).values["x"]
    rng = np.random.default_rng(0)
    for _ in "abc":
        total -= rng.random(size, np.float32)
    assert max(total.max(), -total.min()) < 1e-8


@pytest.mark.parametrize("fault", ["cut", "silent"])
def test_a_link_that_fails_in_mid_upload_recovers(tmp_path, fault):
    local = local_sum(700_000)
    with (
        closing(Network(tmp_path)) as network,
        closing(Relay(network.address, fault, 1_500_000)) as relay,
    ):
        network.join(local.handlers, {"a": Route(relay.address)})
        total = local.run(network.server)
    assert relay.failed
    assert total.survivors == tuple("abcd")
    np.testing.assert_array_equal(total.values["x"], local_sum(700_000).run().values["x"])


def test_a_long_silence_during_training_keeps_the_link(tmp_path):
    with closing(Network(tmp_path, "a")) as network, closing(Relay(network.address)) as relay:
        network.join({"a": lambda packet: time.sleep(5) or packet}, {"a": Route(relay.address)})
        assert ask(network, b"train") == [("a", b"train")]
        assert relay.connections == 1


def test_a_slow_site_misses_its_deadline_and_is_back_for_the_next_request(tmp_path):
    asked, missed = threading.Event(), threading.Event()

    def slow(packet):
        asked.set()
        missed.wait()
        return packet

    with closing(Network(tmp_path, "a", replace(DEADLINES, training=0.3))) as network:
        network.join({"a": slow})
        network.start_deadlines_when(asked.is_set)
        assert ask(network, b"1") == []
        missed.set()
        assert ask(network, b"2", Phase.SHARE_KEYS) == [("a", b"1"), ("a", b"2")]


def test_an_absent_site_is_not_waited_for_past_the_time_to_reconnect(tmp_path):
    with closing(
        Network(tmp_path, "ab", replace(DEADLINES, reconnect=0.5, training=3600))
    ) as network:
        network.join({"a": echo})
        assert ask(network, b"1") == [("a", b"1")]


def test_only_an_explicit_proxy_is_used(tmp_path, monkeypatch):
    with (
        closing(Network(tmp_path)) as network,
        closing(Relay(network.address, proxy=True)) as proxy,
    ):
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        for name in ("http_proxy", "https_proxy", "grpc_proxy"):
            monkeypatch.setenv(name, f"http://{proxy.address}")
        network.dialer("a").probe()
        assert proxy.connections == 0
        route = Route(network.address, proxy.address)
        route.check(network.cards[COORDINATOR], 5)
        network.dialer("a", route).probe()
        assert proxy.connections == 2


def test_the_standard_health_service_answers(tmp_path):
    with closing(Network(tmp_path)) as network, network.dialer(COORDINATOR).channel() as channel:
        stub, request = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest
        replies = stub.Check(request(), timeout=60), next(stub.Watch(request(), timeout=60))
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            stub.Check(request(service="other"), timeout=60)
    assert {reply.status for reply in replies} == {health_pb2.HealthCheckResponse.SERVING}
