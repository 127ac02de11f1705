"""The standing coordinator's one port: mutual TLS for the whole consortium, and several runs.

It answers the calls of nodes and analysts itself. A site's stream for a run is passed on, frame by
frame, to the process of that run, over a Unix socket that only this user can reach. That process
checks the site's card against its own study again, and applies all its usual limits.
"""

import asyncio
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import grpc
import msgspec
from grpc import StatusCode

from secure_fed.errors import InputError
from secure_fed.protocols.errors import ViolationError
from secure_fed.protocols.identity import Card, Identity
from secure_fed.transport.rpc import frames
from secure_fed.transport.rpc.admission import CALLER, Admission, Context
from secure_fed.transport.rpc.frames import (
    CALL,
    METHOD,
    SERVICE,
    STANDING,
    Deadlines,
    Hello,
    Welcome,
)
from secure_fed.transport.rpc.health import health_handler
from secure_fed.transport.rpc.server import ListenError, server_options
from secure_fed.transport.rpc.stream import HungUpError, read_frame


@dataclass(frozen=True)
class RunSocket:
    """Where a run's process listens, or soon will, and its study's deadlines."""

    path: Path
    deadlines: Deadlines


class Switchboard(Protocol):
    """Decides what the hub does. Its methods may block, and raise `InputError` to refuse."""

    def answer(self, caller: str, frame: bytes, *, may_wait: bool) -> Iterable[bytes] | None:
        """Return the frames of the reply or, if it `may_wait`, None to be asked again later."""

    def route(self, caller: str, hello: Hello) -> RunSocket | Welcome:
        """Return the run to pass a stream on to, or its `Welcome` if it is over for this site."""


class Hub:
    """A gRPC server on its own thread."""

    def __init__(self, identity: Identity, cards: Mapping[str, Card], board: Switchboard) -> None:
        self._identity, self._cards, self._board = identity, cards, board
        self._admission = Admission(cards)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._change = asyncio.Event()
        self._server: grpc.aio.Server | None = None
        self._reporter: asyncio.Task[None] | None = None

    def listen(self, address: str) -> int:
        """Start serving on `address`, and return the port. Raises `ListenError`."""
        self._thread.start()
        return asyncio.run_coroutine_threadsafe(self._start(address), self._loop).result()

    def refresh(self, cards: Mapping[str, Card]) -> None:
        """Admit these cards from now on, and have every waiting call asked again."""

        def wake() -> None:
            if cards is not self._cards:
                self._cards = cards
                self._admission.pin(cards)
                self._admission.handshakes.trust(_bundle(cards))
            self._change.set()
            self._change = asyncio.Event()

        self._loop.call_soon_threadsafe(wake)

    def close(self) -> None:
        """Stop serving."""
        if self._thread.is_alive():
            asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()

    async def _start(self, address: str) -> int:
        handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            METHOD: grpc.stream_stream_rpc_method_handler(self._connect),
            CALL: grpc.stream_stream_rpc_method_handler(self._call),
        }
        options = dict(server_options(STANDING, len(self._cards))) | {
            "grpc.http2.min_ping_interval_without_data_ms": 250,  # a study may ping each second
            "grpc.max_receive_message_length": 2 * frames.CHUNK,
        }
        server = grpc.aio.server(
            handlers=[
                grpc.method_handlers_generic_handler(SERVICE, handlers),
                await health_handler(self._admission, STANDING.silence),
            ],
            options=list(options.items()),
        )
        handshakes, own = self._admission.handshakes, self._identity
        credentials = handshakes.credentials(own.tls_key, own.card.pem, _bundle(self._cards))
        try:
            port = server.add_secure_port(address, credentials)
        except RuntimeError:
            raise ListenError(address) from None
        await server.start()
        self._server = server
        self._reporter = asyncio.create_task(handshakes.report(STANDING.silence))
        return port

    async def _stop(self) -> None:
        if self._reporter:
            self._reporter.cancel()
        if self._server:
            await self._server.stop(None)
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=2)

    async def _first_frame(self, context: Context) -> tuple[str, bytes]:
        name = await self._admission.admit(context)
        with suppress(TimeoutError, HungUpError):
            async with asyncio.timeout(STANDING.silence):
                return name, await read_frame(context)
        reason = "its request is missing, or is over 2 MiB"
        await self._admission.refuse(context, name, StatusCode.INVALID_ARGUMENT, reason)

    async def _call(self, _: object, context: Context) -> None:
        name, frame = await self._first_frame(context)
        last = self._loop.time() + STANDING.keepalive
        try:
            while True:
                change, may_wait = self._change, self._loop.time() < last
                reply = await asyncio.to_thread(self._board.answer, name, frame, may_wait=may_wait)
                if reply is not None:
                    break
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(last):
                        await change.wait()
            rest = iter(reply)
            while (part := await asyncio.to_thread(next, rest, None)) is not None:
                async with asyncio.timeout(STANDING.phase):
                    await context.write(part)
            return
        except InputError as error:
            refusal = StatusCode.FAILED_PRECONDITION, ". ".join(error.problems)[:1000]
        except (TimeoutError, grpc.aio.BaseError):
            refusal = StatusCode.ABORTED, "it did not read the reply"
        except OSError as error:
            refusal = StatusCode.ABORTED, f"the coordinator's disk failed: {error.strerror}"
        await self._admission.refuse(context, name, *refusal)

    async def _connect(self, _: object, context: Context) -> None:
        name, first = await self._first_frame(context)
        try:
            way = await asyncio.to_thread(self._board.route, name, frames.parse(first, Hello))
        except (InputError, ViolationError) as error:
            await self._admission.refuse(context, name, StatusCode.ABORTED, str(error))
        if isinstance(way, Welcome):
            await context.write(msgspec.msgpack.encode(way))
        elif refusal := await _relay(context, self._cards[name], first, way):
            await context.abort(*refusal)


