"""The coordinator's end of one stream: frames each way, pulses, and the end of a dead link."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from itertools import count

import grpc

from secure_fed.transport.rpc.admission import Context
from secure_fed.transport.rpc.frames import PULSE, SILENT_BEATS, Deadlines

_PULSES_BETWEEN_PAUSES = 4 * SILENT_BEATS
_OVERDUE_BEATS = 2  # so at least one whole beat, in which a short late answer gets through


class HungUpError(Exception):
    """The site closed the stream, or opened another in its place."""


class OverdueError(Exception):
    """A packet was still on its way when nobody was waiting for it any more."""


async def read_frame(context: Context) -> bytes:
    """Return the call's next message, or raise `HungUpError` if there will be none."""
    frame = await context.read()
    if not isinstance(frame, bytes):
        raise HungUpError
    return frame


async def _first_to_end(*jobs: Coroutine[None, None, None]) -> asyncio.Task[None]:
    """Return the first job to end, and drop the others, whose tracebacks may hold a model."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    first = next(task for task in tasks if task in done)
    if first.cancelled():
        raise HungUpError
    return first


class Stream:
    """One site's stream. `read` and `write` have no time limits, but `run` ends a stalled one."""

    def __init__(self, context: Context, deadlines: Deadlines) -> None:
        self._context, self._beat = context, deadlines.beat
        self._inbox: asyncio.Queue[bytes] = asyncio.Queue(1)
        self._writing = asyncio.Lock()
        self._silent_beats: int | None = None  # None while it is we who are not listening
        self._overdue_beats = 0
        self._wanted: Callable[[], bool] | None = None

    async def run(self, work: Coroutine[None, None, None]) -> None:
        """Do `work` for as long as the link lives. Raises `TimeoutError` if it falls silent."""
        (await _first_to_end(work, self._listen(), self._pulse(), self._watch())).result()

    async def read(self) -> bytes:
        """Return the next frame that is not a pulse."""
        return await self._inbox.get()

    async def write(self, frame: bytes) -> None:
        """Send a frame, and wait until flow control has let it go."""
        try:
            async with self._writing:
                await self._context.write(frame)
        except grpc.aio.BaseError:
            raise HungUpError from None

    @contextmanager
    def transfer(self, wanted: Callable[[], bool]) -> Iterator[None]:
        """Mark a packet's transfer, so that `run` raises `OverdueError` if it is not `wanted`."""
        self._wanted, self._overdue_beats = wanted, 0
        try:
            yield
        finally:
            self._wanted = None

    async def _listen(self) -> None:
        pulses = count(1)
        while True:
            self._silent_beats = 0
            frame = await read_frame(self._context)
            self._silent_beats = None
            if frame != PULSE:
                await self._inbox.put(frame)
            elif next(pulses) % _PULSES_BETWEEN_PAUSES == 0:
                await asyncio.sleep(min(self._beat, 0.1))  # a flood of them must not keep us busy

    async def _pulse(self) -> None:
        while True:
            await asyncio.sleep(self._beat)
            await self.write(PULSE)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(self._beat)
            if self._silent_beats is not None:
                self._silent_beats += 1
                if self._silent_beats >= SILENT_BEATS:
                    raise TimeoutError
            if self._wanted and not self._wanted():
                self._overdue_beats += 1
                if self._overdue_beats >= _OVERDUE_BEATS:
                    raise OverdueError
