"""The coordinator's side of one sum: collect a leg's answers, then ask the next question.

Whoever has not given a valid answer when a leg closes is a dropout from then on.
"""

from dataclasses import dataclass

from protocols.backend import Backend, SumSpec
from protocols.errors import Code, RunEndedError, SumFailedError, ViolationError
from protocols.fixed_point import Floats
from protocols.messages import (
    LEG_OF,
    Box,
    Certificate,
    Delivery,
    Endorsement,
    KeyList,
    Keys,
    Leg,
    OpenRequest,
    Receipt,
    Reveal,
    Shares,
    Signed,
    SurvivorList,
)
from protocols.site_sum import keys_digest, survivors_digest
from protocols.wire import Incoming, Outgoing, Payload


@dataclass(frozen=True)
class Dropout:
    site: str
    leg: Leg
    reason: str  # a fixed code, or "silent"


@dataclass(frozen=True)
class Total:
    values: dict[str, Floats]
    certificate: Certificate

    @property
    def survivors(self) -> tuple[str, ...]:
        return self.certificate.survivors


class CoordinatorSum:
    def __init__(self, spec: SumSpec, backend: Backend) -> None:
        self.spec = spec
        self.leg = Leg.KEYS
        self.dropouts: list[Dropout] = []
        self._half = backend.coordinator(spec)
        self._asked = spec.context.sites
        self._answers: dict[str, Signed] = {}
        self._reasons: dict[str, str] = {}
        self._keys: dict[str, bytes] = {}
        self._boxes: dict[str, dict[str, bytes]] = {}  # sender -> recipient -> box
        self._receipt: Receipt | None = None
        self._certificate = Certificate(spec.position, (), ())
        self._reveals: dict[str, bytes] = {}
        self._openers: list[tuple[str, Outgoing]] = []  # not yet asked

    @property
    def payload_limit(self) -> int:
        return self._half.payload_limit(self.leg)

    def receive(self, incoming: Incoming) -> None:
        """Take a verified answer, or raise `ViolationError` and change nothing."""
        message = incoming.message
        site, body = message.sender, message.body
        if message.position != self.spec.position or site in self._answers:
            raise ViolationError(Code.REPLAYED, f"{site}'s answer is old or doubled")
        if site not in self._asked or LEG_OF.get(type(body)) is not self.leg:
            raise ViolationError(Code.OUT_OF_ORDER, f"{site}'s answer is not due")
        match body:
            case Keys():
                self._half.check_keys(body.public)
                self._keys[site] = body.public
            case Shares():
                if [box.peer for box in body.boxes] != sorted(self._keys.keys() - {site}):
                    raise ViolationError(
                        Code.BAD_SHARES, f"{site} did not seal a box for each peer"
                    )
                self._half.take_shares(site, incoming.payload, self._keys)
                self._boxes[site] = {box.peer: box.sealed for box in body.boxes}
            case Receipt():
                if body != self._receipt:
                    raise ViolationError(Code.DIFFERENT_KEYS, f"{site}'s receipt does not match")
                self._half.fold(incoming.payload)
            case Endorsement():
                expected = survivors_digest(self._certificate.survivors)
                if (body.survivors, body.receipt) != (expected, self._receipt):
                    raise ViolationError(Code.DIFFERENT_SURVIVORS, f"{site} endorsed another list")
            case Reveal():
                self._half.check_reveal(incoming.payload, len(self._boxes))
                self._reveals[site] = bytes(incoming.payload)
            case _:
                raise ViolationError(Code.OUT_OF_ORDER, f"{site} sent a request")
        self._answers[site] = incoming.signed

    def note_refusal(self, site: str, code: Code) -> None:
        if code is Code.BAD_SUM and self._half.one_opener:
            raise RunEndedError(f"{site} found that a total was not the survivors' true sum")
        self._reasons[site] = code

    def advance(self) -> dict[str, Outgoing]:
        """Close the current leg, and return the next requests. None remain once it can open."""
        if self.leg is Leg.OPEN:
            return self._next_opener() if self._half.one_opener else {}
        answers = self._close_leg(self.spec.threshold)
        sites, relayed = tuple(answers), tuple(answers.values())
        match self.leg:
            case Leg.KEYS:
                self.leg = Leg.SHARES
                return dict.fromkeys(sites, Outgoing(KeyList(relayed)))
            case Leg.SHARES:
                self.leg = Leg.UPLOAD
                used = keys_digest((site, self._keys[site]) for site in sites)
                self._receipt = Receipt(self.spec.broadcast, used)
                for_all = Payload(self._half.relayed())
                return {site: Outgoing(self._delivery(site), for_all) for site in sites}
            case Leg.UPLOAD:
                if not self.spec.admits(set(sites)):
                    raise SumFailedError("the dropouts split a pod or emptied a group")
                self.leg = Leg.SURVIVORS
                self._certificate = Certificate(self.spec.position, sites, ())
                return dict.fromkeys(sites, Outgoing(SurvivorList(relayed)))
            case Leg.SURVIVORS:
                self.leg = Leg.OPEN
                survivors, enough = self._certificate.survivors, relayed[: self.spec.threshold]
                self._certificate = Certificate(self.spec.position, survivors, enough)
                request = OpenRequest(enough, seeds_of=survivors, keys_of=self._dropped())
                requests = dict.fromkeys(sites, Outgoing(request, Payload(self._half.to_open())))
                if not self._half.one_opener:
                    return requests
                turn = self.spec.position.round % len(sites)  # the sites share the work
                self._openers = [(site, requests[site]) for site in sites[turn:] + sites[:turn]]
                self._asked = ()
                return self._next_opener()

    def _next_opener(self) -> dict[str, Outgoing]:
        if self._reveals or not self._openers:
            return {}
        self._close_leg(0)
        site, request = self._openers.pop(0)
        self._asked = (site,)
        return {site: request}

    def open(self) -> Total:
        if self.leg is not Leg.OPEN:
            raise RuntimeError(f"a sum cannot be opened in its {self.leg} leg")
        self._close_leg(1 if self._half.one_opener else self.spec.threshold)
        survivors = self._certificate.survivors
        words = self._half.open(self._keys, survivors, self._dropped(), self._reveals)
        return Total(self.spec.layout.decode(words), self._certificate)

    def _close_leg(self, needed: int) -> dict[str, Signed]:
        answers = dict(sorted(self._answers.items()))
        self.dropouts += [
            Dropout(site, self.leg, self._reasons.get(site, "silent"))
            for site in self._asked
            if site not in answers
        ]
        self._asked, self._answers, self._reasons = tuple(answers), {}, {}
        if len(answers) < needed:
            lost = ", ".join(f"{dropout.site}: {dropout.reason}" for dropout in self.dropouts)
            raise SumFailedError(
                f"{len(answers)} sites answered the {self.leg} leg, "
                f"below the threshold of {needed} ({lost})"
            )
        return answers

    def _delivery(self, site: str) -> Delivery:
        senders = sorted(self._boxes.keys() - {site})
        return Delivery(tuple(Box(sender, self._boxes[sender][site]) for sender in senders))

    def _dropped(self) -> tuple[str, ...]:
        return tuple(sorted(self._boxes.keys() - set(self._certificate.survivors)))
