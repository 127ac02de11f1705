"""The seam between the parties and whatever carries their bytes."""

from collections.abc import Callable, Iterator, Mapping
from typing import Protocol

from protocols.wire import Packet, Payload

Handler = Callable[[Packet], Packet | None]


class Transport(Protocol):
    def exchange(self, requests: Mapping[str, Packet]) -> Iterator[tuple[str, Packet]]:
        """Send each site its request, and yield the answers that come in time, one by one."""


class MemoryTransport:
    """Calls each site in turn. A handler that returns None is a silent site."""

    def __init__(self, handlers: Mapping[str, Handler]) -> None:
        self._handlers = handlers

    def exchange(self, requests: Mapping[str, Packet]) -> Iterator[tuple[str, Packet]]:
        for site, request in requests.items():
            answer = self._handlers[site](_carried(request))
            if answer is not None:
                yield site, _carried(answer)


def _carried(packet: Packet) -> Packet:
    """Only the bytes cross: the receiver hashes and parses them for itself."""
    return Packet(Payload(packet.payload.data.toreadonly()), packet.envelope)
