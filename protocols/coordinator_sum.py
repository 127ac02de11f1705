"""The coordinator's side of one sum: collect a phase's answers, then ask the next question.

Whoever has not given a valid answer when a phase closes is a dropout from then on. An answer is
checked before any of it is relayed, so that an honest site never refuses because of a peer.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from secure_fed.protocols.backend import Backend, SumSpec
from secure_fed.protocols.errors import Code, SumFailedError, ViolationError
from secure_fed.protocols.faults import Evidence, Fault
from secure_fed.protocols.fixed_point import Floats
from secure_fed.protocols.inquiry import SET_ASIDE, Dropout, Inquiry
from secure_fed.protocols.messages import (
    PHASE_OF,
    Delivery,
    EncryptedShare,
    Endorsement,
    KeyList,
    Keys,
    OpenRequest,
    Phase,
    QuorumProof,
    Receipt,
    Refusal,
    Reveal,
    Shares,
    Signed,
    SurvivorList,
)
from secure_fed.protocols.openers import Openers
from secure_fed.protocols.site_sum import keys_digest, survivors_digest
from secure_fed.protocols.standing import Standing
from secure_fed.protocols.wire import Incoming, Outgoing, Payload

# A slow site's answer is late, and of two equal keys either may be the copy.
_EVIDENCE = {Code.REPLAYED: None, Code.OUT_OF_ORDER: None, Code.SAME_KEYS: Evidence.WEAK}


@dataclass(frozen=True)
class Total:
    """An opened sum: each segment's values, and the quorum's signatures on who is in it."""

    values: dict[str, Floats]
    proof: QuorumProof

    @property
    def survivors(self) -> tuple[str, ...]:
        return self.proof.survivors


class CoordinatorSum:
    """`standing` says whom to leave out, and takes this sum's faults when the sum ends."""

    def __init__(self, spec: SumSpec, backend: Backend, standing: Standing | None = None) -> None:
        self.spec = spec
        self.phase = Phase.ADVERTISE_KEYS
        self.inquiry = Inquiry(spec, standing or Standing())
        self._half, self._has_openers = backend.coordinator(spec), backend.has_openers
        self._asked = spec.context.sites
        self._answers: dict[str, Signed] = {}
        self._reasons: dict[str, str] = {}
        self._keys: dict[str, bytes] = {}
        self._encrypted: dict[str, dict[str, bytes]] = {}  # sender -> recipient -> share
        self._complaints_heard = False
        self._receipt: Receipt | None = None
        self._proof = QuorumProof(spec.position, (), ())
        self._reveals: dict[str, bytes] = {}
        self._for_all = Payload()  # what goes with every request of this phase
        self._openers: Openers | None = None

    @property
    def payload_limit(self) -> int:
        return self._half.payload_limit(self.phase)

    def receive(self, incoming: Incoming) -> None:
        """Take a verified answer or complaint, or note its fault and raise `ViolationError`."""
        try:
            self._take(incoming)
        except ViolationError as violation:
            if evidence := _EVIDENCE.get(violation.code, Evidence.PROVEN):
                self.inquiry.bad_answer(incoming.message.sender, self.phase, violation, evidence)
            raise

    def note_refusal(self, site: str, code: Code) -> None:
        """Record why a site will be a dropout. From an opener, `BAD_SUM` is an answer."""
        if site not in self._asked or site in self._answers:
            return
        if code is Code.BAD_SUM and self._openers:
            self._openers.answers[site] = None
            self._asked = tuple(other for other in self._asked if other != site)
        else:
            self._reasons[site] = code

    def _take(self, incoming: Incoming) -> None:
        message, payload = incoming.message, incoming.payload
        site, body = message.sender, message.body
        if message.position != self.spec.position or site in self._answers:
            raise ViolationError(Code.REPLAYED, f"{site}'s answer is old or doubled")
        phase = Phase.MASKED_INPUT if isinstance(body, Refusal) else PHASE_OF.get(type(body))
        if site not in self._asked or phase is not self.phase:
            raise ViolationError(Code.OUT_OF_ORDER, f"{site}'s answer is not due")
        if len(payload) > (0 if isinstance(body, Refusal) else self.payload_limit):
            raise ViolationError(Code.MALFORMED, "its payload is too long")
        match body:
            case Keys():
                self._half.take_keys(body.public)
                self._keys[site] = body.public
            case Shares():
                if [share.peer for share in body.shares] != [s for s in self._asked if s != site]:
                    raise ViolationError(Code.BAD_SHARES, "it lacks one share for each peer")
                encrypted = {share.peer: share.sealed for share in body.shares}
                self._half.take_shares(site, encrypted, payload)
                self._encrypted[site] = encrypted
            case Refusal():
                peers = sorted(self._encrypted.keys() & set(body.dealers) - {site})
                if self._complaints_heard or not peers or list(body.dealers) != peers:
                    raise ViolationError(Code.MALFORMED, "it is a second or ill-formed complaint")
                self.inquiry.complaints.by[site] = body.dealers
            case Receipt():
                if body != self._receipt:
                    raise ViolationError(Code.DIFFERENT_KEYS, "its receipt does not match")
                self._half.accumulate(payload)
            case Endorsement():
                expected = survivors_digest(self._proof.survivors)
                if (body.survivors, body.receipt) != (expected, self._receipt):
                    raise ViolationError(Code.DIFFERENT_SURVIVORS, "it endorses another list")
            case Reveal():
                owners = (self._proof.survivors, self._dropped())
                self._half.check_reveal(
                    site, payload, *owners, self.inquiry.complaints.by.get(site, ())
                )
                (self._openers.answers if self._openers else self._reveals)[site] = bytes(payload)
            case _:
                raise ViolationError(Code.MALFORMED, "it is a request")
        self._answers[site] = incoming.signed

    def advance(self) -> dict[str, Outgoing]:
        """Close the current phase, and return the next requests. None remain once it can open."""
        with self._judging_failure():
            if self.phase is Phase.UNMASKING:
                return self._next_openers(self._openers) if self._openers else {}
            if self.inquiry.complaints.by and not self._complaints_heard:
                return self._hear_complaints()
            return self._next_phase()

    def _next_phase(self) -> dict[str, Outgoing]:
        if self.phase is Phase.ADVERTISE_KEYS:
            self._leave_out()
        answers = self._close_phase(self.spec.threshold)
        sites, relayed = tuple(answers), tuple(answers.values())
        if self.phase is Phase.ADVERTISE_KEYS:
            self.phase = Phase.SHARE_KEYS
            self._half.begin_shares(sites)
            return dict.fromkeys(sites, Outgoing(KeyList(relayed)))
        if self.phase is Phase.SHARE_KEYS:
            self.phase = Phase.MASKED_INPUT
            return self._begin_uploads(sites)
        if self.phase is Phase.MASKED_INPUT:
            self._require_whole_pods(set(sites))
            self.phase = Phase.CONSISTENCY_CHECK
            self._proof = QuorumProof(self.spec.position, sites, ())
            return dict.fromkeys(sites, Outgoing(SurvivorList(relayed)))
        self.phase, self._for_all = Phase.UNMASKING, Payload(self._half.to_open())
        survivors, enough = self._proof.survivors, relayed[: self.spec.threshold]
        self._proof = QuorumProof(self.spec.position, survivors, enough)
        if not self._has_openers:
            return self._ask_to_open(sites)
        self._openers = Openers(sites, self.spec.turn)
        return self._ask_to_open(self._openers.next())

    def _leave_out(self) -> None:
        """As many as the sum can spare, now that it is known who has come."""
        for site, reason in self.inquiry.to_leave_out(searching=self._has_openers):
            rest, admits = self._answers.keys() - {site}, self.spec.admits
            spare = len(rest) >= self.spec.threshold and (admits(rest) or not admits(rest | {site}))
            if spare and site in self._answers:
                del self._answers[site]
                self._reasons[site] = reason

    def _begin_uploads(self, members: tuple[str, ...]) -> dict[str, Outgoing]:
        self._encrypted = {site: self._encrypted[site] for site in members}
        used = keys_digest((site, self._keys[site]) for site in members)
        self._receipt = Receipt(self.spec.broadcast, used)
        self._for_all = Payload(self._half.begin_uploads(members))
        return {site: self._delivery(site) for site in members}

    def _hear_complaints(self) -> dict[str, Outgoing]:
        """Those who complained have not uploaded. Ask them again, with the dealer or without."""
        self._complaints_heard, complaints = True, self.inquiry.complaints
        spare = len(self._encrypted) - self.spec.threshold
        lost = [site for site in self._encrypted if len(complaints.against(site)) > spare]
        if not lost:
            self._answers = {
                site: answer
                for site, answer in self._close_phase(0).items()
                if site not in complaints.by
            }
            return {site: self._delivery(site) for site in complaints.by}
        stayed, overruled = set(self._answers), complaints.overruled()
        self.inquiry.lost = {site: site in stayed for site in lost}
        members = tuple(sorted(complaints.by.keys() - {*lost, *overruled}))
        if len(members) < self.spec.threshold:
            self._close_phase(0)
            raise SumFailedError("too few sites could open the shares sent to them")
        # No site uploads twice, so the uploads that were masked with that dealer are dropped.
        for site in stayed - set(members):
            del self._answers[site]
            self._reasons[site] = Code.BAD_SHARES if site in lost else SET_ASIDE
        self._close_phase(0)
        return self._begin_uploads(members)

    def _require_whole_pods(self, survivors: set[str]) -> None:
        if self.spec.admits(survivors):
            return
        for site in self.spec.context.sites:
            if site not in survivors and self.spec.admits(survivors | {site}):
                self.inquiry.faults.append(Fault(site, f"{site} left its pod", Evidence.WEAK))
        raise SumFailedError("the dropouts split a pod or emptied a group")

    def _next_openers(self, openers: Openers) -> dict[str, Outgoing]:
        self._close_phase(0)
        return self._ask_to_open(openers.next())

    def _ask_to_open(self, sites: Iterable[str]) -> dict[str, Outgoing]:
        self._asked, proof = tuple(sites), self._proof
        request = OpenRequest(proof.endorsements, proof.survivors, self._dropped())
        return dict.fromkeys(self._asked, Outgoing(request, self._for_all))

    def open(self) -> Total:
        """The total, or `SumFailedError`."""
        if self.phase is not Phase.UNMASKING:
            raise RuntimeError(f"a sum cannot be opened in its {self.phase.label} phase")
        survivors = self._proof.survivors
        with self._judging_failure():
            self._close_phase(0 if self._openers else self.spec.threshold)
            reveals = self._reveals
            if self._openers:
                self.inquiry.faults += self._openers.outvoted()
                reveals = self._openers.result()
            words = self._half.open(self._keys, survivors, self._dropped(), reveals)
        self.inquiry.opened(survivors, searching=self._has_openers)
        return Total(self.spec.layout.decode(words), self._proof)

    @contextmanager
    def _judging_failure(self) -> Iterator[None]:
        try:
            yield
        except SumFailedError as error:
            raise self.inquiry.failed(error, self._proof.survivors, self._reveals) from None

    def _close_phase(self, needed: int) -> dict[str, Signed]:
        answers = dict(sorted(self._answers.items()))
        self.inquiry.dropouts += [
            Dropout(site, self.phase, self._reasons.get(site, "silent"))
            for site in self._asked
            if site not in answers
        ]
        self._asked, self._answers, self._reasons = tuple(answers), {}, {}
        if len(answers) < needed:
            lost = ", ".join(
                f"{dropout.site}: {dropout.reason}" for dropout in self.inquiry.dropouts
            )
            raise SumFailedError(
                f"{len(answers)} sites answered the {self.phase.label} phase, "
                f"below the threshold of {needed} ({lost})"
            )
        return answers

    def _delivery(self, site: str) -> Outgoing:
        senders = sorted(self._encrypted.keys() - {site})
        encrypted = tuple(
            EncryptedShare(sender, self._encrypted[sender][site]) for sender in senders
        )
        return Outgoing(Delivery(encrypted, self._complaints_heard), self._for_all)

    def _dropped(self) -> tuple[str, ...]:
        return tuple(sorted(self._encrypted.keys() - set(self._proof.survivors)))
