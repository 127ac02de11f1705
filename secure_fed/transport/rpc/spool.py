"""Room on disk for uploads that have arrived and are not yet added to the sum."""

import asyncio
import mmap
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from secure_fed.protocols.wire import Buffer
from secure_fed.transport.rpc.frames import CHUNK

_LEAST_UPLOADS = 2


class Spool:
    """Holds large uploads in unnamed files, which a crash cannot leave. It is not thread-safe."""

    def __init__(self, folder: Path, capacity: int) -> None:
        self._folder, self._capacity = folder, capacity
        self._freed = asyncio.Event()
        self.used = self.peak = self._uploads = 0

    async def store(self, size: int, chunks: AsyncIterator[bytes]) -> Buffer:
        """Wait for room, then read and return a packet. The caller must `release` its size later.

        There is always room for two, whatever their size, so that one slow site holds up no other.
        """
        if size <= CHUNK:
            return b"".join([chunk async for chunk in chunks])
        while self._uploads >= _LEAST_UPLOADS and self.used + size > self._capacity:
            self._freed.clear()
            await self._freed.wait()
        self._uploads += 1
        self.used += size
        self.peak = max(self.peak, self.used)
        try:
            with tempfile.TemporaryFile(dir=self._folder) as file:
                async for chunk in chunks:
                    file.write(chunk)
                file.flush()
                # Mapped, not read: it takes memory only once its turn comes.
                return memoryview(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ))
        except BaseException:
            self.release(size)
            raise

    def release(self, size: int) -> None:
        if size > CHUNK:
            self._uploads -= 1
            self.used -= size
            self._freed.set()
