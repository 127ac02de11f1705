"""The server: it gives each client's request as bytes, takes the answers, and opens the sum."""

import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Generic, TypeVar, overload

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from secure_fed.aggregation.errors import SERVER, ReplayError, SumFailedError, blaming
from secure_fed.aggregation.result import Array, Result, ShownTotal, result_of
from secure_fed.aggregation.roster import Roster, SigningKey, join
from secure_fed.aggregation.terms import BROADCAST, TERMS, SumTerms, Values
from secure_fed.errors import InputError
from secure_fed.protocols import errors
from secure_fed.protocols.backend import SumSpec
from secure_fed.protocols.broadcast import Broadcast
from secure_fed.protocols.checked_totals import OpenedTotal
from secure_fed.protocols.coordinator_driver import CoordinatorDriver, RunningSum
from secure_fed.protocols.errors import Code, ViolationError
from secure_fed.protocols.exclusions import Exclusions
from secure_fed.protocols.masked.double_masking import MASKED
from secure_fed.protocols.messages import COORDINATOR, MAX_ATTEMPTS, Position
from secure_fed.protocols.transitions import BroadcastAt
from secure_fed.protocols.wire import MAX_ENVELOPE, Outgoing, Packet, Signer

_T = TypeVar("_T", Array, dict[str, Array])
_LAST_NUMBER = 2**62 - 1

log = logging.getLogger("secure_fed.aggregation")


class _Requests(Mapping[str, bytes]):
    """Builds each request's bytes on demand, so that a large broadcast is held only once."""

    def __init__(self, packets: Mapping[str, Packet]) -> None:
        self._packets = packets

    def __getitem__(self, client: str) -> bytes:
        return bytes(self._packets[client])

    def __iter__(self) -> Iterator[str]:
        return iter(self._packets)

    def __len__(self) -> int:
        return len(self._packets)


class Sum(Generic[_T]):
    """One sum in progress, from `Server.start`.

    While `requests` gives any, send each to its client, and `receive` the answers that come in
    time. Then take the `result`.
    """

    def __init__(
        self, running: RunningSum, signer: Signer, terms: SumTerms, shown: Broadcast
    ) -> None:
        self._running, self._machine = running, running.machine
        self._signer, self._terms = signer, terms
        self._parts = shown.parts[TERMS], shown.digests[BROADCAST]
        self._total: OpenedTotal | None = None
        self._asked: Mapping[str, Outgoing] = {}
        self._failure: SumFailedError | None = None
        self._result: Result[_T] | None = None

    @property
    def wants_values(self) -> bool:
        """Whether the latest requests ask for the uploads, and so wait for the clients' work."""
        return bool(self._asked) and self._running.is_broadcasting

    @property
    def answer_limit(self) -> int:
        """The most bytes that a valid answer to the latest requests can have."""
        return self._machine.payload_limit + MAX_ENVELOPE

    def requests(self) -> Mapping[str, bytes]:
        """Close the current phase. A client that has not answered in it is a dropout.

        Returns:
            The next request for each client, by its name. It is empty once the sum is open.

        Raises:
            SumFailedError: Too few clients are left.
        """
        with self._failing():
            if self._result is None:
                self._asked = self._running.requests()
                if not self._asked:
                    self._result = self._open()
        position, sign = self._machine.spec.position, self._signer.sign
        return _Requests({name: sign(position, name, own) for name, own in self._asked.items()})

    def receive(self, client: str, answer: bytes) -> None:
        """Take a client's answer to the latest request.

        Args:
            client: The client's name in the roster.
            answer: What its `Client.respond` returned.

        Raises:
            ProtocolError: The answer is not valid. It is not used, and the sum can go on.
        """
        context = self._machine.spec.context
        with blaming(client):
            try:
                if not self._asked:
                    raise ViolationError(Code.OUT_OF_ORDER, "no answer is due")
                if client not in context.sites:
                    raise ViolationError(Code.FORGED, "the roster has no such client")
                if len(answer) > self.answer_limit:
                    raise ViolationError(Code.MALFORMED, f"it is over {self.answer_limit} bytes")
                packet = Packet.parse(answer)
                self._running.receive(context.open(packet, sender=client, recipient=COORDINATOR))
            except ViolationError as violation:
                self._running.note_refusal(client, violation.code)
                raise

    def result(self) -> Result[_T]:
        """Return the opened sum, once `requests` has given no more requests.

        Raises:
            InputError: The sum is not open yet.
            SumFailedError: The sum has failed.
        """
        with self._failing():
            if self._result is None:
                raise InputError("the sum is not open yet; call `requests` until it gives none")
            return self._result

    def evidence(self) -> bytes:
        """Return the opened sum as bytes, from which `Client.check` gets a checked `Result`.

        They take as much room as one upload, and show the total to whoever holds them.

        Raises:
            InputError: The sum is not open yet.
            SumFailedError: The sum has failed.
        """
        clients, number = self.result().clients, self._machine.spec.position.round
        assert self._total is not None
        total = memoryview(self._total.shown())
        return msgspec.msgpack.encode(ShownTotal(number, *self._parts, clients, total))

    def _open(self) -> Result[Any]:
        total = self._running.open()
        self._total, result = total.opened, result_of(self._terms, total.values, total.survivors)
        if result.clipped:
            text = "sum %d: %d of %d clients clipped their values or weight; their logs say which"
            number = self._machine.spec.position.round
            log.warning(text, number, result.clipped, len(result.clients))
        return result

    @contextmanager
    def _failing(self) -> Iterator[None]:
        if self._failure:
            raise self._failure
        try:
            yield
        except errors.AttemptFailedError as error:
            dropouts = {gone.site: str(gone.reason) for gone in self._machine.blame.dropouts}
            text = f"sum {self._machine.spec.position.round} stays closed: {error}"
            self._asked, self._failure = {}, SumFailedError(SERVER, text, dropouts)
            raise self._failure from None


