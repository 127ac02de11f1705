"""Room on disk for uploads that have arrived and are not yet folded into the sum."""

import asyncio
import mmap
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from protocols.rpc.frames import CHUNK
from protocols.wire import Buffer


class Spool:
    """Used on the server's event loop only. Its files have no names, so a crash leaves none."""

    def __init__(self, folder: Path, capacity: int) -> None:
        self._folder, self._capacity = folder, capacity
        self._freed = asyncio.Event()
        self.used = self.peak = 0

    async def store(self, size: int, chunks: AsyncIterator[bytes]) -> Buffer:
        """Read nothing until there is room. The caller must `release` the size afterwards.

        A packet larger than the whole spool waits until it can have the spool to itself.
        """
        if size <= CHUNK:
            return b"".join([chunk async for chunk in chunks])
        while self.used and self.used + size > self._capacity:
            self._freed.clear()
            await self._freed.wait()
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
            self.used -= size
            self._freed.set()
