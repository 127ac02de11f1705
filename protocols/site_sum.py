"""A site's side of one sum: the rules that it enforces whatever the coordinator says.

The phases run once each, in order. A request that breaks a rule raises `ViolationError`
and changes nothing. Why the rules suffice:

1. A site endorses one survivor list, and only if every member's signed receipt equals
   its own. So all members computed from one broadcast and masked against the same keys.
2. It reveals shares only when `threshold` members have endorsed that list. The threshold
   is over half of the roster, so honest sites cannot give two lists that many.
3. The list fixes which kind of share it reveals for each peer. So no peer loses both secrets.

A share that does not open draws one complaint, so that the coordinator may leave its dealer out.
Asked again, the site goes on without that share. Neither touches the three rules: it still
uploads once, masks against every member, and reveals at most what it would have.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TypeVar

from msgspec import Struct

from secure_fed.protocols.backend import Backend, SumSpec
from secure_fed.protocols.derive import digest
from secure_fed.protocols.errors import Code, ViolationError
from secure_fed.protocols.fixed_point import Vector
from secure_fed.protocols.messages import (
    Body,
    Delivery,
    EncryptedShare,
    Endorsement,
    KeyList,
    Keys,
    Message,
    OpenRequest,
    Phase,
    Position,
    QuorumProof,
    Receipt,
    Refusal,
    Reveal,
    Shares,
    Signed,
    SurvivorList,
)
from secure_fed.protocols.transitions import TRANSITIONS, Form
from secure_fed.protocols.wire import Buffer, Outgoing, Payload, RunContext, content

_B = TypeVar("_B", bound=Body)
Contribute = Callable[[], Vector]


def keys_digest(keys: Iterable[tuple[str, bytes]]) -> bytes:
    return digest("keys", sorted(keys))


def survivors_digest(survivors: Iterable[str]) -> bytes:
    return digest("survivors", sorted(survivors))


class SumState(Struct, kw_only=True):
    """What a site has seen and said in one sum, other than its back end's secrets."""

    expected: Phase | None  # the phase of the next request
    keys: dict[str, bytes] = {}
    masked_with: tuple[str, ...] = ()
    cohort: tuple[str, ...] = ()  # the sites in the sum, as last verified
    complained: bool = False
    receipt: Receipt | None = None


class SiteMachine(ABC):
    """A site's state machine for one sum. It answers only the request that is due next."""

    form: Form

    def __init__(self, spec: SumSpec, state: SumState | None = None) -> None:
        self.spec = spec
        self._state = state or SumState(expected=TRANSITIONS[self.form][Phase.ADVERTISE_KEYS].then)

    @property
    def cohort(self) -> tuple[str, ...]:
        """The sites in the sum, as last verified."""
        return self._state.cohort

    @property
    def has_ended(self) -> bool:
        """Whether the site has given its last answer."""
        return self._state.expected is None

    @abstractmethod
    def advertise(self) -> Outgoing:
        """Return the site's public keys, which are its first answer."""

    @abstractmethod
    def _respond(self, request: Body, payload: Buffer) -> Outgoing:
        """Answer a request that is due, or raise `ViolationError` and change nothing."""

    def receive(self, message: Message, payload: Buffer = b"") -> Outgoing:
        """Answer a verified request of the coordinator."""
        if message.position != self.spec.position:
            raise ViolationError(Code.REPLAYED, "a request belongs to another sum")
        return self.answer(message.body, payload)

    def answer(self, request: Body, payload: Buffer = b"") -> Outgoing:
        """Answer a request that is known to be for this sum."""
        due = self._state.expected and TRANSITIONS[self.form][self._state.expected]
        if not due or type(request) is not due.request:
            raise ViolationError(Code.OUT_OF_ORDER, f"{request.kind()} is not due")
        answer = self._respond(request, payload)
        if isinstance(answer.body, due.answer):  # after a complaint, the same request is due again
            self._state.expected = due.then
        return answer


