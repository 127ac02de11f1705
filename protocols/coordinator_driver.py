"""The coordinator's side of a run of sums: it chooses each sum's form, and steps it to its total.

Studies, the library's `Server` and `secure_sum` all run their sums through this driver. The caller
signs the requests, carries them, and verifies the answers.
"""

from collections.abc import Collection, Mapping

from secure_fed.protocols.backend import Backend, SumSpec
from secure_fed.protocols.broadcast import Broadcast
from secure_fed.protocols.errors import Code, ViolationError
from secure_fed.protocols.exclusions import Exclusions
from secure_fed.protocols.history import History
from secure_fed.protocols.masked.one_trip import OneTripSum
from secure_fed.protocols.masked.three_trips import ThreeTripSum
from secure_fed.protocols.messages import Delivery, KeyList, Past, Phase, Position, Refusal
from secure_fed.protocols.phases import PhasedSum, Total
from secure_fed.protocols.transitions import BroadcastAt, Form, form_of
from secure_fed.protocols.wire import Incoming, Outgoing


class CoordinatorDriver:
    """Remembers what the last sum left with the sites, so that the next one can be shorter."""

    def __init__(self, broadcast_at: BroadcastAt) -> None:
        self._broadcast_at = broadcast_at
        self.previous: PhasedSum | None = None  # set it to None if a site has lost its secrets
        self._held = frozenset[bytes]()  # the digests of the parts of the last broadcast
        self._known = 0  # how many links of history went with it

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
        running = RunningSum(
            self.previous, self._broadcast_at, broadcast, history, self._held, self._known
        )
        if self._broadcast_at is BroadcastAt.START:
            self._held, self._known = frozenset(broadcast.digests.values()), len(history.links)
        return running


class RunningSum:
    """One sum in progress.

    While `requests` gives any, send each to its site, and `receive` the answers that come in time.
    Then call `open`. Both `requests` and `open` raise `SumFailedError` if too few sites are left.
    """

    def __init__(
        self,
        machine: PhasedSum,
        broadcast_at: BroadcastAt,
        broadcast: Broadcast,
        history: History,
        held: frozenset[bytes],
        known: int,
    ) -> None:
        self.machine, self._broadcast_at = machine, broadcast_at
        self._broadcast, self._history, self._held, self._known = broadcast, history, held, known
        self._asked: Mapping[str, Outgoing] | None = None  # as the machine gave the requests
        self._is_first_trip = False
        self._forgetful: list[str] = []  # sites that restarted or were away, and need everything
        self.is_broadcasting = False  # whether the latest requests wait for the sites' work

    def requests(self) -> Mapping[str, Outgoing]:
        """Close the current phase, and return each site's next request. None remain at the end."""
        if self._asked and self._is_first_trip and self._forgetful:
            self._is_first_trip, everything = False, self._history.since(0)
            return {
                site: self._start(self._asked[site], frozenset(), everything)
                for site in self._forgetful
            }
        machine, is_first = self.machine, self._asked is None
        self._asked = machine.first() if is_first else machine.advance()
        if self._broadcast_at is BroadcastAt.START:
            self.is_broadcasting = self._is_first_trip = is_first
        else:
            self.is_broadcasting = bool(self._asked) and machine.phase is Phase.MASKED_INPUT
        if not self.is_broadcasting:
            return self._asked
        past = self._history.since(self._known)
        return {site: self._start(own, self._held, past) for site, own in self._asked.items()}

    def receive(self, answer: Incoming) -> None:
        """Take a verified answer. Raises `ViolationError` if it is a refusal, or is of no use."""
        site, body = answer.message.sender, answer.message.body
        try:
            if isinstance(body, Refusal) and not body.dealers:
                raise ViolationError(body.code, "the site refuses the request")
            self.machine.receive(answer)
        except ViolationError as violation:
            self.machine.note_refusal(site, violation.code)
            if violation.code is Code.MISSING_BROADCAST and site in (self._asked or ()):
                self._forgetful.append(site)
            raise

    def open(self) -> Total:
        """Return the total, once `requests` has given none."""
        return self.machine.open()

    def _start(self, request: Outgoing, held: frozenset[bytes], past: Past) -> Outgoing:
        keys = request.body if isinstance(request.body, Delivery | KeyList) else None
        return self._broadcast.start(held, past, keys)