def _bundle(cards: Mapping[str, Card]) -> bytes:
    return b"".join(card.pem for card in cards.values())


async def _relay(
    context: Context, caller: Card, first: bytes, run: RunSocket
) -> tuple[StatusCode, str] | None:
    """Pass a stream on until it ends, and return the status to end it with, unless that is OK."""
    options = [
        *run.deadlines.grpc_options(),
        ("grpc.enable_http_proxy", 0),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 100),
    ]
    # Not UNAVAILABLE, which a site takes for a fault of the route or of its certificate.
    absent = StatusCode.ABORTED, "the process of this run is starting, or has just stopped"
    async with grpc.aio.insecure_channel(f"unix:{run.path}", options) as channel:
        try:
            async with asyncio.timeout(run.deadlines.silence / 2):
                await channel.channel_ready()
        except TimeoutError:
            return absent
        method: grpc.aio.StreamStreamMultiCallable[bytes, bytes]
        method = channel.stream_stream(f"/{SERVICE}/{METHOD}")
        call = method(metadata=[(CALLER, caller.der)])

        async def upward() -> None:
            with suppress(TimeoutError, HungUpError):
                frame = first
                while True:
                    with suppress(grpc.RpcError, asyncio.InvalidStateError):  # `downward` says why
                        await call.write(frame)
                    async with asyncio.timeout(2 * run.deadlines.silence):  # a live site pulses
                        frame = await read_frame(context)

        async def downward() -> tuple[StatusCode, str] | None:
            try:
                while isinstance(frame := await call.read(), bytes):
                    await context.write(frame)
            except grpc.aio.AioRpcError as error:
                if error.code() in (StatusCode.UNAVAILABLE, StatusCode.CANCELLED):
                    return absent
                return error.code(), error.details() or ""
            except grpc.aio.BaseError:
                return absent
            return None

        up, down = asyncio.create_task(upward()), asyncio.create_task(downward())
        try:
            await asyncio.wait((up, down), return_when=asyncio.FIRST_COMPLETED)
            return down.result() if down.done() and not down.cancelled() else absent
        finally:
            up.cancel()
            down.cancel()
            call.cancel()
            await asyncio.gather(up, down, return_exceptions=True)
