"""The client: a request's bytes come in, and its answer's bytes go out."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import msgspec

from secure_fed.aggregation.errors import SERVER, ProtocolError, ShapeError, blaming
from secure_fed.aggregation.record import ClientRecord
from secure_fed.aggregation.result import Result, ShownTotal, result_of
from secure_fed.aggregation.roster import Roster, SigningKey, join
from secure_fed.aggregation.terms import BROADCAST, TERMS, Call, SumTerms, Values, Weighted
from secure_fed.aggregation.upload import contribution
from secure_fed.errors import InputError
from secure_fed.protocols.backend import SumSpec
from secure_fed.protocols.broadcast import Broadcast
from secure_fed.protocols.checked_totals import check_total, read_total, shown_bytes
from secure_fed.protocols.errors import Code, ViolationError
from secure_fed.protocols.fixed_point import Contribution
from secure_fed.protocols.masked.double_masking import MASKED
from secure_fed.protocols.messages import COORDINATOR, Position, Start
from secure_fed.protocols.site_driver import Assignment, SiteDriver
from secure_fed.protocols.transitions import BroadcastAt
from secure_fed.protocols.wire import Packet
from secure_fed.upgrade.library_states import saved_secrets

Source = Values | Weighted | Callable[[Call], Values | Weighted] | None

MAX_REFUSALS = 3


class Client:
    """One party's side of a run of sums. It enforces the protocol whatever the server says.

    The server sees whether a client answers. So that it cannot search for the client's values that
    way, the client keeps to the terms of its first sum, and stops after a few refusals. A sum's
    terms are its arrays' names, shapes, bounds and bits, and its `max_weight`.

    It is not safe to share between threads.

    Args:
        roster: The run's parties and their keys.
        name: This client's name in the roster.
        key: Its own key.
        record: A folder of the client's own, in which it notes each sum before it answers, and
            its terms and refusals. If the roster needs every client, it also keeps the rounded
            values of the latest sum there, so that the sum can be repeated. Never restore that
            folder from a backup. With None, the protections last only as long as this object does.
        state: What `save` last returned. Any earlier one raises `StaleStateError`. Without one the
            client holds no secrets, and can take part from the next sum that has fresh keys.
        clip: In place of raising `BoundError`, scale an array or the weight down to its bound,
            and withhold an array that is not finite. The `Result` counts both. Use it when the
            values depend on something that the server sends, such as a model.
        max_refusals: After this many failures to upload in one run, it uploads no more.
        max_terms: How many different terms it accepts in one run, for a run with several kinds
            of sum.

    Raises:
        InputError: An argument is wrong, or the record is damaged.
        StaleStateError: `state` is not the latest that was saved.
    """

    def __init__(
        self,
        roster: Roster,
        name: str,
        key: SigningKey,
        *,
        record: str | os.PathLike[str] | None,
        state: bytes = b"",
        clip: bool = False,
        max_refusals: int = MAX_REFUSALS,
        max_terms: int = 1,
    ) -> None:
        for argument, limit in {"max_refusals": max_refusals, "max_terms": max_terms}.items():
            if not (isinstance(limit, Integral) and limit > 0):
                raise InputError(f"{argument} is {limit!r}; give a whole number from 1")
        self._clip, self._max_refusals, self._max_terms = clip, max_refusals, max_terms
        if name not in roster.clients:
            raise InputError(f"the roster has no client {name!r}; give one of its names")
        self.name, self._threshold = name, roster.threshold
        self._context, self._signer = join(roster, name, key)
        folder = None if record is None else Path(record)
        self._record = ClientRecord(folder, roster.fingerprint, name)
        saved = saved_secrets(self._record.unseal(state)) if state else None
        spent, secret = self._record.spent, self._record.common_secret
        self._driver = SiteDriver(
            self._context,
            roster.threshold,
            name,
            BroadcastAt.UPLOAD,
            spent,
            self._record,
            saved,
            secret,
        )

    def respond(self, request: bytes, values: Source = None) -> bytes:
        """Answer one of the server's requests.

        After an error there is nothing to send, and the client is a dropout unless it answers the
        request after all. Do not pass the error on to the server.

        Args:
            request: The bytes that `Sum.requests` gave for this client.
            values: An array, named arrays, either of those `Weighted`, or a function that makes
                them from the `Call`. They are used only by the request for the upload, after all
                checks have passed. A repeated sum ignores them, and sends the earlier values.

        Returns:
            The bytes to give to `Sum.receive`.

        Raises:
            ProtocolError: The request is damaged, forged, replayed or against the protocol.
            ShapeError: The values are missing, or are not the arrays that the sum asks for.
            BoundError: A value or the weight is past its bound, or is not finite.
            RefusalLimitError: The client has failed to upload `max_refusals` times.
            StaleStateError: Another copy of this client has answered meanwhile.
        """
        self._record.check()
        with blaming(SERVER):
            packet = Packet.parse(request)
            incoming = self._context.open(packet, sender=COORDINATOR, recipient=self.name)
            message = incoming.message
            if message.position.step or (incoming.payload and not isinstance(message.body, Start)):
                raise ViolationError(Code.MALFORMED, "it has a step or a payload that is not due")
            answer = self._driver.answer(incoming, partial(self._assign, values))
        driver = self._driver
        self._record.advance(driver.spent, driver.common.secret, is_upload=answer.is_upload)
        return bytes(self._signer.sign(message.position, COORDINATOR, answer))

    def check(self, evidence: bytes, number: int | None = None) -> Result[Any]:
        """Check a sum's result, so that the client need not take the server's word for it.

        A changed total passes with probability 2⁻⁶³ at most, unless a client colludes with the
        server. A total that a damaged upload has spoilt is refused as well.

        Args:
            evidence: What the server's `Sum.evidence` returned.
            number: The sum that it must be. By default it is the last that this client uploaded to.

        Returns:
            The same `Result` as an honest server has.

        Raises:
            TotalError: It is not that sum's true total, or a client has withheld an array from it.
            ProtocolError: The evidence is malformed, or this client has been in no sum yet.
        """
        due, sites = self._record.uploaded if number is None else number, self._context.sites
        with blaming(SERVER):
            shown, secret = ShownTotal.parse(evidence), self._driver.common.require(None)
            if shown.number != due:
                raise ViolationError(Code.BAD_TOTAL, f"it is of sum {shown.number}, not of {due}")
            clients = tuple(site for site in sites if site in shown.clients)
            if clients != shown.clients or len(clients) < self._threshold:
                raise ViolationError(Code.BAD_TOTAL, "it lists strangers, or too few clients")
            terms = SumTerms.parse(shown.terms)
            broadcast = Broadcast({TERMS: shown.terms}, {BROADCAST: shown.broadcast}).digest
            layout = terms.layout(len(sites))
            spec = SumSpec(self._context, Position(due, 0), layout, self._threshold, broadcast)
            is_whole = len(shown.total) == shown_bytes(layout)
            opened = read_total(layout, shown.total) if is_whole else {}
            if opened and terms.withheld(opened):
                problem = "it says that an array was withheld, and such a sum cannot be checked"
                raise ViolationError(Code.BAD_TOTAL, problem)
            check_total(secret, spec, clients, shown.total)
        return result_of(terms, opened, clients)

    def save(self) -> bytes:
        """Return the client's secrets, as the `state` of a `Client` in another process.

        They hold none of its values, and are encrypted under a key that the next answer replaces.

        Raises:
            InputError: The client has no `record` folder.
        """
        return self._record.seal(msgspec.msgpack.encode(self._driver.save()))

    def _assign(
        self, values: Source, position: Position, start: Start, broadcast: Broadcast
    ) -> Assignment:
        if not broadcast.parts.keys() == broadcast.digests.keys() == {TERMS, BROADCAST}:
            raise ViolationError(Code.BAD_BROADCAST, "the broadcast has other parts than are due")
        terms = SumTerms.parse(broadcast.parts[TERMS])
        clients = len(self._context.sites)

        def contribute() -> Contribution:
            if values is None:
                raise ShapeError(self.name, "this request asks for its upload; give it values")
            call = terms.call(position.round, broadcast.parts[BROADCAST])
            with self._admit(terms, call):
                given = values(call) if callable(values) else values
                return contribution(terms, clients, self.name, given, clip=self._clip)

        layout = terms.layout(clients)
        spec = SumSpec(self._context, position, layout, self._threshold, broadcast.digest)
        return Assignment(spec, MASKED, contribute)

    def _admit(self, terms: SumTerms, call: Call) -> AbstractContextManager[None]:
        """Check the terms before any value is read. Return a context that counts failures."""
        if not self._record.pin("sum", terms.digest, self._max_terms):
            raise ProtocolError(
                SERVER,
                "it has changed the sum's names, shapes, bounds, bits or max_weight; to change "
                "them, agree on a roster with a new `run`, or raise this client's `max_terms`",
            )
        fix = "mend the cause, and then raise `max_refusals` or agree on a roster with a new `run`"
        return self._record.attempt(self._max_refusals, fix)
