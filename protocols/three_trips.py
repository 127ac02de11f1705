"""A masked sum in three round trips: its keys and shares ride on the sum before it.

    SurvivorList(ahead) -> Endorsement, with fresh keys for the sum at `ahead`
    OpenRequest, whose endorsements are that sum's key list -> Reveal, with shares for it
    Start, with those shares -> Receipt

Only the time at which the first two phases run has changed. They run through the same `SiteSum`,
with the same checks. Nothing in them depends on the broadcast, which enters the masks later.

Early keys serve the one position that they are signed for. Once a sum may have been unmasked, the
coordinator may hold a site's seed or its mask key; in a second sum it could ask for the other.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from msgspec import Struct
from msgspec.structs import replace as changed

from secure_fed.protocols.backend import SumSpec
from secure_fed.protocols.errors import Code, ViolationError
from secure_fed.protocols.fixed_point import Contribution, Layout
from secure_fed.protocols.masked import MASKED, MaskedCoordinator, MaskedSecrets, MaskedSite
from secure_fed.protocols.messages import (
    EarlyKeys,
    EncryptedShare,
    Endorsement,
    OpenRequest,
    Phase,
    Position,
    Receipt,
    Reveal,
    Shares,
    SurvivorList,
)
from secure_fed.protocols.site_sum import SiteSum
from secure_fed.protocols.wire import Buffer, Outgoing, RunContext


def unannounced(context: RunContext, position: Position, threshold: int) -> SumSpec:
    """A sum whose broadcast, and so whose layout, is not yet known."""
    return SumSpec(context, position, Layout((), len(context.sites)), threshold, b"")


class SavedSum(Struct):
    """All that a `ThreeTripSite` needs to go on in another process. It holds no contribution."""

    position: Position
    expected: Phase | None
    secrets: MaskedSecrets
    keys: dict[str, bytes]
    masked_with: tuple[str, ...]
    cohort: tuple[str, ...]
    complained: bool
    receipt: Receipt | None
    next: "SavedSum | None"


class ThreeTripSite(SiteSum):
    """A masked `SiteSum` that may be keyed before its broadcast, and that keys the `next` sum."""

    _half: MaskedSite

    def __init__(
        self,
        spec: SumSpec,
        name: str,
        contribution: Contribution | None = None,
        secrets: MaskedSecrets | None = None,
    ) -> None:
        backend = replace(MASKED, site=lambda spec, name: MaskedSite(spec, name, secrets))
        super().__init__(spec, backend, name, contribution)
        self.next: ThreeTripSite | None = None

    def is_keyed_for(self, position: Position) -> bool:
        """Whether it has dealt its shares for this sum, and has not uploaded."""
        return self.spec.position == position and self._expected is Phase.MASKED_INPUT

    def announce(self, spec: SumSpec, contribute: Callable[[], Contribution]) -> None:
        """Give a keyed sum its broadcast. `contribute` is called when the shares have passed."""
        if spec.id != self.spec.id or not self.is_keyed_for(spec.position):
            raise ViolationError(Code.MISSING_KEYS, "this site holds no keys for this sum")
        self.spec = self._half.spec = spec
        self._contribute = contribute

    def _endorse(self, request: SurvivorList) -> Outgoing:
        spec, ahead = self.spec, request.ahead
        if ahead is not None and ahead <= spec.position:
            raise ViolationError(Code.REPLAYED, "early keys are asked for a sum that has begun")
        answer = super()._endorse(request)
        if ahead is None:
            return answer
        self.next = ThreeTripSite(unannounced(spec.context, ahead, spec.threshold), self._name)
        assert isinstance(answer.body, Endorsement)
        early = EarlyKeys(ahead, self.next._keys[self._name])
        return Outgoing(changed(answer.body, early=early))

    def _reveal(self, request: OpenRequest, total: Buffer) -> Outgoing:
        endorsements, shares = self._check_demand(request), Shares(())
        if self.next is not None:
            keys = {
                site: early.public
                for site, endorsement in endorsements.items()
                if (early := endorsement.early) and early.position == self.next.spec.position
            }
            shares, _ = self.next._deal(keys)
            self.next._expected = Phase.MASKED_INPUT
        return Outgoing(Reveal(shares.shares), self._unmask(total))

    def save(self) -> SavedSum:
        """The caller must see to it that no state is restored after the site has gone on."""
        return SavedSum(
            self.spec.position,
            self._expected,
            self._half.secrets(),
            self._keys,
            self._masked_with,
            self.cohort,
            self._complained,
            self._receipt,
            self.next.save() if self.next else None,
        )

    @classmethod
    def restore(
        cls, context: RunContext, threshold: int, name: str, saved: SavedSum
    ) -> "ThreeTripSite":
        """The inverse of `save`."""
        site = cls(unannounced(context, saved.position, threshold), name, secrets=saved.secrets)
        site._expected, site._keys, site._receipt = saved.expected, saved.keys, saved.receipt
        site._masked_with, site.cohort = saved.masked_with, saved.cohort
        site._complained = saved.complained
        site.next = cls.restore(context, threshold, name, saved.next) if saved.next else None
        return site


class EarlyDealing:
    """The coordinator's store of keys and shares for the sum at `position`, if there is one.

    A method that raises `ViolationError` has changed nothing.
    """

    def __init__(self, spec: SumSpec, position: Position | None) -> None:
        self.position = position
        self.keys: dict[str, bytes] = {}
        self.encrypted: dict[str, dict[str, bytes]] = {}  # dealer -> holder -> share
        self._checks = MaskedCoordinator(unannounced(spec.context, spec.position, spec.threshold))

    def take_keys(self, site: str, early: EarlyKeys | None) -> None:
        """From an endorsement, which must have them exactly if they were asked for."""
        if (early.position if early else None) != self.position:
            raise ViolationError(Code.BAD_KEYS, "its early keys are not those that were asked for")
        if early:
            self._checks.take_keys(early.public)
            self.keys[site] = early.public

    def take_shares(self, site: str, shares: Sequence[EncryptedShare]) -> None:
        """From a reveal."""
        if [share.peer for share in shares] != sorted(self.keys.keys() - {site}):
            raise ViolationError(Code.BAD_SHARES, "it lacks one early share for each peer")
        encrypted = {share.peer: share.sealed for share in shares}
        self._checks.take_shares(site, encrypted, memoryview(b""))
        if encrypted:
            self.encrypted[site] = encrypted
