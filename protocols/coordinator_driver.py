"""The coordinator's side of a run of sums: it chooses each sum's form, and steps it to its total.

Studies, the library's `Server` and `secure_sum` all run their sums through this driver. The caller
signs the requests, carries them, and verifies the answers.
"""

from collections.abc import Callable, Collection, Mapping

from secure_fed.protocols.backend import Backend, SumSpec
from secure_fed.protocols.broadcast import Broadcast
from secure_fed.protocols.errors import Code, ViolationError
from secure_fed.protocols.exclusions import Exclusions
from secure_fed.protocols.history import History
from secure_fed.protocols.masked.one_trip import OneTripSum
from secure_fed.protocols.masked.three_trips import ThreeTripSum
from secure_fed.protocols.messages import Delivery, KeyList, Phase, Position, Refusal
from secure_fed.protocols.phases import PhasedSum, Total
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

        def start(site: str, request: Outgoing, is_forgetful: bool) -> Outgoing:
            keys = request.body if isinstance(request.body, Delivery | KeyList) else None
            if is_forgetful or site in restarted:
                return broadcast.start(frozenset(), history.since(0), keys)
            return broadcast.start(held, history.since(known), keys)

        running = RunningSum(self.previous, self._broadcast_at, start)
        if self._broadcast_at is BroadcastAt.START:
            self._held, self._known = frozenset(broadcast.digests.values()), len(history.links)
        return running


class RunningSum:
    """One sum in progress.

    While `requests` returns any, send each to its site, and `receive` the answers that come in
    time. Then call `open`. Both methods raise `AttemptFailedError` if too few sites are left.
    """

    def __init__(
        self,
        machine: PhasedSum,
        broadcast_at: BroadcastAt,
        start: Callable[[str, Outgoing, bool], Outgoing],
    ) -> None:
        self.machine, self._broadcast_at = machine, broadcast_at
        self._start = start  # adds the broadcast to a request
        self._asked: Mapping[str, Outgoing] | None = None  # as the machine gave the requests
        self._is_first_trip = False
        self._forgetful: list[str] = []  # the sites that need the whole broadcast
        self.is_broadcasting = False  # whether the latest requests wait for the sites' work

    def requests(self) -> Mapping[str, Outgoing]:
        """Close the current phase, and return each site's next request, or none at the end."""
        if self._asked and self._is_first_trip and self._forgetful:
            self._is_first_trip = False
            return {site: self._start(site, self._asked[site], True) for site in self._forgetful}
        machine, is_first = self.machine, self._asked is None
        self._asked = machine.first() if is_first else machine.advance()
        if self._broadcast_at is BroadcastAt.START:
            self.is_broadcasting = self._is_first_trip = is_first
        else:
            self.is_broadcasting = bool(self._asked) and machine.phase is Phase.MASKED_INPUT
        if not self.is_broadcasting:
            return self._asked
        return {site: self._start(site, own, False) for site, own in self._asked.items()}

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
