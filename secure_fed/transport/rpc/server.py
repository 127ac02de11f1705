"""The coordinator's transport: a gRPC server on its own thread, behind blocking calls."""

import asyncio
import queue
import resource
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import grpc

from secure_fed.protocols.identity import Card, Identity
from secure_fed.protocols.messages import COORDINATOR, Phase
from secure_fed.protocols.wire import MAX_ENVELOPE, Packet
from secure_fed.transport.base import SitesGoneError
from secure_fed.transport.rpc.admission import Admission, RelayedAdmission
from secure_fed.transport.rpc.frames import METHOD, SERVICE, Deadlines, Welcome
from secure_fed.transport.rpc.health import health_handler
from secure_fed.transport.rpc.service import Arrival, Leavers, Request, Seat, Service
from secure_fed.transport.rpc.spool import Spool

_POLL = 0.1
_OWN_FILES = 64
_SECONDS_BETWEEN_REMINDERS = 10


class ListenError(Exception):
    """The address, which is this error's text, cannot be bound."""


class TooFewSitesError(Exception):
    """Too few sites joined in time, but they may yet. The text names those that are absent."""


def _most_connections(sites: int) -> int:
    """Limit connections so that descriptors remain for the run's files and spooled uploads."""
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if files == resource.RLIM_INFINITY:
        files = 2**20
    return min(max(files - _OWN_FILES - 2 * sites, files // 2), 2**20)


def server_options(deadlines: Deadlines, parties: int) -> list[tuple[str, int | str]]:
    """Return gRPC's settings for a port to which this many parties connect."""
    silence = round(1000 * deadlines.silence)
    return [
        *deadlines.grpc_options(),
        ("grpc.so_reuseport", 0),  # else a second coordinator would share the port
        ("grpc.max_concurrent_streams", 4),
        ("grpc.server_handshake_timeout_ms", silence),
        ("grpc.max_connection_idle_ms", silence),
        ("grpc.max_allowed_incoming_connections", _most_connections(parties)),
    ]


class GrpcServer:
    """A `Transport` over gRPC. `on_wait` reports a long wait, which `stopping()` may end.

    A server that is `behind_hub` has no TLS of its own, and listens only on a Unix socket.
    """

    def __init__(
        self,
        identity: Identity,
        cards: Mapping[str, Card],
        study: str,
        welcome: Welcome,
        deadlines: Deadlines,
        spool_folder: Path,
        spool_bytes: int,
        on_wait: Callable[[list[str], Phase | None, float], None] = lambda *_: None,
        stopping: Callable[[], bool] = lambda: False,
        leavers: Leavers | None = None,
        *,
        behind_hub: bool = False,
    ) -> None:
        self._behind_hub = behind_hub
        self._identity, self._cards, self._deadlines = identity, cards, deadlines
        self._on_wait, self._stopping = on_wait, stopping
        self._seats = {name: Seat() for name in sorted(cards) if name != COORDINATOR}
        self.spool = Spool(spool_folder, spool_bytes)
        self._admission = RelayedAdmission(cards) if behind_hub else Admission(cards)
        self._service = Service(
            self._seats, self._admission, self.spool, study, welcome, deadlines, leavers
        )
        self._backlog: list[Arrival] = []
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._server: grpc.aio.Server | None = None
        self._reporter: asyncio.Task[None] | None = None
        self._is_gathering = False

    def listen(self, address: str) -> int:
        """Start serving on `address`, and return the port."""
        self._thread.start()
        return asyncio.run_coroutine_threadsafe(self._start(address), self._loop).result()

    async def _start(self, address: str) -> int:
        handler: grpc.RpcMethodHandler[bytes, bytes]
        handler = grpc.stream_stream_rpc_method_handler(self._service.connect)
        server = grpc.aio.server(
            handlers=[
                grpc.method_handlers_generic_handler(SERVICE, {METHOD: handler}),
                await health_handler(self._admission, self._deadlines.silence),
            ],
            options=server_options(self._deadlines, len(self._seats)),
        )
        handshakes = self._admission.handshakes
        pinned = b"".join(card.pem for card in self._cards.values())
        credentials = handshakes.credentials(
            self._identity.tls_key, self._identity.card.pem, pinned
        )
        try:
            if self._behind_hub:
                port = server.add_insecure_port(f"unix:{address}")
            else:
                port = server.add_secure_port(address, credentials)
        except RuntimeError:
            raise ListenError(address) from None
        await server.start()
        self._server = server
        self._reporter = asyncio.create_task(handshakes.report(self._deadlines.silence))
        return port

    def close(self) -> None:
        if self._thread.is_alive():
            asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
        self._loop.close()

    async def _stop(self) -> None:
        if self._reporter:
            self._reporter.cancel()
        if self._server:
            # Dismissed sites get a moment to hear so; the rest will try to reconnect.
            await self._server.stop(2 if any(s.dismissed for s in self._seats.values()) else None)
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=2)

    def absent(self) -> list[str]:
        """List the sites that have not withdrawn, and are not connected."""
        return [name for name in self.remaining() if self._seats[name].holder is None]

    def remaining(self) -> list[str]:
        """List the sites that have not withdrawn."""
        return [name for name in self._seats if not self._service.has_left(name)]

    def connected(self) -> list[str]:
        return [name for name in self.remaining() if self._seats[name].holder]

    def awaited(self) -> list[str]:
        """List the sites that the run is waiting for, to connect or to answer."""
        if self._is_gathering:
            return self.absent()
        return [n for n, seat in self._seats.items() if seat.request and self._may_answer(n)]

    def processes(self) -> dict[str, str | None]:
        holders = {name: seat.holder for name, seat in self._seats.items()}
        return {name: held and held[0] for name, held in holders.items() if self._may_answer(name)}

    def gather(
        self, sites: int, among: Collection[str] | None = None, *, everyone: bool = False
    ) -> None:
        """Wait until this many sites are connected. `everyone` also waits for all the others.

        Raises `SitesGoneError` if too many have withdrawn, or if a minority stays away from a run
        that has begun. If most stay away, the fault may be the coordinator's own network, and it
        raises `TooFewSitesError`.
        """
        self._is_gathering = True
        try:
            self._gather(sites, sorted(self._seats if among is None else among), everyone)
        finally:
            self._is_gathering = False

    def _gather(self, sites: int, among: list[str], everyone: bool) -> None:
        for waited, remind in self._ticks():
            left = [name for name in among if self._service.has_left(name)]
            absent = [name for name in self.absent() if name in among]
            if len(among) - len(left) < sites:
                raise SitesGoneError("withdrawn", left)
            if len(among) - len(left) - len(absent) >= sites and not (everyone and absent):
                return
            if self._stopping():
                raise KeyboardInterrupt
            if waited > self._deadlines.join:
                if not everyone and 2 * len(self.connected()) > len(self._seats):
                    raise SitesGoneError("lost", absent)
                raise TooFewSitesError(", ".join(absent))
            if remind:
                self._on_wait(absent, None, waited)
            if arrival := self._next_arrival():
                self._backlog.append(arrival)

    def exchange(
        self, requests: Mapping[str, Packet], phase: Phase | None, payload_limit: int
    ) -> Iterator[tuple[str, Packet]]:
        limit = payload_limit + MAX_ENVELOPE
        due = {site: Request(packet, limit) for site, packet in requests.items()}
        seconds = self._deadlines.phase
        if phase is Phase.ADVERTISE_KEYS:  # the sites train, and may upload in the same answer
            seconds = self._deadlines.training + (seconds if payload_limit else 0)
        self._loop.call_soon_threadsafe(self._post, dict(due))
        try:
            for waited, remind in self._ticks():
                awaited = [site for site in due if self._may_answer(site)]
                # What has already arrived counts, however long we took to accumulate the others.
                pending = self._backlog or not self._service.arrivals.empty()
                if not due or (not pending and (not awaited or waited > seconds)):
                    return
                if remind and awaited:
                    self._on_wait(awaited, phase, waited)
                arrival = self._backlog.pop(0) if self._backlog else self._next_arrival()
                if arrival is None:
                    continue
                if due.get(arrival.site) is arrival.request:
                    del due[arrival.site]
                if packet := arrival.packet:
                    try:
                        yield arrival.site, packet
                    finally:
                        self._loop.call_soon_threadsafe(self.spool.release, packet.size)
                del arrival, packet
        finally:
            self._loop.call_soon_threadsafe(self._post, dict.fromkeys(due))

    def dismiss(self, sites: Collection[str]) -> None:
        """End these sites' streams cleanly: their ledger heads are on record."""

        def mark() -> None:
            for site in sites:
                self._seats[site].dismissed = True
                self._seats[site].changed.set()

        self._loop.call_soon_threadsafe(mark)

    def _post(self, requests: Mapping[str, Request | None]) -> None:
        for site, request in requests.items():
            self._seats[site].request = request
            self._seats[site].changed.set()

    def _may_answer(self, site: str) -> bool:
        seat = self._seats[site]
        if self._service.has_left(site):
            return False
        return bool(seat.holder) or time.monotonic() - seat.left_at < self._deadlines.reconnect

    def _next_arrival(self) -> Arrival | None:
        with suppress(queue.Empty):
            arrival = self._service.arrivals.get(timeout=_POLL)
            if isinstance(arrival, OSError):
                raise arrival
            return arrival
        return None

    @staticmethod
    def _ticks() -> Iterator[tuple[float, bool]]:
        """Yield the seconds waited so far, and whether a reminder is due, at growing intervals."""
        started, reminder = time.monotonic(), float(_SECONDS_BETWEEN_REMINDERS)
        while True:
            waited = time.monotonic() - started
            remind = waited >= reminder
            if remind:
                reminder = waited + min(waited, 60)
            yield waited, remind
