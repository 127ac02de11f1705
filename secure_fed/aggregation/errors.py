"""What can go wrong in a sum. Each error names the party that it concerns."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from secure_fed.errors import SecureFedError
from secure_fed.protocols.errors import Code, ViolationError

SERVER = "the server"


class AggregationError(SecureFedError):
    """The base class of the errors of a sum.

    Attributes:
        party: The name of the client that the error concerns, or "the server".
    """

    def __init__(self, party: str, text: str) -> None:
        super().__init__(party, text)
        self.party = party

    def __str__(self) -> str:
        return f"{self.party}: {self.args[1]}"


class ProtocolError(AggregationError):
    """A message from `party` is cut, too long, forged, or against the protocol. It was not used."""


class MissingKeysError(ProtocolError):
    """The client holds no keys for this sum, as after a restart. Nothing was sent."""


class ReplayError(ProtocolError):
    """A message is repeated or out of order, or a sum's number is used again."""


class TotalError(ProtocolError):
    """A result is not the sum of the clients' uploads, or cannot be shown to be. Do not use it."""


class ShapeError(AggregationError, ValueError):
    """A client's arrays do not have the sum's names and shapes. Nothing was sent."""


class BoundError(AggregationError, ValueError):
    """A client's value or weight is past its bound, or is not finite. Nothing was sent."""


class RefusalLimitError(AggregationError):
    """A client has failed to upload as often as it may in this run. Nothing was sent."""


class StaleStateError(AggregationError):
    """A client's state is not the latest that its record knows. Nothing was sent."""


class SumFailedError(AggregationError):
    """The sum cannot be opened.

    If the roster needs every client, `Server.start` can repeat the sum. Otherwise it is spent.

    Attributes:
        dropouts: The reason for which each missing client dropped out, by its name.
    """

    def __init__(self, party: str, text: str, dropouts: Mapping[str, str] | None = None) -> None:
        super().__init__(party, text)
        self.dropouts = dict(dropouts or {})


_ERRORS = {
    Code.REPLAYED: ReplayError,
    Code.OUT_OF_ORDER: ReplayError,
    Code.MISSING_KEYS: MissingKeysError,
    Code.MISSING_SECRET: MissingKeysError,
    Code.BAD_TOTAL: TotalError,
}


@contextmanager
def blaming(party: str) -> Iterator[None]:
    """Turn a violation of the protocol into a public error."""
    try:
        yield
    except ViolationError as violation:
        kind = _ERRORS.get(violation.code, ProtocolError)
        raise kind(party, f"its message is refused: {violation}") from None