class SiteSum(SiteMachine):
    """A site in a sum of five trips. It calls `contribute` once, when the shares have passed."""

    form = Form.FIVE_TRIPS

    def __init__(
        self,
        spec: SumSpec,
        backend: Backend,
        name: str,
        contribute: Contribute | None,
        state: SumState | None = None,
    ) -> None:
        super().__init__(spec, state)
        self._name, self._contribute = name, contribute
        self._protector = backend.site(spec, name)
        self._state.keys = self._state.keys or {name: self._protector.public_keys()}

    @property
    def public_keys(self) -> bytes:
        """The site's fresh public keys for this sum."""
        return self._state.keys[self._name]

    def advertise(self) -> Outgoing:
        return Outgoing(Keys(self.public_keys))

    def _respond(self, request: Body, payload: Buffer) -> Outgoing:
        match request:
            case KeyList():
                return self._share(request)
            case Delivery():
                return self._upload(request, payload)
            case SurvivorList():
                return self._endorse(request)
        assert isinstance(request, OpenRequest)
        return self._reveal(request, payload)

    def _share(self, request: KeyList) -> Outgoing:
        advertised = from_sites(self.spec.context, self.spec.position, request.keys, Keys)
        shares, for_all = self._deal({site: body.public for site, body in advertised.items()})
        return Outgoing(shares, Payload(for_all))

    def _deal(self, keys: dict[str, bytes]) -> tuple[Shares, bytes]:
        if keys.get(self._name) != self.public_keys:
            raise ViolationError(Code.BAD_KEYS, "the key list lacks this site's own keys")
        _require_threshold(keys, self.spec.threshold, "advertised keys")
        encrypted, for_all = self._protector.share(keys)
        self._state.keys, self._state.cohort = keys, tuple(sorted(keys))
        dealt = (EncryptedShare(peer, share) for peer, share in sorted(encrypted.items()))
        return Shares(tuple(dealt)), for_all

    def _upload(self, request: Delivery, relayed: Buffer) -> Outgoing:
        if self._contribute is None:
            raise ViolationError(Code.OUT_OF_ORDER, "this sum has had no broadcast")
        encrypted = {share.peer: share.sealed for share in request.shares}
        peers = self._state.keys.keys() - {self._name}
        if len(encrypted) != len(request.shares) or not encrypted.keys() <= peers:
            raise ViolationError(Code.BAD_SHARES, "a share is doubled, or not from a listed peer")
        members = tuple(sorted([*encrypted, self._name]))
        _require_threshold(members, self.spec.threshold, "sent shares")
        unopened = self._protector.unopened(encrypted, relayed)
        if unopened and not request.again:
            if self._state.complained:
                raise ViolationError(Code.REPLAYED, "this site has made its complaint")
            self._state.complained = True
            return Outgoing(Refusal(Code.BAD_SHARES, tuple(sorted(unopened))))
        upload = self._protector.protect(self.spec, encrypted, relayed, self._contribute())
        self._contribute = None
        self._state.masked_with = self._state.cohort = members
        used = keys_digest((site, self._state.keys[site]) for site in members)
        self._state.receipt = Receipt(self.spec.broadcast, used, self.spec.secret)
        return Outgoing(self._state.receipt, Payload(upload))

    def _endorse(self, request: SurvivorList) -> Outgoing:
        assert self._state.receipt is not None
        receipts = from_sites(self.spec.context, self.spec.position, request.receipts, Receipt)
        if self._name not in receipts:
            raise ViolationError(Code.NOT_A_SURVIVOR, "this site is not on the survivor list")
        _require_threshold(receipts, self.spec.threshold, "are on the survivor list")
        for site, receipt in receipts.items():
            if receipt.broadcast != self._state.receipt.broadcast:
                raise ViolationError(Code.DIFFERENT_BROADCAST, f"{site} saw another broadcast")
            if receipt != self._state.receipt or site not in self._state.masked_with:
                raise ViolationError(Code.DIFFERENT_KEYS, f"{site} masked against other keys")
        if not self.spec.admits(receipts.keys()):
            raise ViolationError(Code.SPLIT_POD, "the survivors split a pod or empty a group")
        self._state.cohort = tuple(sorted(receipts))
        return Outgoing(Endorsement(survivors_digest(self.cohort), self._state.receipt))

    def _reveal(self, request: OpenRequest, total: Buffer) -> Outgoing:
        self._check_demand(request)
        return Outgoing(Reveal(), self._unmask(total))

    def _check_demand(self, request: OpenRequest) -> dict[str, Endorsement]:
        if set(request.seeds_of) & set(request.keys_of):
            raise ViolationError(Code.BOTH_SHARES, "both secrets of one site are demanded")
        if (request.seeds_of, request.keys_of) != (self.cohort, self._dropped()):
            raise ViolationError(Code.DIFFERENT_SURVIVORS, "the demand is for another list")
        proof = QuorumProof(self.spec.position, self.cohort, request.endorsements)
        endorsements = _endorsers(self.spec.context, proof, self.spec.threshold)
        if next(iter(endorsements.values())).receipt != self._state.receipt:
            raise ViolationError(Code.DIFFERENT_SURVIVORS, "the endorsers saw other receipts")
        return endorsements

    def _dropped(self) -> tuple[str, ...]:
        return tuple(site for site in self._state.masked_with if site not in self.cohort)

    def _unmask(self, total: Buffer) -> Payload:
        return Payload(self._protector.reveal(self.cohort, self._dropped(), total))


