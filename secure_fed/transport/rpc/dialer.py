"""A site's end of the transport. It only dials out, and dials again when the link fails."""

import logging
import queue
import random
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import grpc
import msgspec
from grpc import StatusCode

from secure_fed.protocols.errors import ViolationError
from secure_fed.protocols.identity import TLS_NAME, Card, Identity
from secure_fed.protocols.messages import WIRE_VERSION
from secure_fed.protocols.wire import Packet
from secure_fed.transport.base import Handler
from secure_fed.transport.rpc import frames
from secure_fed.transport.rpc.frames import PULSE, SILENT_BEATS, Deadlines, Hello, Welcome
from secure_fed.transport.rpc.route import Route, RouteError

_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 10.0
_FINAL = (
    StatusCode.FAILED_PRECONDITION,
    StatusCode.PERMISSION_DENIED,
    StatusCode.UNAUTHENTICATED,
    StatusCode.UNIMPLEMENTED,
)

log = logging.getLogger("secure_fed")


class RefusedError(Exception):
    """The coordinator or the route refuses this site, and trying again would not help."""


class UnreachableError(Exception):
    """The coordinator could not be reached in the time allowed."""


def open_channel(
    identity: Identity,
    pinned: Sequence[Card],
    route: Route,
    deadlines: Deadlines,
    largest_frame: int = frames.CHUNK,
) -> grpc.Channel:
    """Return a channel with mutual TLS to a coordinator that shows one of the `pinned` cards."""
    proxy, headers = route.proxy, route.proxy_headers.items()
    credentials = grpc.ssl_channel_credentials(
        b"".join(card.pem for card in pinned), identity.tls_key, identity.card.pem
    )
    options = [
        *deadlines.grpc_options(),
        ("grpc.max_receive_message_length", largest_frame),
        ("grpc.ssl_target_name_override", TLS_NAME),
        ("grpc.http_proxy", f"http://{proxy}") if proxy else ("grpc.enable_http_proxy", 0),
        # Not in the proxy's address, which gRPC may log.
        *(("grpc.http_connect_headers", f"{name}:{value}") for name, value in headers),
        ("grpc.service_config_disable_resolution", 1),
        ("grpc.use_local_subchannel_pool", 1),  # a new attempt owes nothing to the last
        ("grpc.min_reconnect_backoff_ms", round(1000 * deadlines.silence)),  # to connect
    ]
    target = f"dns:///{route.coordinator}"
    return grpc.secure_channel(target, credentials, list(dict(options).items()))


