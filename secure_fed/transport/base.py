"""The interface between the parties and whatever carries their bytes."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Protocol

from secure_fed.protocols.messages import Cause, Phase
from secure_fed.protocols.wire import Packet, Payload

Handler = Callable[[Packet], Packet | None]


class SitesGoneError(Exception):
    """The run cannot go on without `sites`, which will not come back."""

    def __init__(self, cause: Cause, sites: Iterable[str]) -> None:
        self.cause, self.sites = cause, tuple(sites)
        super().__init__(", ".join(self.sites))


class Transport(Protocol):
    """Carries requests from the coordinator and answers back. It verifies nothing."""

    def gather(self, sites: int, among: Collection[str] | None = None) -> None:
        """Wait until this many sites can be reached, or raise `SitesGoneError`."""

    def processes(self) -> Mapping[str, str | None]:
        """Map each site that may answer to its process's id, or to None while it reconnects."""

    def exchange(
        self, requests: Mapping[str, Packet], phase: Phase | None, payload_limit: int
    ) -> Iterator[tuple[str, Packet]]:
        """Send each site its request, and yield answers one by one until all are in or overdue.

        `phase` sets the deadline. It is the first phase for any request that begins a step, and
        None at the end of the run. Late answers to earlier requests may be yielded too.
        """


class MemoryTransport:
    """Calls each site in turn. A handler that returns None is a silent site."""

    def __init__(self, handlers: Mapping[str, Handler]) -> None:
        self._handlers = handlers

    def gather(self, sites: int, among: Collection[str] | None = None) -> None:
        pass  # they are all here

    def processes(self) -> Mapping[str, str | None]:
        return dict.fromkeys(self._handlers, "this one")

    def exchange(
        self, requests: Mapping[str, Packet], phase: Phase | None, payload_limit: int
    ) -> Iterator[tuple[str, Packet]]:
        for site, request in requests.items():
            answer = self._handlers[site](carried(request))
            if answer is not None:
                yield site, carried(answer)


def carried(packet: Packet) -> Packet:
    """Copy a packet without its cached hash, so that the receiver hashes it as on a network."""
    return Packet(Payload(packet.payload.data.toreadonly()), packet.envelope)
