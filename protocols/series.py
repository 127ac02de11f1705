"""From one sum to the next: which form a sum takes, and which secrets outlive it.

    masked, threshold n     one round trip; two if the pairwise secrets must first be agreed
    masked, below n         three round trips; five for the first, after a failure, and to rejoin
    other back ends         five round trips

The form follows from the threshold that the parties agreed, never from who is present.
"""

from collections.abc import Callable, Collection

from msgspec import Struct

from secure_fed.protocols.backend import Backend, SumSpec
from secure_fed.protocols.coordinator_sum import CoordinatorSum
from secure_fed.protocols.errors import Code, ViolationError
from secure_fed.protocols.fixed_point import Contribution
from secure_fed.protocols.messages import (
    PHASE_OF,
    Body,
    Delivery,
    KeyList,
    Message,
    PairKey,
    Phase,
    Position,
    Start,
)
from secure_fed.protocols.one_trip import OneTripSite, OneTripSum
from secure_fed.protocols.phases import PhasedSum
from secure_fed.protocols.site_sum import SiteSum
from secure_fed.protocols.standing import Standing
from secure_fed.protocols.three_trips import SavedSum, ThreeTripSite, unannounced
from secure_fed.protocols.wire import Buffer, Outgoing, RunContext, content


def next_sum(
    previous: PhasedSum | None,
    spec: SumSpec,
    backend: Backend,
    standing: Standing,
    ahead: Position | None,
    present: Collection[str],
) -> PhasedSum:
    """The coordinator's side of a sum, in the shortest form that `previous` allows.

    `ahead` is the sum that is expected to follow. Early keys are not used if a site that is
    `present` has none, or if a site is to be left out. After a site's restart, give no `previous`.
    """
    if not backend.has_short_forms:
        return CoordinatorSum(spec, backend, standing)
    if previous is not None and not previous.has_opened:
        previous = None
    if spec.threshold == len(spec.context.sites):
        key_list = previous.key_list if isinstance(previous, OneTripSum) else None
        return OneTripSum(spec, standing, key_list)
    dealt = previous.early if isinstance(previous, CoordinatorSum) else None
    if dealt and not (
        dealt.position == spec.position
        and dealt.encrypted.keys() >= set(present)
        and dealt.encrypted.keys().isdisjoint(standing.barred(spec.position))
    ):
        dealt = None
    return CoordinatorSum(spec, backend, standing, dealt=dealt, ahead=ahead)


def phases_of(request: Body) -> list[Phase]:
    """The phases that a site misses if it does not answer this request.

    A request for the upload stands for the phases that its form leaves out.
    """
    phases = list(Phase)
    match request:
        case Start(keys=Delivery()):
            return phases[:3]
        case Start(keys=KeyList()):
            return phases
        case KeyList(keys=[first, *_]) if isinstance(content(first).body, PairKey):
            return phases[1:]
    return [PHASE_OF[type(request)]] if type(request) in PHASE_OF else []


class SavedSeries(Struct):
    """A `SiteSeries` between two messages. It is secret."""

    prepared: Position | None
    pairs: OneTripSite | None
    sum: SavedSum | None