class Server:
    """The party that learns the sums. It holds no secret but its key, and may be made anew.

    It keeps what lets the next sum take fewer round trips, and leaves out a client that has signed
    a faulty answer, as far as the threshold allows. It is not safe to share between threads.

    Args:
        roster: The run's parties and their keys.
        key: The server's own key.

    Raises:
        InputError: The roster has another key for the server.
    """

    def __init__(self, roster: Roster, key: SigningKey) -> None:
        self._context, self._signer = join(roster, COORDINATOR, key)
        self._threshold, self._exclusions = roster.threshold, Exclusions()
        self._driver = CoordinatorDriver(BroadcastAt.UPLOAD)

    @overload
    def start(
        self,
        number: int,
        like: Mapping[str, ArrayLike],
        bound: float | Mapping[str, float],
        *,
        bits: int | Mapping[str, int] = 32,
        max_weight: float | None = None,
        broadcast: bytes = b"",
        absent: Collection[str] = (),
        fresh_keys: bool = False,
        attempt: int | None = None,
    ) -> Sum[dict[str, Array]]: ...

    @overload
    def start(
        self,
        number: int,
        like: ArrayLike,
        bound: float,
        *,
        bits: int = 32,
        max_weight: float | None = None,
        broadcast: bytes = b"",
        absent: Collection[str] = (),
        fresh_keys: bool = False,
        attempt: int | None = None,
    ) -> Sum[Array]: ...

    def start(
        self,
        number: int,
        like: Values,
        bound: float | Mapping[str, float],
        *,
        bits: int | Mapping[str, int] = 32,
        max_weight: float | None = None,
        broadcast: bytes = b"",
        absent: Collection[str] = (),
        fresh_keys: bool = False,
        attempt: int | None = None,
    ) -> Sum[Any]:
        """Begin a sum of arrays with the names and shapes of `like`, and give up any earlier one.

        Clients keep to the names, shapes, `bound`, `bits` and `max_weight` of a run's first sum.

        Args:
            number: Higher than any before it in the run. Count up by one for the fewest trips.
                If the roster needs every client, give the number of a sum that did not open, with
                the same arguments, to repeat it. Each client then sends the same values again.
            like: An array, or named arrays. Only the shapes are used.
            bound: No value may exceed it in size. It may be given for each name.
            bits: 32, or 16 for half the upload. With n clients, a step is n·bound/2^(bits-1).
            max_weight: Makes the sum weighted. A weight far below it costs precision.
            broadcast: Bytes for every client, such as a model or its digest.
            absent: Clients that are known to be away, so that the rest need no fresh keys.
            fresh_keys: Agree keys anew, as when a client is known to have lost its state.
            attempt: How many attempts at this sum have gone before, at the least. Only a server
                that was made anew needs to be told.

        Returns:
            The sum, of which nothing has been sent yet.

        Raises:
            InputError: An argument is wrong.
            ReplayError: The number is spent.
        """
        if not (isinstance(number, int | np.integer) and 0 <= number <= _LAST_NUMBER):
            raise InputError(f"the sum's number is {number!r}; give a whole number from 0")
        position, sites = self._position(int(number), attempt), self._context.sites
        if not isinstance(broadcast, bytes | bytearray | memoryview | np.ndarray):
            raise InputError(f"the broadcast is of type {type(broadcast).__name__}; give bytes")
        away = {absent} if isinstance(absent, str) else set(absent)
        if unknown := away - set(sites):
            name = min(unknown, key=str)
            raise InputError(f"absent holds {name!r}; give names that the roster has")
        terms = SumTerms.of(like, bound, bits, max_weight)
        shown = Broadcast({TERMS: msgspec.msgpack.encode(terms), BROADCAST: bytes(broadcast)})
        layout = terms.layout(len(sites))
        spec = SumSpec(self._context, position, layout, self._threshold, shown.digest)
        if fresh_keys:
            self._driver.previous = None
        ahead, present = Position(position.round + 1, 0), set(sites) - away
        running = self._driver.start(
            spec, MASKED, shown, self._exclusions, ahead=ahead, present=present
        )
        return Sum(running, self._signer, terms, shown)

    def _position(self, number: int, attempt: int | None) -> Position:
        if attempt is not None and attempt not in range(MAX_ATTEMPTS):
            raise InputError(f"attempt is {attempt!r}; give a whole number below {MAX_ATTEMPTS}")
        position, previous = Position(number, 0, int(attempt or 0)), self._driver.previous
        needs_all = self._threshold == len(self._context.sites)
        if position.attempt and not needs_all:
            raise ReplayError(SERVER, "only a sum that needs every client may be repeated")
        if previous is None or position > (last := previous.spec.position):
            return position
        may_repeat = needs_all and not previous.has_opened and last.again.attempt < MAX_ATTEMPTS
        if may_repeat and number == last.round:
            return last.again
        raise ReplayError(SERVER, f"sum {number} is spent; give a number above {last.round}")