class Dialer:
    """A site's connection: it dials out to the pinned coordinator, and again if the link breaks."""

    def __init__(
        self,
        identity: Identity,
        coordinator: Card,
        route: Route,
        study: str,
        deadlines: Deadlines,
        run: str = "",
    ) -> None:
        self._identity, self._coordinator, self._route = identity, coordinator, route
        self._deadlines = deadlines
        self._hello = Hello(WIRE_VERSION, study, secrets.token_hex(16), run=run)
        self._last: tuple[bytes, Packet] | None = None  # a request's digest, and our answer
        self._joined, self._rejections, self._ousted_at = False, 0, 0.0
        self.is_linked = False
        self.trouble: str | None = None  # why the last attempt failed, until one succeeds

    def channel(self) -> grpc.Channel:
        return open_channel(self._identity, [self._coordinator], self._route, self._deadlines)

    def probe(self, withdrawal: bytes = b"") -> Welcome:
        """Ask whether we would be let in, without joining. It can carry a notice of withdrawal."""
        try:
            with self._stream(probe=True, withdrawal=withdrawal) as (down, _):
                return frames.parse(next(down, b""), Welcome)
        except grpc.RpcError as error:
            if error.code() is not StatusCode.UNAVAILABLE:
                raise RefusedError(_reason(error)) from None
        except ViolationError as violation:
            raise RefusedError(f"the coordinator broke the protocol: {violation}") from None
        raise RefusedError(
            f"the coordinator does not accept this certificate, {self._identity.card.fingerprint}; "
            "have it enrol this card and send you its study, and check both clocks"
        )

    def serve(
        self, join: Callable[[Welcome], Handler], request_limit: int, patience: Callable[[], float]
    ) -> None:
        """Answer requests until dismissed. `patience()` is how long to go on without a link."""
        linked_at, pause, told = time.monotonic(), _FIRST_PAUSE, ""
        while True:
            welcomed = False
            try:
                with self._stream(probe=False) as (down, up):
                    handler = join(frames.parse(next(down, b""), Welcome))
                    log.info(
                        "connected to %s", self._route.coordinator, extra={"event": "connected"}
                    )
                    welcomed = self._joined = self.is_linked = True
                    self.trouble = None
                    self._rejections, self._ousted_at = 0, 0.0
                    for header in down:
                        self._answer(_read_packet(header, down, request_limit), handler, up)
                        pause = _FIRST_PAUSE
                    return
            except ViolationError as violation:
                raise RefusedError(f"the coordinator broke the protocol: {violation}") from None
            except grpc.RpcError as error:
                self.is_linked = False
                cause = self.trouble = self._explain(error, welcomed=welcomed)
            if welcomed:
                linked_at, told = time.monotonic(), ""
            if time.monotonic() - linked_at > patience():
                raise UnreachableError(cause)
            if cause != told:
                log.warning("%s. Trying again.", told := cause, extra={"event": "disconnected"})
            time.sleep(pause * random.uniform(0.5, 1))  # noqa: S311
            pause = min(2 * pause, _LONGEST_PAUSE, self._deadlines.reconnect / 4)

    def _answer(self, request: Packet, handler: Handler, up: Callable[[Packet], None]) -> None:
        # A request comes again when the link broke before our answer was in. The same bytes go
        # out again, so the site still answers it only once.
        if self._last is None or self._last[0] != request.digest():
            self._last = None
            if answer := handler(request):
                self._last = request.digest(), answer
        if self._last:
            up(self._last[1])

    def _explain(self, error: grpc.RpcError, *, welcomed: bool) -> str:
        """Say why the link failed, or raise `RefusedError` if it will go on failing."""
        status, now = error.code(), time.monotonic()
        if status is StatusCode.ALREADY_EXISTS:
            # The other process may be our own predecessor, whose death has not been noticed yet.
            self._ousted_at = self._ousted_at or now
            if now - self._ousted_at > 2 * self._deadlines.silence:
                raise RefusedError(_reason(error))
        if status in _FINAL:
            raise RefusedError(_reason(error))
        if status not in (StatusCode.UNAVAILABLE, StatusCode.CANCELLED):
            return _reason(error)
        if welcomed:
            return "the link to the coordinator was lost"
        try:
            self._route.check(self._coordinator, self._deadlines.silence)
            self.probe()
        except RouteError as fault:
            if fault.lasting and not self._joined:
                raise RefusedError(str(fault)) from None
            return str(fault)
        except RefusedError as refusal:
            # Once may be a coordinator that stopped between the two checks.
            self._rejections += 1
            if self._rejections >= 3 and not self._joined:
                raise
            return str(refusal)
        return "the coordinator was not ready"

    @contextmanager
    def _stream(
        self, *, probe: bool, withdrawal: bytes = b""
    ) -> Iterator[tuple[Iterator[bytes], Callable[[Packet], None]]]:
        outbox: queue.SimpleQueue[Iterable[bytes] | None] = queue.SimpleQueue()
        hello = msgspec.structs.replace(self._hello, probe=probe, withdrawal=withdrawal)
        outbox.put([msgspec.msgpack.encode(hello)])
        with self.channel() as channel:
            # gRPC takes the next frame only when the last has gone, which is the back-pressure.
            connect: grpc.StreamStreamMultiCallable[bytes, bytes]
            connect = channel.stream_stream(f"/{frames.SERVICE}/{frames.METHOD}")
            call = connect(
                _with_pulses(outbox, self._deadlines.beat),
                timeout=2 * self._deadlines.silence if probe else None,
            )
            listener = _Listener(call, call.cancel)
            if not probe:
                beat = self._deadlines.beat
                threading.Thread(target=listener.watch, args=(beat,), daemon=True).start()
            try:
                yield listener.frames(), lambda packet: outbox.put(frames.frames_of(packet))
            finally:
                listener.closed.set()
                outbox.put(None)


class _Listener:
    """Reads a stream, and cancels it if it falls silent while we are waiting for a frame."""

    def __init__(self, down: Iterator[bytes], cancel: Callable[[], object]) -> None:
        self._down, self._cancel = down, cancel
        self._heard, self._waiting = 0, True
        self.closed = threading.Event()

    def frames(self) -> Iterator[bytes]:
        for frame in self._down:
            self._heard += 1
            if frame != PULSE:
                self._waiting = False
                yield frame
                self._waiting = True

    def watch(self, beat: float) -> None:
        heard, silent_beats = 0, 0
        while not self.closed.wait(beat):
            if heard != self._heard or not self._waiting:
                heard, silent_beats = self._heard, 0
            silent_beats += 1
            if silent_beats >= SILENT_BEATS:
                self._cancel()
                return


def _with_pulses(outbox: queue.SimpleQueue[Iterable[bytes] | None], beat: float) -> Iterator[bytes]:
    """Yield the outgoing frames, and pulses between them, even while the site trains."""
    while True:
        try:
            waiting = outbox.get(timeout=beat)
        except queue.Empty:
            waiting = [PULSE]
        if waiting is None:
            return
        yield from waiting


def _read_packet(header: bytes, down: Iterator[bytes], limit: int) -> Packet:
    size, wire = frames.announced_size(header, limit), bytearray()
    while len(wire) < size:
        wire += frames.checked_chunk(next(down, b""), size - len(wire))
    return Packet.parse(memoryview(wire))


def _reason(error: grpc.RpcError) -> str:
    # The text is the peer's, so it is kept short and to one printable line.
    text = "".join(c if c.isprintable() else " " for c in (error.details() or "")[:300])
    return f"the coordinator refused this party: {text}"