def check_quorum_proof(context: RunContext, proof: QuorumProof, threshold: int) -> Receipt:
    """Verify `threshold` signatures on one survivor list, and return the receipt they share.

    At a threshold of n there is only one list, and so n equal receipts will do as well.
    """
    kinds = {type(content(signed).body) for signed in proof.endorsements[:1]}
    if threshold < len(context.sites) or kinds != {Receipt}:
        return next(iter(_endorsers(context, proof, threshold).values())).receipt
    receipts = from_sites(context, proof.position, proof.endorsements, Receipt)
    _require_threshold(receipts, threshold, "signed a receipt")
    if len(set(receipts.values())) > 1 or proof.survivors != context.sites:
        raise ViolationError(Code.DIFFERENT_SURVIVORS, "the receipts are not of one sum of all")
    return next(iter(receipts.values()))


def receipt_in(proof: Sequence[Signed]) -> Receipt:
    """Return the receipt in a party's own quorum proof, without verifying it."""
    body = content(proof[0]).body
    assert isinstance(body, Receipt | Endorsement)
    return body if isinstance(body, Receipt) else body.receipt


def _endorsers(context: RunContext, proof: QuorumProof, threshold: int) -> dict[str, Endorsement]:
    endorsements = from_sites(context, proof.position, proof.endorsements, Endorsement)
    _require_threshold(endorsements, threshold, "endorsed the survivor list")
    expected = survivors_digest(proof.survivors), next(iter(endorsements.values())).receipt
    for site, endorsement in endorsements.items():
        if (endorsement.survivors, endorsement.receipt) != expected or site not in proof.survivors:
            raise ViolationError(Code.DIFFERENT_SURVIVORS, f"{site} endorsed another list")
    return endorsements


def from_sites(
    context: RunContext, position: Position, relayed: Iterable[Signed], kind: type[_B]
) -> dict[str, _B]:
    """Verify relayed messages: of one kind, from this sum, and at most one from each site."""
    bodies: dict[str, _B] = {}
    for signed in relayed:
        message = context.verify(signed)
        if message.sender not in context.sites or not isinstance(message.body, kind):
            raise ViolationError(Code.FORGED, f"a relayed message is not a site's {kind.kind()}")
        if message.position != position or message.sender in bodies:
            raise ViolationError(Code.REPLAYED, f"{message.sender}'s message is old or doubled")
        bodies[message.sender] = message.body
    return bodies


def _require_threshold(sites: Collection[str], threshold: int, what: str) -> None:
    if len(sites) < threshold:
        raise ViolationError(Code.TOO_FEW, f"{len(sites)} sites {what}; {threshold} are needed")
