"""The real transport within one process, and a relay on loopback that can be slow or fail."""

import base64
import socket
import threading
import time
from contextlib import suppress

import numpy as np

from secure_fed.protocols.fixed_point import Contribution, Layout, Segment
from secure_fed.protocols.identity import Identity
from secure_fed.protocols.messages import COORDINATOR, Phase
from secure_fed.protocols.wire import Packet, Payload
from secure_fed.transport.local import LocalSum
from secure_fed.transport.rpc.dialer import Dialer, UnreachableError
from secure_fed.transport.rpc.frames import Deadlines, Welcome
from secure_fed.transport.rpc.route import Address, Route
from secure_fed.transport.rpc.server import GrpcServer

STUDY = "ab" * 32
DEADLINES = Deadlines(join=30, training=60, phase=60, reconnect=20, keepalive=1)


def local_sum(size, names="abcd", backend="masked"):
    rng, layout = np.random.default_rng(0), Layout([Segment("x", (size,), 1.0)], len(names))
    values = {name: Contribution(layout, {"x": rng.random(size, np.float32)}) for name in names}
    return LocalSum(values, backend, 3, {})


def echo(packet):
    return packet


def ask(network, text, phase=Phase.ADVERTISE_KEYS, payload=b"", limit=0):
    """Sends every site one packet. Returns each answer's site and envelope."""
    requests = dict.fromkeys(network.names, Packet(Payload(payload), text))
    return sorted((site, p.envelope) for site, p in network.server.exchange(requests, phase, limit))


def wait_until(condition):
    """The limit only keeps a failure from hanging the suite."""
    limit = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < limit
        time.sleep(0.02)


class Network:
    def __init__(self, folder, names="abcd", deadlines=DEADLINES, spool=2**30, identities=None):
        made = {name: Identity.generate(name, 1) for name in (COORDINATOR, *names)}
        self.identities, self.names, self.deadlines = made | (identities or {}), names, deadlines
        self.cards = {name: identity.card for name, identity in self.identities.items()}
        self.server = GrpcServer(
            self.identities[COORDINATOR],
            self.cards,
            STUDY,
            Welcome("0" * 32, "1"),
            deadlines,
            folder,
            spool,
        )
        self.address = Address("127.0.0.1", self.server.listen("127.0.0.1:0"))
        self._threads, self._closed = [], False

    def dialer(self, who, route=None, study=STUDY):
        identity = self.identities[who] if isinstance(who, str) else who
        route = route or Route(self.address)
        return Dialer(identity, self.cards[COORDINATOR], route, study, self.deadlines)

    def join(self, handlers, routes=None):
        def serve(name):
            with suppress(UnreachableError):
                dialer = self.dialer(name, (routes or {}).get(name))
                dialer.serve(lambda _: handlers[name], 2**30, lambda: 0 if self._closed else 60)

        for name in handlers:
            self._threads.append(threading.Thread(target=serve, args=(name,), daemon=True))
            self._threads[-1].start()
        self.server.gather(len(self._threads))

    def start_deadlines_when(self, condition):
        """So that a short deadline cannot pass before a busy machine has sent the request."""

        def ticks():
            wait_until(condition)
            yield from GrpcServer._ticks()

        self.server._ticks = ticks

    def close(self):
        self._closed = True
        self.server.dismiss(self.names)
        self.server.close()
        for thread in self._threads:
            thread.join(10)


class Relay:
    """Passes TCP on to `target`, at `rate` bytes a second each way if that is given.

    Once, after `after` bytes `upward` from the site (or else down to it), it has a fault: "cut"
    closes the link, "silent" loses all bytes, and "blocked" takes none, so that buffers fill.
    As a `proxy`, it first takes an HTTP CONNECT, with this `login` if one is given.
    """

    def __init__(
        self, target, fault=None, after=0, *, upward=True, rate=None, proxy=False, login=None
    ):
        self._login = login and b"Proxy-Authorization: Basic " + base64.b64encode(login.encode())
        self._target, self._fault, self.after, self._proxy = target, fault, after, proxy
        self._upward, self._rate, self.passed = upward, rate, 0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = Address(*self._listener.getsockname())
        self.connections, self.failed, self._sockets = 0, False, [self._listener]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                if self._proxy:
                    request = b""
                    while not request.endswith(b"\r\n\r\n"):
                        request += near.recv(1)
                    if self._login and self._login not in request.split(b"\r\n"):
                        near.sendall(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n")
                        near.close()
                        continue
                    near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                far, dead = (
                    socket.create_connection(("127.0.0.1", self._target.port)),
                    threading.Event(),
                )
                self.connections += 1
                self._sockets += [near, far]
                for ends in ((near, far, dead, True), (far, near, dead, False)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, dead, upward):
        with suppress(OSError):
            while data := source.recv(8192 if self._rate else 65_536):
                self.after -= len(data) * (upward == self._upward)
                if self._fault and self.after < 0 and not self.failed:
                    self.failed = True
                    if self._fault == "cut":
                        break
                    dead.set()
                if not dead.is_set():
                    time.sleep(len(data) / self._rate if self._rate else 0)
                    sink.sendall(data)
                    self.passed += len(data)
                elif self._fault == "blocked":
                    return
        if not dead.is_set():  # a silent link does not even pass on a close
            for end in (source, sink):
                with suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)

    def close(self):
        for end in self._sockets:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()
