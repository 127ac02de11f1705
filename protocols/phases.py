"""The coordinator's bookkeeping in every form of sum: who was asked, and who has answered."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from secure_fed.protocols.backend import Accumulator, SumSpec
from secure_fed.protocols.blame import SILENT, Blame, Dropout
from secure_fed.protocols.checked_totals import OpenedTotal
from secure_fed.protocols.errors import AttemptFailedError, Code, ViolationError
from secure_fed.protocols.exclusions import Exclusions
from secure_fed.protocols.faults import Evidence
from secure_fed.protocols.fixed_point import Floats, Words
from secure_fed.protocols.messages import Body, Phase, Prepare, QuorumProof, Refusal, Signed
from secure_fed.protocols.transitions import TRANSITIONS, Form
from secure_fed.protocols.wire import Incoming, Outgoing

# A bad answer is a proven fault, except that a late one may be from a slow site, and that either
# of two equal keys may be the copy.
_EVIDENCE = {Code.REPLAYED: None, Code.OUT_OF_ORDER: None, Code.SAME_KEYS: Evidence.WEAK}


@dataclass(frozen=True)
class Total:
    """An opened sum, and the quorum's signatures on who is in it."""

    opened: OpenedTotal
    proof: QuorumProof

    @property
    def values(self) -> dict[str, Floats]:
        return self.opened.values

    @property
    def survivors(self) -> tuple[str, ...]:
        return self.proof.survivors


class PhasedSum(ABC):
    """The coordinator's state machine for one sum.

    Send the `first` requests, `receive` the answers, and `advance` until no requests remain. Then
    `open` the total. A site with no valid answer when a phase closes is a dropout from then on.
    `exclusions` says which sites to leave out, and is told this sum's faults when the sum ends.
    """

    form: Form

    def __init__(self, spec: SumSpec, exclusions: Exclusions, accumulator: Accumulator) -> None:
        self.spec, self._exclusions, self._accumulator = spec, exclusions, accumulator
        self.phase = Phase.ADVERTISE_KEYS
        self.blame = Blame(spec, exclusions)
        self.has_opened = False
        self._asked = spec.context.sites
        self._keys: dict[str, bytes] = {}
        self._answers: dict[str, Signed] = {}
        self._reasons: dict[str, str] = {}
        self._proof = QuorumProof(spec.position, (), ())
        self._reveals: dict[str, bytes] = {}

    @property
    def payload_limit(self) -> int:
        """The most bytes that an answer may carry in this phase."""
        return self._accumulator.payload_limit(self.phase)

    def first(self) -> dict[str, Outgoing]:
        """Return the first requests: `Prepare`, or those for the upload if keys are in place."""
        return dict.fromkeys(self._asked, Outgoing(Prepare()))

    @abstractmethod
    def advance(self) -> dict[str, Outgoing]:
        """Close the current phase, and return the next requests, or none if the sum can open."""

    @abstractmethod
    def open(self) -> Total:
        """Return the total, or raise `AttemptFailedError`."""

    @abstractmethod
    def _take(self, site: str, body: Body, payload: memoryview) -> None:
        """Use an answer that is due, or raise `ViolationError` and change nothing."""

    def receive(self, incoming: Incoming) -> None:
        """Take a verified answer or complaint, or note its fault and raise `ViolationError`."""
        site = incoming.message.sender
        try:
            self._check_is_due(incoming)
            self._take(site, incoming.message.body, incoming.payload)
        except ViolationError as violation:
            if evidence := _EVIDENCE.get(violation.code, Evidence.PROVEN):
                self.blame.bad_answer(site, self.phase, violation, evidence)
            raise
        self._answers[site] = incoming.signed

    def note_refusal(self, site: str, code: Code) -> None:
        """Record why a site will be a dropout."""
        if site in self._asked and site not in self._answers:
            self._reasons[site] = code

    def _check_is_due(self, incoming: Incoming) -> None:
        message = incoming.message
        site, body = message.sender, message.body
        if message.position != self.spec.position or site in self._answers:
            raise ViolationError(Code.REPLAYED, f"{site}'s answer is old or doubled")
        exchanges = TRANSITIONS[self.form]
        if type(body) not in (Refusal, *(exchange.answer for exchange in exchanges.values())):
            raise ViolationError(Code.MALFORMED, "it is no answer in this form of sum")
        is_complaint = isinstance(body, Refusal) and self.phase is Phase.MASKED_INPUT
        is_due = is_complaint or type(body) is exchanges[self.phase].answer
        if site not in self._asked or not is_due:
            raise ViolationError(Code.OUT_OF_ORDER, f"{site}'s answer is not due")
        if len(incoming.payload) > (0 if isinstance(body, Refusal) else self.payload_limit):
            raise ViolationError(Code.MALFORMED, "its payload is too long")

    def _enter_next_phase(self) -> None:
        following = TRANSITIONS[self.form][self.phase].then
        assert following is not None
        self.phase = following

    def _opened(self, words: Words) -> Total:
        self.blame.conclude()
        self.has_opened = True
        return Total(OpenedTotal(self.spec, self._proof.survivors, words), self._proof)

    @contextmanager
    def _judging_failure(self) -> Iterator[None]:
        try:
            yield
        except AttemptFailedError as error:
            raise self.blame.failed(error, self._proof.survivors, self._reveals) from None

    def _close_phase(self, needed: int) -> dict[str, Signed]:
        answers = dict(sorted(self._answers.items()))
        self.blame.dropouts += [
            Dropout(site, self.phase, self._reasons.get(site, SILENT))
            for site in self._asked
            if site not in answers
        ]
        self._asked, self._answers, self._reasons = tuple(answers), {}, {}
        if len(answers) < needed:
            lost = ", ".join(f"{dropout.site}: {dropout.reason}" for dropout in self.blame.dropouts)
            raise AttemptFailedError(
                f"{len(answers)} sites answered the {self.phase} phase, "
                f"below the threshold of {needed} ({lost})"
            )
        return answers
