"""A masked sum in three round trips: its keys and shares ride on the sum before it.

    SurvivorList(ahead) -> Endorsement, with fresh keys for the sum at `ahead`
    OpenRequest, whose endorsements are that sum's key list -> Reveal, with shares for it
    Start, with those shares -> Receipt

Only the time at which the first two phases run has changed. They run through the same `SiteSum`,
with the same checks. Nothing in them depends on the broadcast, which enters the masks later.

Early keys serve the one position that they are signed for. Once a sum may have been unmasked, the
coordinator may hold a site's seed or its mask key; in a second sum it could ask for the other.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Self

from msgspec.structs import replace as changed

from secure_fed.protocols.backend import SumSpec
from secure_fed.protocols.blame import SILENT, Dropout
from secure_fed.protocols.coordinator_sum import CoordinatorSum
from secure_fed.protocols.errors import Code, ViolationError
from secure_fed.protocols.exclusions import Exclusions
from secure_fed.protocols.fixed_point import Layout
from secure_fed.protocols.masked.double_masking import (
    MASKED,
    MaskedCoordinator,
    MaskedSecrets,
    MaskedSite,
)
from secure_fed.protocols.messages import (
    EarlyKeys,
    EncryptedShare,
    Endorsement,
    OpenRequest,
    Phase,
    Position,
    Reveal,
    Signed,
    SurvivorList,
)
from secure_fed.protocols.site_sum import Contribute, SiteSum, SumState
from secure_fed.protocols.transitions import TRANSITIONS, Form
from secure_fed.protocols.wire import Buffer, Outgoing, RunContext


def unannounced(context: RunContext, position: Position, threshold: int) -> SumSpec:
    """Return the spec of a sum whose broadcast and layout are not yet known."""
    return SumSpec(context, position, Layout((), len(context.sites)), threshold, b"")


class SavedSum(SumState, kw_only=True):
    """The state from which another process can continue a `ThreeTripSite`. It has no vector."""

    position: Position
    secrets: MaskedSecrets
    next: "SavedSum | None"


class ThreeTripSite(SiteSum):
    """A site in a masked sum, which also makes the keys and shares of the `next` sum."""

    form = Form.THREE_TRIPS
    _protector: MaskedSite

    def __init__(
        self,
        spec: SumSpec,
        name: str,
        contribute: Contribute | None = None,
        saved: SavedSum | None = None,
    ) -> None:
        backend = replace(MASKED, site=partial(MaskedSite, saved=saved.secrets if saved else None))
        super().__init__(spec, backend, name, contribute, saved)
        self.next: ThreeTripSite | None = None
        if saved and saved.next:
            self.next = self.restore(spec.context, spec.threshold, name, saved.next)

    @classmethod
    def restore(
        cls, context: RunContext, threshold: int, name: str, saved: SavedSum
    ) -> "ThreeTripSite":
        """Make a site from what `save` returned."""
        return cls(unannounced(context, saved.position, threshold), name, saved=saved)

    def is_keyed_for(self, position: Position) -> bool:
        """Whether it has dealt its shares for this sum, and has not uploaded."""
        return self.spec.position == position and self._state.expected is Phase.MASKED_INPUT

    def announced(self, spec: SumSpec, contribute: Contribute) -> Self:
        """Give a keyed sum its broadcast. `contribute` is called when the shares have passed."""
        if spec.id != self.spec.id or not self.is_keyed_for(spec.position):
            raise ViolationError(Code.MISSING_KEYS, "this site holds no keys for this sum")
        self.spec, self._contribute = spec, contribute
        return self

    def deal_early(self, keys: dict[str, bytes]) -> tuple[EncryptedShare, ...]:
        """Run the phase that shares keys, on a key list that came with the sum before."""
        shares, _ = self._deal(keys)
        self._state.expected = TRANSITIONS[self.form][Phase.SHARE_KEYS].then
        return shares.shares

    def _endorse(self, request: SurvivorList) -> Outgoing:
        spec, ahead = self.spec, request.ahead
        if ahead is not None and ahead <= spec.position:
            raise ViolationError(Code.REPLAYED, "early keys are asked for a sum that has begun")
        answer = super()._endorse(request)
        if ahead is None:
            return answer
        self.next = ThreeTripSite(unannounced(spec.context, ahead, spec.threshold), self._name)
        assert isinstance(answer.body, Endorsement)
        early = EarlyKeys(ahead, self.next.public_keys)
        return Outgoing(changed(answer.body, early=early))

    def _reveal(self, request: OpenRequest, total: Buffer) -> Outgoing:
        endorsements = self._check_demand(request)
        shares: tuple[EncryptedShare, ...] = ()
        if self.next is not None:
            keys = {
                site: early.public
                for site, endorsement in endorsements.items()
                if (early := endorsement.early) and early.position == self.next.spec.position
            }
            shares = self.next.deal_early(keys)
        return Outgoing(Reveal(shares), self._unmask(total))

    def save(self) -> SavedSum:
        """Copy the state out. The caller must never restore it after a later answer."""
        return SavedSum(
            **{name: getattr(self._state, name) for name in SumState.__struct_fields__},
            position=self.spec.position,
            secrets=self._protector.secrets(),
            next=self.next.save() if self.next else None,
        )


class EarlyDealing:
    """The coordinator's store of keys and shares for the sum at `position`, if there is one.

    A method that raises `ViolationError` has changed nothing.
    """

    def __init__(self, spec: SumSpec, position: Position | None) -> None:
        self.position = position
        self.keys: dict[str, bytes] = {}
        self.encrypted: dict[str, dict[str, bytes]] = {}  # dealer -> holder -> share
        self._checks = MaskedCoordinator(unannounced(spec.context, spec.position, spec.threshold))

    def serves(self, position: Position, present: Collection[str], exclusions: Exclusions) -> bool:
        """Whether these shares are for this sum, from all present sites and no excluded one."""
        dealers = self.encrypted.keys()
        barred = [*exclusions.barred(position), *exclusions.on_trial()]
        return self.position == position and dealers >= set(present) and dealers.isdisjoint(barred)

    def take_keys(self, site: str, early: EarlyKeys | None) -> None:
        """Store an endorsement's early keys, which it must have exactly if they were asked for."""
        if (early.position if early else None) != self.position:
            raise ViolationError(Code.BAD_KEYS, "its early keys are not those that were asked for")
        if early:
            self._checks.take_keys(early.public)
            self.keys[site] = early.public

    def take_shares(self, site: str, shares: Sequence[EncryptedShare]) -> None:
        """Store the early shares that came with a site's reveal, which must cover every peer."""
        if [share.peer for share in shares] != sorted(self.keys.keys() - {site}):
            raise ViolationError(Code.BAD_SHARES, "it lacks one early share for each peer")
        encrypted = {share.peer: share.sealed for share in shares}
        self._checks.take_shares(site, encrypted, memoryview(b""))
        if encrypted:
            self.encrypted[site] = encrypted