class SiteSeries:
    """All the secrets that a site holds for its sums. The caller begins no position twice.

    A `Start` takes two calls: `select`, before any row is read, and then `begin`.
    """

    def __init__(
        self, context: RunContext, threshold: int, name: str, saved: SavedSeries | None = None
    ) -> None:
        self._context, self._threshold, self._name = context, threshold, name
        self.prepared = saved.prepared if saved else None  # the sum of the last `prepare`
        self.pairs = saved.pairs if saved else None
        self.sum: SiteSum | None = None  # the one in progress, or the next
        self.cohort: tuple[str, ...] = ()  # the sites in the sum of the last answer, as verified
        self._unsent: tuple[SumSpec, Contribution] | None = None  # until the pairs are agreed
        if saved and saved.sum:
            self.sum = ThreeTripSite.restore(context, threshold, name, saved.sum)

    @property
    def is_one_trip(self) -> bool:
        """Whether the threshold is all the sites."""
        return self._threshold == len(self._context.sites)

    def prepare(self, position: Position) -> Outgoing:
        """Fresh keys for a masked sum whose broadcast is still to come. It erases all others."""
        self.erase()
        self.prepared = position
        if self.is_one_trip:
            self.pairs = OneTripSite.generate(self._name, position)
            return Outgoing(self.pairs.offer())
        self.sum = ThreeTripSite(unannounced(self._context, position, self._threshold), self._name)
        return self.sum.advertise()

    def select(self, position: Position, backend: Backend, keys: Delivery | KeyList | None) -> None:
        """Keep the secrets that a `Start` with these `keys` needs, and erase any other sum's."""
        if keys is None:
            self.erase()
        elif not backend.has_short_forms:
            raise ViolationError(Code.POLICY, f"a {backend.name} sum takes all five phases")
        elif isinstance(keys, KeyList):
            if self.pairs is None:
                raise ViolationError(Code.MISSING_KEYS, "this site holds no pairwise secrets")
            self.pairs.check_is_new(position)
            self.pairs.agree(self._context, keys)
            self.sum = self._unsent = None
        elif not (isinstance(self.sum, ThreeTripSite) and self.sum.is_keyed_for(position)):
            raise ViolationError(Code.MISSING_KEYS, "this site holds no keys for this sum")

    def begin(
        self,
        spec: SumSpec,
        backend: Backend,
        keys: Delivery | KeyList | None,
        contribute: Callable[[], Contribution],
    ) -> Outgoing:
        """Fresh keys, the upload, or a complaint. If `contribute` raises, nothing was used."""
        if isinstance(keys, KeyList):
            return self._upload_in_one_trip(spec, contribute())
        if keys is not None:
            assert isinstance(self.sum, ThreeTripSite)
            self.sum.announce(spec, contribute)
            answer, self.cohort = self.sum.answer(keys), self.sum.cohort
            return answer
        if not backend.has_short_forms:
            self.sum = SiteSum(spec, backend, self._name, contribute())
        elif self.is_one_trip:
            self._unsent = spec, contribute()
            self.pairs = OneTripSite.generate(self._name, spec.position)
            return Outgoing(self.pairs.offer())
        else:
            self.sum = ThreeTripSite(spec, self._name, contribute())
        return self.sum.advertise()

    def receive(self, message: Message, payload: Buffer) -> Outgoing:
        """Answer any other request of a sum. Its secrets are erased with its last answer."""
        if self._unsent and self.pairs and isinstance(message.body, KeyList):
            spec, contribution = self._unsent
            if message.position != spec.position:
                raise ViolationError(Code.REPLAYED, "a request belongs to another sum")
            self.pairs.agree(self._context, message.body)
            return self._upload_in_one_trip(spec, contribution)
        if self.sum is None:
            raise ViolationError(Code.OUT_OF_ORDER, "this site is not in such a sum")
        answer, self.cohort = self.sum.receive(message, payload), self.sum.cohort
        if self.sum.has_ended:
            self.sum = self.sum.next if isinstance(self.sum, ThreeTripSite) else None
        return answer

    def _upload_in_one_trip(self, spec: SumSpec, contribution: Contribution) -> Outgoing:
        assert self.pairs is not None
        self._unsent, self.cohort = None, self._context.sites
        return self.pairs.upload(spec, contribution)

    def erase(self) -> None:
        """Forget every secret."""
        self.pairs = self.sum = self._unsent = None
        self.cohort = ()

    def save(self) -> SavedSeries:
        """The caller must see to it that no state is restored after the site has gone on."""
        in_progress = self.sum.save() if isinstance(self.sum, ThreeTripSite) else None
        return SavedSeries(self.prepared, self.pairs, in_progress)
