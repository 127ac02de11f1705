"""The coordinator's end of each site's stream. All of this runs on one event loop."""

import asyncio
import logging
import queue
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import msgspec
from grpc import StatusCode

from secure_fed.protocols.errors import ViolationError
from secure_fed.protocols.messages import WIRE_VERSION
from secure_fed.protocols.wire import Packet
from secure_fed.transport.rpc import frames
from secure_fed.transport.rpc.admission import Admission, Allowance, Context
from secure_fed.transport.rpc.frames import Deadlines, Hello, Welcome
from secure_fed.transport.rpc.spool import Spool
from secure_fed.transport.rpc.stream import HungUpError, OverdueError, Stream, read_frame

_LINES_AT_ONCE = 60
_LINES_A_SECOND = 0.1

log = logging.getLogger("secure_fed")


@dataclass(frozen=True, eq=False)
class Request:
    """A packet that awaits one answer, of at most `answer_limit` bytes."""

    packet: Packet
    answer_limit: int


@dataclass
class Arrival:
    """The outcome of a request. `packet` is None if the site broke the framing."""

    site: str
    request: Request
    packet: Packet | None


@dataclass
class Seat:
    """The server's state for one site. Its request outlasts reconnections until it is answered."""

    request: Request | None = None
    dismissed: bool = False
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    holder: "tuple[str, asyncio.Task[None]] | None" = None  # the process, and its stream
    left_at: float = field(default_factory=time.monotonic)


class Leavers(Protocol):
    """The sites that have withdrawn from the run."""

    def __contains__(self, site: object) -> bool: ...

    def accept(self, site: str, envelope: bytes) -> bool:
        """Store a site's notice of withdrawal if it is valid, and return whether it is."""