class ThreeTripSum(CoordinatorSum):
    """The coordinator's side of a sum that uses keys `dealt` early, and keys the sum `ahead`."""

    form = Form.THREE_TRIPS

    def __init__(
        self,
        spec: SumSpec,
        exclusions: Exclusions,
        dealt: EarlyDealing | None,
        ahead: Position | None,
    ) -> None:
        super().__init__(spec, MASKED, exclusions)
        self.early, self._dealt, self._ahead = EarlyDealing(spec, ahead), dealt, ahead

    def first(self) -> dict[str, Outgoing]:
        if self._dealt is None:
            return super().first()
        self._keys, self._encrypted = self._dealt.keys, self._dealt.encrypted
        for site, encrypted in self._encrypted.items():
            self._accumulator.take_shares(site, encrypted, memoryview(b""))
        absent = (site for site in self._asked if site not in self._encrypted)
        self.blame.dropouts += [Dropout(site, self.phase, SILENT) for site in absent]
        self.phase, self._asked = Phase.MASKED_INPUT, tuple(sorted(self._encrypted))
        return self._begin_uploads(self._asked)

    def _take_early(self, site: str, body: Endorsement | Reveal) -> None:
        if isinstance(body, Endorsement):
            self.early.take_keys(site, body.early)
        else:
            self.early.take_shares(site, body.early)

    def _begin_unmasking(self, endorsements: Mapping[str, Signed]) -> dict[str, Outgoing]:
        """Relay all the endorsements, since they are also the next sum's key list."""
        key_list = tuple(endorsements.values()) if self.early.position else ()
        return self._ask_to_open(endorsements, key_list)
