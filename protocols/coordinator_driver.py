"""The coordinator's side of a run of sums: it chooses each sum's form, and steps it to its total.

Studies, the library's `Server` and `secure_sum` all run their sums through this driver. The caller
signs the requests, carries them, and verifies the answers.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from secure_fed.protocols.backend import Backend, SumSpec
from secure_fed.protocols.blame import SILENT, Dropout
from secure_fed.protocols.broadcast import Broadcast
from secure_fed.protocols.common_secret import SecretExchange, SecretHolders
from secure_fed.protocols.errors import AttemptFailedError, Code, ViolationError
from secure_fed.protocols.exclusions import Exclusions
from secure_fed.protocols.history import History
from secure_fed.protocols.masked.one_trip import OneTripSum
from secure_fed.protocols.masked.three_trips import ThreeTripSum
from secure_fed.protocols.messages import Delivery, KeyList, Phase, Position, Refusal
from secure_fed.protocols.phases import PhasedSum, Total
from secure_fed.protocols.site_sum import receipt_in
from secure_fed.protocols.transitions import BroadcastAt, Form, form_of
from secure_fed.protocols.wire import Incoming, Outgoing


class CoordinatorDriver:
    """Starts each sum, reusing the keys that the last one left with the sites where it can."""

    def __init__(self, broadcast_at: BroadcastAt) -> None:
        self._broadcast_at = broadcast_at
        self.previous: PhasedSum | None = None  # the last sum, whose keys the next may use
        self._held = frozenset[bytes]()  # the digests of the last broadcast's parts
        self._known = 0  # how many links of history went with it
        self._restarted: frozenset[str] = frozenset()
        self.inexact: set[str] = set()  # the sites whose arithmetic differs in the last digits
        self.holders = SecretHolders()

    def note_restarts(self, sites: Collection[str]) -> None:
        """Have the next sum agree fresh keys, and send these sites the whole broadcast."""
        self._restarted = frozenset(sites)
        if sites:
            self.previous = None

    def start(
        self,
        spec: SumSpec,
        backend: Backend,
        broadcast: Broadcast,
        exclusions: Exclusions,
        *,
        ahead: Position | None,
        present: Collection[str],
        history: History | None = None,
    ) -> "RunningSum":
        """Begin a sum, in the shortest form that the last one allows.

        Args:
            spec: The sum's position, layout and threshold.
            backend: How its uploads are protected.
            broadcast: What every site is shown.
            exclusions: The sites to leave out for earlier faults. This sum's faults are added.
            ahead: The sum that is expected to follow, for which keys may be dealt early.
            present: The sites that may answer. Early keys are used only if all these have them.
            history: The run's earlier sums, if the sites check them.
        """
        previous = self.previous if self.previous and self.previous.has_opened else None
        form = form_of(backend.forms, spec.threshold, len(spec.context.sites))
        if form is Form.ONE_TRIP:
            key_list = previous.key_list if isinstance(previous, OneTripSum) else None
            self.previous = OneTripSum(spec, exclusions, key_list)
        elif form is Form.THREE_TRIPS:
            dealt = previous.early if isinstance(previous, ThreeTripSum) else None
            if dealt and not dealt.serves(spec.position, present, exclusions):
                dealt = None
            self.previous = ThreeTripSum(spec, exclusions, dealt, ahead)
        else:
            self.previous = backend.five_trips(spec, backend, exclusions)
        history = history or History(spec.context)
        held, known, restarted = self._held, self._known, self._restarted
        exchange = self.exchange_for(spec, present, history)

        def start(site: str, request: Outgoing, refusal: Code | None) -> Outgoing:
            keys = request.body if isinstance(request.body, Delivery | KeyList) else None
            if refusal is Code.INEXACT:
                self.inexact.add(site)
            is_whole, secret = refusal or site in restarted, exchange.sealed_for(site)
            own, past = (frozenset(), 0) if is_whole else (held, known)
            inexact = site in self.inexact
            return broadcast.start(own, history.since(past), keys, secret, with_derived=inexact)

        running = RunningSum(self.previous, self._broadcast_at, start, exchange, self.holders)
        if self._broadcast_at is BroadcastAt.START:
            self._held, self._known = frozenset(broadcast.digests.values()), len(history.links)
        return running

    def exchange_for(
        self, spec: SumSpec, present: Collection[str], history: History
    ) -> SecretExchange:
        """Begin the exchange that gives the common secret to each present site that lacks it."""
        if history.proof and self.holders.digest is None:  # the coordinator has restarted
            self.holders.digest = receipt_in(history.proof).secret
            self.holders.sites = set(history.survivors(history.links[-1]))
        return SecretExchange(spec, self.holders, present, is_fixed=bool(history.links))

    def held_by(self, site: str) -> tuple[frozenset[bytes], int]:
        """Return the parts, and the number of links, that a site should have from the last sum."""
        return (frozenset(), 0) if site in self._restarted else (self._held, self._known)


class RunningSum:
    """One sum in progress, with any exchange of the common secret that has to precede it.

    While `requests` returns any, send each to its site, and `receive` the answers that come in
    time. Then call `open`. Both methods raise `AttemptFailedError` if too few sites are left.

    Attributes:
        is_broadcasting: Whether the latest requests carry the broadcast.
        accepted: The sites that have accepted the broadcast, and so the total in it.
    """

    def __init__(
        self,
        machine: PhasedSum,
        broadcast_at: BroadcastAt,
        start: Callable[[str, Outgoing, Code | None], Outgoing],
        exchange: SecretExchange,
        holders: SecretHolders,
    ) -> None:
        self.machine, self._broadcast_at = machine, broadcast_at
        self._start = start  # adds the broadcast to a request
        self._exchange, self._holders, self._is_exchanging = exchange, holders, True
        self._asked: Mapping[str, Outgoing] | None = None  # as the machine gave the requests
        self._lacking: dict[str, Code] = {}  # the sites that need more of the broadcast
        self._resent: set[tuple[str, Code]] = set()
        self.is_broadcasting = self._is_preparing = False
        self.accepted: set[str] = set()

    @property
    def deadline(self) -> Phase:
        """The phase whose deadline applies to the latest requests. The first has the longest."""
        if self._is_exchanging:
            return Phase.ADVERTISE_KEYS if self._exchange.is_querying else Phase.SHARE_KEYS
        return Phase.ADVERTISE_KEYS if self.is_broadcasting else self.machine.phase

    def requests(self) -> Mapping[str, Outgoing]:
        """Close the current phase, and return each site's next request, or none at the end."""
        if self._broadcast_at is BroadcastAt.UPLOAD and self._asked is None:
            return self._first_of_library()
        if self._is_exchanging:
            self._is_preparing = False
            if asked := self._exchange.requests():
                return asked
            self._end_exchange()
        if self._asked and self._lacking:
            lacking, self._lacking = self._lacking, {}
            self._resent |= lacking.items()
            return {site: self._start(site, self._asked[site], lacking[site]) for site in lacking}
        machine, is_first = self.machine, self._asked is None
        return self._addressed(machine.first() if is_first else machine.advance(), is_first)

    def _first_of_library(self) -> Mapping[str, Outgoing]:
        """Ask for keys, with which come the offers. If keys are in place, so is the secret."""
        if self._exchange.digest:
            self.machine.spec = replace(self.machine.spec, secret=self._exchange.digest)
        asked = self.machine.first()
        if self.machine.phase is not Phase.ADVERTISE_KEYS:
            self._is_exchanging = False
            return self._addressed(asked, is_first=True)
        self._exchange.ride_on(asked)
        self._asked, self._is_preparing = asked, True
        return asked

    def _addressed(self, asked: Mapping[str, Outgoing], is_first: bool) -> Mapping[str, Outgoing]:
        """Leave out the sites that lack the common secret, and add any broadcast that is due."""
        machine = self.machine
        self._asked = {site: own for site, own in asked.items() if site in self._exchange.ready}
        if self._broadcast_at is BroadcastAt.START:
            self.is_broadcasting = is_first
        else:
            self.is_broadcasting = bool(self._asked) and machine.phase is Phase.MASKED_INPUT
        if not self.is_broadcasting:
            return self._asked
        return {site: self._start(site, own, None) for site, own in self._asked.items()}

    def _end_exchange(self) -> None:
        machine, exchange, self._is_exchanging = self.machine, self._exchange, False
        if exchange.digest is None or len(exchange.ready) < machine.spec.threshold:
            able = exchange.able
            lost = [site for site in machine.spec.context.sites if site not in able]
            machine.blame.dropouts += [
                Dropout(site, machine.phase, exchange.reasons.get(site, SILENT)) for site in lost
            ]
            causes = ", ".join(f"{each.site}: {each.reason}" for each in machine.blame.dropouts)
            raise AttemptFailedError(
                f"{len(able)} sites answered the {machine.phase} phase, "
                f"below the threshold of {machine.spec.threshold} ({causes})"
            )
        machine.spec = replace(machine.spec, secret=exchange.digest)

    def receive(self, answer: Incoming) -> None:
        """Take a verified answer. Raises `ViolationError` if it is a refusal, or is of no use."""
        site, body = answer.message.sender, answer.message.body
        try:
            if isinstance(body, Refusal) and not body.dealers:
                raise ViolationError(body.code, "the site refuses the request")
            if self._is_exchanging:
                self._exchange.receive(answer)
            if self._is_preparing or not self._is_exchanging:
                self.machine.receive(answer)
        except ViolationError as violation:
            self.note_refusal(site, violation.code)
            raise
        if self.is_broadcasting:
            self.accepted.add(site)

    def note_refusal(self, site: str, code: Code) -> None:
        """Record why a site has given no valid answer to the latest request."""
        if self._is_exchanging:
            self._exchange.note_refusal(site, code)
        if self._is_preparing or not self._is_exchanging:
            self.machine.note_refusal(site, code)
        if not (self.is_broadcasting and site in (self._asked or ())):
            return
        if code is Code.SITTING_OUT:
            self.accepted.add(site)
        elif code is Code.MISSING_SECRET:
            self._holders.forget([site])
        elif code in (Code.MISSING_BROADCAST, Code.INEXACT) and (site, code) not in self._resent:
            self._lacking[site] = code

    def open(self) -> Total:
        """Return the total, once `requests` has given none."""
        total, holders = self.machine.open(), self._holders
        if holders.digest != self.machine.spec.secret:
            holders.digest, holders.sites = self.machine.spec.secret, set()
        holders.sites |= {*total.survivors, *self.accepted}
        return total
