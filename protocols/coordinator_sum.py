"""The coordinator's side of a sum that survives dropouts, in five phases or in the last three.

An answer is checked before any of it is relayed, so that an honest site never refuses because of
a peer.
"""

from collections.abc import Iterable

from secure_fed.protocols.backend import Backend, SumSpec
from secure_fed.protocols.errors import Code, SumFailedError, ViolationError
from secure_fed.protocols.faults import Evidence, Fault
from secure_fed.protocols.inquiry import SET_ASIDE, Dropout
from secure_fed.protocols.messages import (
    Body,
    Delivery,
    EncryptedShare,
    Endorsement,
    KeyList,
    Keys,
    OpenRequest,
    Phase,
    Position,
    Prepare,
    QuorumProof,
    Receipt,
    Refusal,
    Reveal,
    Shares,
    Signed,
    SurvivorList,
)
from secure_fed.protocols.openers import Openers
from secure_fed.protocols.phases import PhasedSum, Total
from secure_fed.protocols.site_sum import keys_digest, survivors_digest
from secure_fed.protocols.standing import Standing
from secure_fed.protocols.three_trips import EarlyDealing
from secure_fed.protocols.wire import Outgoing, Payload


class CoordinatorSum(PhasedSum):
    """A masked sum may begin with what was `dealt` early, and may key the sum `ahead` of it."""

    def __init__(
        self,
        spec: SumSpec,
        backend: Backend,
        standing: Standing | None = None,
        *,
        dealt: EarlyDealing | None = None,
        ahead: Position | None = None,
    ) -> None:
        super().__init__(spec, standing)
        self.early, self._dealt = EarlyDealing(spec, ahead), dealt
        self._half, self._has_openers = backend.coordinator(spec), backend.has_openers
        self._keys: dict[str, bytes] = {}
        self._encrypted: dict[str, dict[str, bytes]] = {}  # sender -> recipient -> share
        self._complaints_heard = False
        self._receipt: Receipt | None = None
        self._for_all = Payload()  # what goes with every request of this phase
        self._openers: Openers | None = None

    @property
    def payload_limit(self) -> int:
        return self._half.payload_limit(self.phase)

    def first(self) -> dict[str, Outgoing]:
        if self._dealt is None:
            return dict.fromkeys(self._asked, Outgoing(Prepare()))
        self._keys, self._encrypted = self._dealt.keys, self._dealt.encrypted
        for site, encrypted in self._encrypted.items():
            self._half.take_shares(site, encrypted, memoryview(b""))
        absent = (site for site in self._asked if site not in self._encrypted)
        self.inquiry.dropouts += [Dropout(site, self.phase, "silent") for site in absent]
        self.phase, self._asked = Phase.MASKED_INPUT, tuple(sorted(self._encrypted))
        return self._begin_uploads(self._asked)

    def note_refusal(self, site: str, code: Code) -> None:
        """Record why a site will be a dropout. From an opener, `BAD_SUM` is an answer."""
        is_due = site in self._asked and site not in self._answers
        if is_due and code is Code.BAD_SUM and self._openers:
            self._openers.answers[site] = None
            self._asked = tuple(other for other in self._asked if other != site)
        super().note_refusal(site, code)

    def _take(self, site: str, body: Body, payload: memoryview) -> None:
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
                self.early.take_keys(site, body.early)
            case Reveal():
                owners = (self._proof.survivors, self._dropped())
                self._half.check_reveal(
                    site, payload, *owners, self.inquiry.complaints.by.get(site, ())
                )
                self.early.take_shares(site, body.early)
                (self._openers.answers if self._openers else self._reveals)[site] = bytes(payload)
            case _:
                raise ViolationError(Code.MALFORMED, "it is no answer in this sum")

    def advance(self) -> dict[str, Outgoing]:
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
            return dict.fromkeys(sites, Outgoing(SurvivorList(relayed, self.early.position)))
        self.phase, self._for_all = Phase.UNMASKING, Payload(self._half.to_open())
        survivors, enough = self._proof.survivors, relayed[: self.spec.threshold]
        self._proof = QuorumProof(self.spec.position, survivors, enough)
        if not self._has_openers:  # with early keys, the endorsements are also a key list
            return self._ask_to_open(sites, relayed if self.early.position else ())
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

    def _ask_to_open(
        self, sites: Iterable[str], endorsements: tuple[Signed, ...] = ()
    ) -> dict[str, Outgoing]:
        self._asked, proof = tuple(sites), self._proof
        request = OpenRequest(endorsements or proof.endorsements, proof.survivors, self._dropped())
        return dict.fromkeys(self._asked, Outgoing(request, self._for_all))

    def open(self) -> Total:
        if self.phase is not Phase.UNMASKING:
            raise RuntimeError(f"a sum cannot be opened in its {self.phase} phase")
        survivors = self._proof.survivors
        with self._judging_failure():
            self._close_phase(0 if self._openers else self.spec.threshold)
            reveals = self._reveals
            if self._openers:
                self.inquiry.faults += self._openers.outvoted()
                reveals = self._openers.result()
            words = self._half.open(self._keys, survivors, self._dropped(), reveals)
        self.inquiry.opened(survivors, searching=self._has_openers)
        self.has_opened = True
        return Total(self.spec.layout.decode(words), self._proof)

    def _delivery(self, site: str) -> Outgoing:
        senders = sorted(self._encrypted.keys() - {site})
        encrypted = tuple(
            EncryptedShare(sender, self._encrypted[sender][site]) for sender in senders
        )
        return Outgoing(Delivery(encrypted, self._complaints_heard), self._for_all)

    def _dropped(self) -> tuple[str, ...]:
        return tuple(sorted(self._encrypted.keys() - set(self._proof.survivors)))
