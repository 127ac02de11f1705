"""The coordinator's side of a sum in five trips, which survives dropouts.

An answer is checked before any of it is relayed, so that an honest site never refuses because of
a peer.
"""

from collections.abc import Iterable, Iterator, Mapping

from secure_fed.protocols.backend import Backend, SumSpec
from secure_fed.protocols.blame import LEFT_OUT, ON_TRIAL, SET_ASIDE
from secure_fed.protocols.errors import AttemptFailedError, Code, ViolationError
from secure_fed.protocols.exclusions import Exclusions
from secure_fed.protocols.faults import Evidence, Fault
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
    QuorumProof,
    Receipt,
    Refusal,
    Reveal,
    Shares,
    Signed,
    SurvivorList,
)
from secure_fed.protocols.phases import PhasedSum, Total
from secure_fed.protocols.site_sum import keys_digest, survivors_digest
from secure_fed.protocols.transitions import Form
from secure_fed.protocols.wire import Outgoing, Payload


class CoordinatorSum(PhasedSum):
    """Relays keys, shares and signatures among the sites, and adds up their uploads."""

    form = Form.FIVE_TRIPS
    _ahead: Position | None = None  # a later sum for which the sites are asked for early keys

    def __init__(self, spec: SumSpec, backend: Backend, exclusions: Exclusions) -> None:
        super().__init__(spec, exclusions, backend.coordinator(spec))
        self._encrypted: dict[str, dict[str, bytes]] = {}  # sender -> recipient -> share
        self._complaints_heard = False
        self._receipt: Receipt | None = None
        self._for_all = Payload()  # what goes with every request of this phase

    def _take(self, site: str, body: Body, payload: memoryview) -> None:
        match body:
            case Keys():
                self._accumulator.take_keys(body.public)
                self._keys[site] = body.public
            case Shares():
                if [share.peer for share in body.shares] != [s for s in self._asked if s != site]:
                    raise ViolationError(Code.BAD_SHARES, "it lacks one share for each peer")
                encrypted = {share.peer: share.sealed for share in body.shares}
                self._accumulator.take_shares(site, encrypted, payload)
                self._encrypted[site] = encrypted
            case Refusal():
                peers = sorted(self._encrypted.keys() & set(body.dealers) - {site})
                if self._complaints_heard or not peers or list(body.dealers) != peers:
                    raise ViolationError(Code.MALFORMED, "it is a second or ill-formed complaint")
                self.blame.complaints.by[site] = body.dealers
            case Receipt():
                if body != self._receipt:
                    raise ViolationError(Code.DIFFERENT_KEYS, "its receipt does not match")
                self._accumulator.accumulate(payload)
            case Endorsement():
                expected = survivors_digest(self._proof.survivors)
                if (body.survivors, body.receipt) != (expected, self._receipt):
                    raise ViolationError(Code.DIFFERENT_SURVIVORS, "it endorses another list")
                self._take_early(site, body)
            case Reveal():
                accused = self.blame.complaints.by.get(site, ())
                survivors, dropped = self._proof.survivors, self._dropped()
                self._accumulator.check_reveal(site, payload, survivors, dropped, accused)
                self._take_early(site, body)
                self._take_reveal(site, bytes(payload))

    def _take_early(self, site: str, body: Endorsement | Reveal) -> None:
        if body.early:
            code = Code.BAD_KEYS if isinstance(body, Endorsement) else Code.BAD_SHARES
            raise ViolationError(code, "it has keys or shares for a later sum, unasked")

    def _take_reveal(self, site: str, reveal: bytes) -> None:
        self._reveals[site] = reveal

    def advance(self) -> dict[str, Outgoing]:
        with self._judging_failure():
            if self.phase is Phase.UNMASKING:
                return self._continue_unmasking()
            if self.blame.complaints.by and not self._complaints_heard:
                return self._hear_complaints()
            if self.phase is Phase.ADVERTISE_KEYS:
                self._exclude()
            answers = self._close_phase(self.spec.threshold)
            if self.phase is Phase.MASKED_INPUT:
                self._require_whole_pods(set(answers))
            self._enter_next_phase()
            return self._requests_after(answers)

    def _requests_after(self, answers: Mapping[str, Signed]) -> dict[str, Outgoing]:
        sites, relayed = tuple(answers), tuple(answers.values())
        if self.phase is Phase.SHARE_KEYS:
            self._accumulator.begin_shares(sites)
            return dict.fromkeys(sites, Outgoing(KeyList(relayed)))
        if self.phase is Phase.MASKED_INPUT:
            return self._begin_uploads(sites)
        if self.phase is Phase.CONSISTENCY_CHECK:
            self._proof = QuorumProof(self.spec.position, sites, ())
            return dict.fromkeys(sites, Outgoing(SurvivorList(relayed, self._ahead)))
        self._for_all = Payload(self._accumulator.to_open())
        survivors, enough = self._proof.survivors, relayed[: self.spec.threshold]
        self._proof = QuorumProof(self.spec.position, survivors, enough)
        return self._begin_unmasking(answers)

    def _to_exclude(self) -> Iterator[tuple[str, str]]:
        """Yield the sites to exclude for earlier faults, by priority, each with its reason.

        One suspect comes early, so that the search for a site that spoils totals makes progress.
        """
        suspects = [(site, ON_TRIAL) for site in self._exclusions.on_trial()]
        yield from ((site, LEFT_OUT) for site in self._exclusions.proven)
        yield from suspects[:1]
        yield from ((site, LEFT_OUT) for site in self._exclusions.barred(self.spec.position))
        yield from suspects[1:]

    def _exclude(self) -> None:
        """Exclude as many sites as the sum can spare, now that it is known who has come."""
        for site, reason in self._to_exclude():
            rest, admits = self._answers.keys() - {site}, self.spec.admits
            spare = len(rest) >= self.spec.threshold and (admits(rest) or not admits(rest | {site}))
            if spare and site in self._answers:
                del self._answers[site]
                self._reasons[site] = reason

    def _begin_uploads(self, members: tuple[str, ...]) -> dict[str, Outgoing]:
        self._encrypted = {site: self._encrypted[site] for site in members}
        used = keys_digest((site, self._keys[site]) for site in members)
        self._receipt = Receipt(self.spec.broadcast, used, self.spec.secret)
        self._for_all = Payload(self._accumulator.begin_uploads(members))
        return {site: self._delivery(site) for site in members}

    def _hear_complaints(self) -> dict[str, Outgoing]:
        """Ask the sites that complained to upload, with or without the dealers that they accuse."""
        self._complaints_heard, complaints = True, self.blame.complaints
        spare = len(self._encrypted) - self.spec.threshold
        lost = [site for site in self._encrypted if len(complaints.against(site)) > spare]
        if not lost:
            answers = self._close_phase(0)
            self._answers = {site: answers[site] for site in answers if site not in complaints.by}
            return {site: self._delivery(site) for site in complaints.by}
        stayed, overruled = set(self._answers), complaints.overruled()
        self.blame.lost = {site: site in stayed for site in lost}
        members = tuple(sorted(complaints.by.keys() - {*lost, *overruled}))
        if len(members) < self.spec.threshold:
            self._close_phase(0)
            raise AttemptFailedError("too few sites could open the shares sent to them")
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
                self.blame.faults.append(Fault(site, f"{site} left its pod", Evidence.WEAK))
        raise AttemptFailedError("the dropouts split a pod or emptied a group")

    def _begin_unmasking(self, endorsements: Mapping[str, Signed]) -> dict[str, Outgoing]:
        return self._ask_to_open(endorsements)

    def _continue_unmasking(self) -> dict[str, Outgoing]:
        return {}

    def _end_unmasking(self) -> Mapping[str, bytes]:
        """Return the reveals that open the total, or raise `AttemptFailedError`."""
        self._close_phase(self.spec.threshold)
        return self._reveals

    def _ask_to_open(
        self, sites: Iterable[str], endorsements: tuple[Signed, ...] = ()
    ) -> dict[str, Outgoing]:
        self._asked, proof = tuple(sites), self._proof
        request = OpenRequest(endorsements or proof.endorsements, proof.survivors, self._dropped())
        return dict.fromkeys(self._asked, Outgoing(request, self._for_all))

    def open(self) -> Total:
        if self.phase is not Phase.UNMASKING:
            raise RuntimeError(f"a sum cannot be opened in its {self.phase} phase")
        with self._judging_failure():
            reveals = self._end_unmasking()
            survivors, dropped = self._proof.survivors, self._dropped()
            words = self._accumulator.open(self._keys, survivors, dropped, reveals)
        return self._opened(words)

    def _delivery(self, site: str) -> Outgoing:
        dealers = sorted(self._encrypted.keys() - {site})
        encrypted = tuple(EncryptedShare(peer, self._encrypted[peer][site]) for peer in dealers)
        return Outgoing(Delivery(encrypted, self._complaints_heard), self._for_all)

    def _dropped(self) -> tuple[str, ...]:
        return tuple(sorted(self._encrypted.keys() - set(self._proof.survivors)))
