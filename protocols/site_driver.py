"""A site's side of a run of sums. It holds all the site's secrets, and erases them when it can.

Studies, the library's `Client` and `secure_sum` all answer requests through this driver. They
differ only in the function that turns a broadcast into an `Assignment`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from msgspec import Struct

from secure_fed.protocols.backend import Backend, SumSpec
from secure_fed.protocols.broadcast import Broadcast
from secure_fed.protocols.checked_totals import TaggedVector
from secure_fed.protocols.common_secret import SecretHolder, secret_digest
from secure_fed.protocols.derive import digest
from secure_fed.protocols.errors import Code, ViolationError
from secure_fed.protocols.fixed_point import WORD, Contribution, Rounded
from secure_fed.protocols.masked.one_trip import OneTripSite, PairSecrets
from secure_fed.protocols.masked.three_trips import SavedSum, ThreeTripSite, unannounced
from secure_fed.protocols.messages import (
    Delivery,
    KeyList,
    Keys,
    PairKey,
    Phase,
    Position,
    Prepare,
    SecretQuery,
    SecretRequest,
    Start,
)
from secure_fed.protocols.repeats import KeptVector, VectorStore
from secure_fed.protocols.site_sum import Contribute, SiteMachine, SiteSum
from secure_fed.protocols.transitions import TRANSITIONS, BroadcastAt, Form, form_of
from secure_fed.protocols.wire import Incoming, Outgoing, RunContext


@dataclass(frozen=True)
class Assignment:
    """What a site adds to one sum. `contribute` is called only after every check has passed."""

    spec: SumSpec
    backend: Backend
    contribute: Callable[[], Contribution]


# Checks a `Start` and its broadcast, or raises `ViolationError`. It must read no data, and must
# change nothing.
Assign = Callable[[Position, Start, Broadcast], Assignment]


class SavedSecrets(Struct):
    """The secrets of a `SiteDriver`, from which another process can continue."""

    prepared: Position | None
    pairs: PairSecrets | None
    sum: SavedSum | None
    offered_key: bytes = b""
    dealt: Position | None = None


class SiteDriver:
    """Answers the coordinator's requests, and begins no sum twice.

    Args:
        context: The run and its parties' keys.
        threshold: The fewest sites with which a sum may open.
        name: This site's name.
        broadcast_at: Which request of a sum carries the broadcast.
        spent: The last position that the site has used up. The caller must store the attribute
            of this name durably before each answer leaves, and give it back after a restart.
        vectors: Where it keeps a sum's vector, so that the sum can be repeated. Without one, or
            below a threshold of all sites, it refuses every attempt but the first.
        saved: What `save` last returned, if the site is to keep its secrets.
        secret: The sites' common secret, as `common` last held it.
    """

    def __init__(
        self,
        context: RunContext,
        threshold: int,
        name: str,
        broadcast_at: BroadcastAt,
        spent: Position,
        vectors: VectorStore | None = None,
        saved: SavedSecrets | None = None,
        secret: bytes = b"",
    ) -> None:
        self._context, self._threshold, self._name = context, threshold, name
        self._broadcast_at, self.spent = broadcast_at, spent
        self._needs_all = threshold == len(context.sites)
        self._vectors = vectors if self._needs_all else None
        self.common = SecretHolder(context, name, secret, saved.offered_key if saved else b"")
        self.broadcast = Broadcast({})  # of the last sum, whose parts need not be sent again
        self._prepared = saved.prepared if saved else None  # the sum of the last `Prepare`
        self._dealt = saved.dealt if saved else None  # the last for which it dealt the secret
        self.pairs = saved.pairs if saved else None
        self.sum: SiteMachine | None = None  # the one in progress, or one that was keyed early
        self.cohort: tuple[str, ...] = ()  # the sites in the sum of the last answer, as verified
        if saved and saved.sum:
            self.sum = ThreeTripSite.restore(context, threshold, name, saved.sum)

    def answer(self, request: Incoming, assign: Assign) -> Outgoing:
        """Answer a verified request of a sum. Raises `ViolationError` if it breaks a rule."""
        position, body = request.message.position, request.message.body
        if isinstance(body, SecretQuery) and self._broadcast_at is BroadcastAt.START:
            return Outgoing(self.common.offer())
        if isinstance(body, SecretRequest):
            return self._deal(position, body)
        if isinstance(body, Start):
            self._require_unspent(position)
            self.common.require(body.secret)
            needs_pairs = isinstance(body.keys, KeyList) and self._needs_all
            if needs_pairs and self.pairs is None:  # checked first, to save a round trip
                raise ViolationError(Code.MISSING_KEYS, "this site holds no pairwise secrets")
            broadcast = self.broadcast.followed_by(body.parts, request.payload)
            return self._start(body, broadcast, assign(position, body, broadcast))
        if self._broadcast_at is BroadcastAt.UPLOAD:
            if isinstance(body, Prepare):
                return self._prepare(position)
            if isinstance(body, Delivery):
                raise ViolationError(Code.OUT_OF_ORDER, "shares came without the broadcast")
        if self.sum is None:
            raise ViolationError(Code.OUT_OF_ORDER, "this site is not in such a sum")
        return self._answered(self.sum.receive(request.message, request.payload))

    def erase(self) -> None:
        """Forget every secret that masks a sum."""
        self.pairs = self.sum = None
        self.cohort = ()

    def save(self) -> SavedSecrets:
        """Copy the secrets out. The caller must never restore them after a later answer."""
        in_progress = self.sum.save() if isinstance(self.sum, ThreeTripSite) else None
        return SavedSecrets(
            self._prepared, self.pairs, in_progress, self.common.private_key, self._dealt
        )

    def _require_unspent(self, position: Position) -> None:
        if position.attempt and self._vectors is None:
            raise ViolationError(Code.POLICY, "only a sum that needs every site may be repeated")
        if position <= self.spent:
            is_numbered = self._broadcast_at is BroadcastAt.UPLOAD  # a study's log gives the round
            which = f"sum {position.round}" if is_numbered else "this sum"
            raise ViolationError(Code.REPLAYED, f"{which}, or a later one, is spent")

    def _deal(self, position: Position, request: SecretRequest) -> Outgoing:
        """Deal the common secret. A study's site keeps no count here, as its caller has one."""
        is_due = position == self._prepared != self._dealt
        if self._broadcast_at is BroadcastAt.UPLOAD and not is_due:
            raise ViolationError(Code.REPLAYED, "the common secret is asked for out of turn")
        answer, self._dealt = self.common.deal(request), position
        return answer

    def _prepare(self, position: Position) -> Outgoing:
        """Give fresh keys for a masked sum whose broadcast is still to come."""
        self._require_unspent(position)
        if self._prepared is not None and position <= self._prepared:
            raise ViolationError(Code.REPLAYED, f"keys for sum {position.round} were given before")
        self.erase()
        self._prepared, self.spent = position, max(self.spent, Position(position.round - 1, 0))
        if self._needs_all:
            self.pairs = PairSecrets.generate(self._name, position)
            return Outgoing(PairKey(self.pairs.offer().public, self.common.offer()))
        self.sum = ThreeTripSite(unannounced(self._context, position, self._threshold), self._name)
        return Outgoing(Keys(self.sum.public_keys, self.common.offer()))

    def _start(self, start: Start, broadcast: Broadcast, assignment: Assignment) -> Outgoing:
        spec, keys = replace(assignment.spec, secret=secret_digest(self.common.secret)), start.keys
        contribute = self._vector_for(spec, assignment)
        form = form_of(assignment.backend.forms, self._threshold, len(self._context.sites))
        self._select_secrets(spec.position, form, keys)
        if self._broadcast_at is BroadcastAt.START:
            self.spent, self.broadcast = spec.position, broadcast
            contribute = self._computed_now(contribute)
        if form is Form.ONE_TRIP:
            self.pairs = self.pairs or PairSecrets.generate(self._name, spec.position)
            machine: SiteMachine = OneTripSite(spec, self.pairs, contribute)
            keys = keys and KeyList(())  # the list has been taken
        elif keys is not None:
            assert isinstance(self.sum, ThreeTripSite)
            machine = self.sum.announced(spec, contribute)
        elif form is Form.THREE_TRIPS:
            machine = ThreeTripSite(spec, self._name, contribute)
        else:
            machine = SiteSum(spec, assignment.backend, self._name, contribute)
        answer = machine.advertise() if keys is None else machine.answer(keys)
        self.sum = machine
        return self._answered(answer)

    def _vector_for(self, spec: SumSpec, assignment: Assignment) -> Contribute:
        """Return a function that computes and keeps the vector or, in a repeat, reloads it."""
        vectors, origin = self._vectors, digest("kept vector", spec.broadcast, spec.secret)

        def tagged() -> TaggedVector:
            return TaggedVector(self.common.secret, spec, self._name, assignment.contribute())

        if vectors is None:
            return tagged

        def compute() -> Rounded:
            words = tagged().words()
            vectors.keep_vector(KeptVector(spec.position.first, origin, words.data.cast("B")))
            return Rounded(spec.layout, words)

        if spec.position.first > self.spent:
            return compute
        kept = vectors.kept_vector()
        if kept is None or kept.position != spec.position.first:
            raise ViolationError(Code.REPLAYED, "this site has no vector for this sum to repeat")
        if kept.broadcast != origin:
            raise ViolationError(Code.DIFFERENT_BROADCAST, "a sum is repeated on another broadcast")
        return lambda: Rounded(spec.layout, np.frombuffer(kept.words, WORD))

    def _select_secrets(
        self, position: Position, form: Form, keys: Delivery | KeyList | None
    ) -> None:
        """Require the secrets that a `Start` with these `keys` needs, and erase all others."""
        if keys is None and self._broadcast_at is BroadcastAt.START:
            self.erase()
        elif form is Form.FIVE_TRIPS:
            raise ViolationError(Code.POLICY, "a sum of this back end takes all five phases")
        elif type(keys) is not TRANSITIONS[form][Phase.MASKED_INPUT].request:
            raise ViolationError(Code.BAD_KEYS, "the keys do not suit the run's threshold")
        elif isinstance(keys, KeyList):
            assert self.pairs is not None
            self.pairs.check_is_new(position)
            self.pairs.agree(self._context, keys)
            self.sum = None
        elif not (isinstance(self.sum, ThreeTripSite) and self.sum.is_keyed_for(position)):
            raise ViolationError(Code.MISSING_KEYS, "this site holds no keys for this sum")

    def _computed_now(self, contribute: Contribute) -> Contribute:
        try:
            contribution = contribute()
        except ViolationError:  # the site sits this sum out
            self.erase()
            raise
        return lambda: contribution

    def _answered(self, answer: Outgoing) -> Outgoing:
        """Note what an answer uses up. A sum's secrets are erased with its last answer."""
        assert self.sum is not None
        self.cohort = self.sum.cohort
        if answer.is_upload:
            self.spent = self.sum.spec.position
        if self.sum.has_ended:
            self.sum = self.sum.next if isinstance(self.sum, ThreeTripSite) else None
        return answer
