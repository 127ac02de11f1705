"""The standing coordinator's one port passes each stream to its own run, and to no other."""

import os
import tempfile
import threading
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from secure_fed.errors import LinkError
from secure_fed.protocols.identity import Identity
from secure_fed.protocols.messages import COORDINATOR, Phase
from secure_fed.protocols.wire import Packet, Payload
from secure_fed.transport.rpc.caller import Caller
from secure_fed.transport.rpc.dialer import Dialer, RefusedError
from secure_fed.transport.rpc.frames import Welcome
from secure_fed.transport.rpc.hub import Hub, RunSocket
from secure_fed.transport.rpc.route import Address, Route
from secure_fed.transport.rpc.server import GrpcServer
from tests.transport.network import DEADLINES, STUDY, echo


def test_each_stream_reaches_its_own_run_and_strangers_reach_nothing(tmp_path):
    parties = {name: Identity.generate(name, 1) for name in (COORDINATOR, "a", "b")}
    cards, centre = {name: each.card for name, each in parties.items()}, parties[COORDINATOR]
    runs, servers = {"a": "a" * 32, "b": "b" * 32}, {}
    with ExitStack() as stack:
        sockets = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        board = SimpleNamespace(
            route=lambda caller, hello: RunSocket(sockets / hello.run, DEADLINES),
            answer=lambda caller, frame, may_wait: [caller.encode()],
        )
        hub = stack.enter_context(closing(Hub(centre, cards, board)))
        route = Route(Address("127.0.0.1", hub.listen("127.0.0.1:0")))
        for site, run in runs.items():
            own = {name: cards[name] for name in (COORDINATOR, site)}
            given = centre, own, STUDY, Welcome(run, "1"), DEADLINES, tmp_path, 2**30
            servers[site] = stack.enter_context(closing(GrpcServer(*given, behind_hub=True)))
            servers[site].listen(str(sockets / run))

        def dialer(site, run):
            return Dialer(parties[site], centre.card, route, STUDY, DEADLINES, run)

        with pytest.raises(RefusedError, match="not pinned in the study"):
            dialer("b", runs["a"]).probe()
        with pytest.raises(LinkError, match="does not accept this card"):
            Caller(Identity.generate("a", 1), [centre.card], route).ask(b"?")
        assert Caller(parties["b"], [centre.card], route).ask(b"?") == b"b"
        for site, server in servers.items():
            given = lambda _: echo, 2**30, lambda: 60
            thread = threading.Thread(
                target=dialer(site, runs[site]).serve, args=given, daemon=True
            )
            thread.start()
            payload = os.urandom(12 * 2**20)
            server.gather(1)
            requests = {site: Packet(Payload(payload), b"x")}
            answers = server.exchange(requests, Phase.MASKED_INPUT, len(payload))
            assert [bytes(packet.payload.data) == payload for _, packet in answers] == [True]
            server.dismiss([site])
            thread.join(60)
            assert not thread.is_alive()