class Service:
    """Serves each admitted site its seat's request, and puts the answer on `arrivals`."""

    def __init__(
        self,
        seats: Mapping[str, Seat],
        admission: Admission,
        spool: Spool,
        study: str,
        welcome: Welcome,
        deadlines: Deadlines,
        leavers: Leavers | None = None,
    ) -> None:
        self._leavers = leavers
        self._seats, self._admission, self._spool = seats, admission, spool
        self._study, self._welcome, self._deadlines = study, welcome, deadlines
        self._lines = {name: Allowance(_LINES_AT_ONCE, _LINES_A_SECOND) for name in seats}
        # To the coordinator's thread. None only wakes it, to look at the seats again.
        self.arrivals: queue.SimpleQueue[Arrival | OSError | None] = queue.SimpleQueue()

    async def connect(self, _: object, context: Context) -> None:
        name = await self._admission.admit(context)
        # Outside any `except`: a refusal can wait long to be read, and must not keep a traceback.
        if refusal := await self._converse(context, name):
            await self._admission.refuse(context, name, *refusal)

    async def _converse(self, context: Context, name: str) -> tuple[StatusCode, str] | None:
        silence = self._deadlines.silence
        try:
            async with asyncio.timeout(silence):
                hello = frames.parse(await read_frame(context), Hello)
            await self._check(context, name, hello)
            stream = Stream(context, self._deadlines)
            if hello.probe:
                left = bool(hello.withdrawal) and self._withdraw(name, hello.withdrawal)
                welcome = msgspec.structs.replace(self._welcome, withdrawn=left)
                await stream.write(msgspec.msgpack.encode(welcome))
            else:
                await stream.run(self._hold_seat(stream, name, hello.process))
        except ViolationError as violation:
            return StatusCode.INVALID_ARGUMENT, str(violation)
        except TimeoutError:
            return StatusCode.DEADLINE_EXCEEDED, f"its link stood still for {silence:g} s"
        except OverdueError:
            return StatusCode.DEADLINE_EXCEEDED, (
                "a message was still on its way at its deadline; if its link is slow, raise "
                "deployment.phase_seconds and deployment.training_seconds"
            )
        except HungUpError:
            context.set_code(StatusCode.ABORTED)
        except OSError as error:  # our disk, not their fault: the run must stop
            self.arrivals.put(error)
            context.set_code(StatusCode.UNAVAILABLE)
        return None

    def has_left(self, name: str) -> bool:
        return self._leavers is not None and name in self._leavers

    def _withdraw(self, name: str, notice: bytes) -> bool:
        knew = self.has_left(name)
        if self._leavers is None or name not in self._seats:
            return False
        if (accepted := self._leavers.accept(name, notice)) and not knew:
            log.warning("%s has withdrawn", name, extra={"event": "withdrawn", "site": name})
            self.arrivals.put(None)
        return accepted

    async def _check(self, context: Context, name: str, hello: Hello) -> None:
        status, reason = StatusCode.FAILED_PRECONDITION, None
        if hello.version != WIRE_VERSION:
            reason = (
                f"it speaks wire version {hello.version}, and the coordinator {WIRE_VERSION}; "
                f"install secure-fed {self._welcome.release}"
            )
        elif hello.study != self._study:
            reason = (
                f"its study's digest is {hello.study[:16]}, and the coordinator's "
                f"{self._study[:16]}; use the same study file on both sides"
            )
        elif hello.probe:
            return
        elif name not in self._seats:
            status, reason = StatusCode.PERMISSION_DENIED, "it is not a site; use a site's identity"
        elif self.has_left(name):
            status, reason = StatusCode.PERMISSION_DENIED, "it has withdrawn from this run"
        elif (holder := self._seats[name].holder) and holder[0] != hello.process:
            status = StatusCode.ALREADY_EXISTS
            reason = "another process is connected with the same identity; stop one of them"
        if reason:
            await self._admission.refuse(context, name, status, reason)

    async def _hold_seat(self, stream: Stream, name: str, process: str) -> None:
        seat, task = self._seats[name], asyncio.current_task()
        assert task is not None
        if seat.holder:  # this process again: it has noticed a dead link before we did
            seat.holder[1].cancel()
        seat.holder = process, task
        self._announce(name, "connected")
        try:
            await stream.write(msgspec.msgpack.encode(self._welcome))
            while not seat.dismissed:
                if seat.request is None:
                    seat.changed.clear()
                    await seat.changed.wait()
                else:
                    await self._serve(stream, name, seat, seat.request)
        finally:
            if seat.holder == (process, task):
                seat.holder, seat.left_at = None, time.monotonic()
                self._announce(name, "finished" if seat.dismissed else "disconnected")
            del task  # else a cycle through its traceback keeps the request until a full collection

    async def _serve(self, stream: Stream, name: str, seat: Seat, request: Request) -> None:
        def wanted() -> bool:
            return seat.request is request

        with stream.transfer(wanted):
            for frame in frames.frames_of(request.packet):
                await stream.write(frame)
        try:
            # No limit on the wait for an answer to begin: the site is training.
            size = frames.announced_size(await stream.read(), request.answer_limit)
            with stream.transfer(wanted):
                wire = await self._spool.store(size, _chunks(stream, size))
            try:
                packet = Packet.parse(wire)
            except ViolationError:
                self._spool.release(size)
                raise
        except ViolationError:
            self._deliver(seat, Arrival(name, request, None))
            raise
        self._deliver(seat, Arrival(name, request, packet))

    def _deliver(self, seat: Seat, arrival: Arrival) -> None:
        if seat.request is arrival.request:
            seat.request = None
        self.arrivals.put(arrival)

    def _announce(self, name: str, event: str) -> None:
        if not self._lines[name].spend():  # a site that comes and goes must not fill the log
            return
        count = sum(seat.holder is not None for seat in self._seats.values())
        extra = {"event": event, "site": name, "connected": count}
        log.info(
            "%s %s; %d of %d sites are here", name, event, count, len(self._seats), extra=extra
        )
        self.arrivals.put(None)


async def _chunks(stream: Stream, left: int) -> AsyncIterator[bytes]:
    while left:
        chunk = frames.checked_chunk(await stream.read(), left)
        left -= len(chunk)
        yield chunk
