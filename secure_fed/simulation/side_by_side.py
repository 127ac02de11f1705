"""Let simulated sites train at the same time, in threads."""

import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

from secure_fed.protocols.messages import Phase
from secure_fed.protocols.wire import Packet
from secure_fed.transport.base import Handler, MemoryTransport, carried


class _SideBySide(MemoryTransport):
    def __init__(self, handlers: Mapping[str, Handler], pool: ThreadPoolExecutor) -> None:
        super().__init__(handlers)
        self._pool = pool

    def exchange(
        self, requests: Mapping[str, Packet], phase: Phase | None, payload_limit: int
    ) -> Iterator[tuple[str, Packet]]:
        if phase is not Phase.ADVERTISE_KEYS:  # sites compute only for a step's first answer
            yield from super().exchange(requests, phase, payload_limit)
            return
        answers = self._pool.map(lambda s: self._handlers[s](carried(requests[s])), requests)
        for site, answer in zip(requests, answers, strict=True):
            if answer is not None:
                yield site, carried(answer)


@contextmanager
def side_by_side(
    handlers: Mapping[str, Handler], workers: int | None, abandon: threading.Event
) -> Iterator[MemoryTransport]:
    """Yield a transport on which the sites compute in up to `workers` threads.

    It sets `abandon` on the way out, so that training ends at once. A site's share of the cores
    does not depend on `workers`, and so neither does its result.
    """
    cores = torch.get_num_threads()
    share = max(1, cores // len(handlers))

    def take_share() -> None:
        torch.get_num_threads()  # torch sets a thread's count at its first use, and only then
        torch.set_num_threads(share)

    pool = ThreadPoolExecutor(workers or cores, "site", take_share)
    try:
        yield _SideBySide(handlers, pool)
    finally:
        abandon.set()
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)
