"""A node's or an analyst's calls to the standing coordinator. Like a site, it only dials out."""

from collections.abc import Iterator, Sequence

import grpc
from grpc import StatusCode

from secure_fed.errors import InputError, LinkError
from secure_fed.protocols.identity import Card, Identity
from secure_fed.text import printable
from secure_fed.transport.rpc.dialer import open_channel
from secure_fed.transport.rpc.frames import CALL, CHUNK, SERVICE, STANDING
from secure_fed.transport.rpc.route import Route, RouteError

_LARGEST_REPLY = 8 * CHUNK
_NETWORK_SECONDS = 10


class InterruptedCallError(Exception):
    """Another thread has called `Caller.interrupt`."""


class Caller:
    """Keeps one connection open. The coordinator must show one of the `pinned` cards."""

    def __init__(self, identity: Identity, pinned: Sequence[Card], route: Route) -> None:
        self._identity, self.pinned, self._route = identity, pinned, route
        self._channel: grpc.Channel | None = None
        self._call: grpc.RpcContext | None = None

    def call(self, frame: bytes, seconds: float = 3 * STANDING.keepalive) -> Iterator[bytes]:
        """Send a request, and yield the frames of its reply.

        Raises:
            InputError: If the coordinator refuses the request.
            LinkError: If the call failed in a way that trying again may mend.
        """
        self._channel = self._channel or open_channel(
            self._identity, self.pinned, self._route, STANDING, _LARGEST_REPLY
        )
        method: grpc.StreamStreamMultiCallable[bytes, bytes]
        method = self._channel.stream_stream(f"/{SERVICE}/{CALL}")
        self._call = call = method(iter([frame]), timeout=seconds)
        try:
            yield from call
        except grpc.RpcError as error:
            if self._call is None:
                raise InterruptedCallError from None
            self.close()  # a new connection owes nothing to this one's backoff
            raise self._explained(error) from None

    def ask(self, frame: bytes) -> bytes:
        """Make a call whose reply is one frame."""
        reply = b""
        for number, reply in enumerate(self.call(frame)):  # noqa: B007
            if number:
                raise InputError("the coordinator's reply is malformed; ask its operator")
        return reply

    def interrupt(self) -> None:
        """End the call that another thread is waiting in."""
        call, self._call = self._call, None
        if call:
            call.cancel()

    def close(self) -> None:
        """Close the connection. The next call opens a new one."""
        if self._channel:
            self._channel.close()
        self._channel = None

    def _explained(self, error: grpc.RpcError) -> InputError | LinkError:
        status, text = error.code(), printable((error.details() or "")[:1000])
        where = self._route.coordinator
        if status is StatusCode.UNIMPLEMENTED:
            return InputError(f"{where} runs only one study; have it run `secure-fed serve`")
        if status in (StatusCode.FAILED_PRECONDITION, StatusCode.UNAUTHENTICATED):
            return InputError(f"the coordinator refused this: {text}")
        if status is not StatusCode.UNAVAILABLE:
            return LinkError(f"the call to {where} failed: {text}")
        try:
            self._route.check(self.pinned[0], _NETWORK_SECONDS)
        except RouteError as fault:
            return LinkError(str(fault).replace("the study pins", "the consortium pins"))
        return LinkError(
            f"{where} ended the connection. If it goes on doing so, it does not accept this card, "
            f"{self._identity.card.fingerprint}; compare the consortium files, and both clocks"
        )
