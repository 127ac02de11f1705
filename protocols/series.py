"""From one masked sum to the next: which form a sum takes, and which secrets outlive it.

    threshold n     one round trip; two if the pairwise secrets must first be agreed
    below n         three round trips; five for the first sum, after a failure, and to rejoin

The form follows from the threshold that the parties agreed, never from who is present.
"""

from collections.abc import Callable, Collection

from msgspec import Struct

from secure_fed.protocols.backend import SumSpec
from secure_fed.protocols.coordinator_sum import CoordinatorSum
from secure_fed.protocols.errors import Code, ViolationError
from secure_fed.protocols.fixed_point import Contribution
from secure_fed.protocols.masked import MASKED
from secure_fed.protocols.messages import Delivery, KeyList, Message, Position
from secure_fed.protocols.one_trip import OneTripSite, OneTripSum
from secure_fed.protocols.phases import PhasedSum
from secure_fed.protocols.site_sum import SiteSum
from secure_fed.protocols.standing import Standing
from secure_fed.protocols.three_trips import SavedSum, ThreeTripSite, unannounced
from secure_fed.protocols.wire import Buffer, Outgoing, RunContext


def next_sum(
    previous: PhasedSum | None,
    spec: SumSpec,
    standing: Standing,
    ahead: Position | None,
    present: Collection[str],
) -> PhasedSum:
    """The coordinator's side of a masked sum, in the shortest form that `previous` allows.

    `ahead` is the sum that is expected to follow. Early keys are not used if a site that is
    `present` has none, or if a site is to be left out. After a site's restart, give no `previous`.
    """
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
    return CoordinatorSum(spec, MASKED, standing, dealt=dealt, ahead=ahead)


class SavedSeries(Struct):
    """A `SiteSeries` between two messages. It is secret."""

    prepared: Position | None
    pairs: OneTripSite | None
    sum: SavedSum | None


class SiteSeries:
    """All the secrets that a site holds for its sums. The caller begins no position twice.

    A `Start` takes two calls: `select`, before any row is read, and then `upload`.
    """

    def __init__(
        self, context: RunContext, threshold: int, name: str, saved: SavedSeries | None = None
    ) -> None:
        self._context, self._threshold, self._name = context, threshold, name
        self.prepared = saved.prepared if saved else None  # the sum of the last `prepare`
        self._pairs = saved.pairs if saved else None
        self.sum: SiteSum | None = None  # the one in progress
        if saved and saved.sum:
            self.sum = ThreeTripSite.restore(context, threshold, name, saved.sum)

    @property
    def is_one_trip(self) -> bool:
        """Whether the threshold is all the sites."""
        return self._threshold == len(self._context.sites)

    def prepare(self, position: Position) -> Outgoing:
        """Fresh keys for a sum whose broadcast is still to come. All earlier secrets are erased."""
        self.erase()
        self.prepared = position
        if self.is_one_trip:
            self._pairs = OneTripSite.generate(self._name, position)
            return Outgoing(self._pairs.offer())
        self.sum = ThreeTripSite(unannounced(self._context, position, self._threshold), self._name)
        return self.sum.advertise()

    def select(self, position: Position, keys: Delivery | KeyList | None) -> None:
        """Keep the secrets that a `Start` with these `keys` needs, and erase any other sum's."""
        if isinstance(keys, KeyList):
            if self._pairs is None:
                raise ViolationError(Code.MISSING_KEYS, "this site holds no pairwise secrets")
            self._pairs.check_is_new(position)
            self._pairs.agree(self._context, keys)
        if not isinstance(keys, Delivery):
            self.sum = None
        elif not (isinstance(self.sum, ThreeTripSite) and self.sum.is_keyed_for(position)):
            raise ViolationError(Code.MISSING_KEYS, "this site holds no keys for this sum")

    def upload(
        self, spec: SumSpec, keys: Delivery | KeyList, contribute: Callable[[], Contribution]
    ) -> Outgoing:
        """The upload, or a complaint. If `contribute` raises, nothing was used."""
        if isinstance(keys, KeyList):
            assert self._pairs is not None
            return self._pairs.upload(spec, contribute())
        assert isinstance(self.sum, ThreeTripSite)
        self.sum.announce(spec, contribute)
        return self.sum.answer(keys)

    def receive(self, message: Message, payload: Buffer) -> Outgoing:
        """Answer any other request of a sum. Its secrets are erased with its last answer."""
        if self.sum is None:
            raise ViolationError(Code.OUT_OF_ORDER, "this site is not in a sum")
        answer = self.sum.receive(message, payload)
        if self.sum.has_ended:
            self.sum = self.sum.next if isinstance(self.sum, ThreeTripSite) else None
        return answer

    def erase(self) -> None:
        """Forget every secret."""
        self._pairs = self.sum = None

    def save(self) -> SavedSeries:
        """The caller must see to it that no state is restored after the site has gone on."""
        in_progress = self.sum.save() if isinstance(self.sum, ThreeTripSite) else None
        return SavedSeries(self.prepared, self._pairs, in_progress)
