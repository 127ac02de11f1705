"""Signed proposals, and the sites' signed decisions on them.

A proposal's id is a hash of its signed bytes, and a decision names that id. So nothing in a
proposal can change after a site has approved it. The id also names the one run that it can lead to.
"""

import secrets
import time
from collections.abc import Iterable
from enum import StrEnum
from typing import Annotated, Literal

import msgspec
from cryptography.exceptions import InvalidSignature
from msgspec import Meta, Struct

from secure_fed.consortium.members import Change, Consortium, PartyName
from secure_fed.errors import InputError
from secure_fed.protocols.derive import digest
from secure_fed.protocols.identity import Card, Identity
from secure_fed.protocols.messages import COORDINATOR, MAX_SITES

MAX_BYTES = 2**20
MAX_DAYS = 90
DAY = 86_400
SHORT = 12  # the characters of an id that people see, and that name its folder

ProposalId = Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]
Verdict = Literal["approved", "declined", "refused", "withdrawn"]


class RefusalCode(StrEnum):
    """Why a party's software refused a proposal. None depends on a site's rows."""

    UNSIGNED = "unsigned"
    STRANGER = "stranger"
    CHANGED = "changed"
    REPEATED = "repeated"
    TOO_LARGE = "too-large"
    EXPIRED = "expired"
    INVALID = "invalid"
    DATASET = "unknown-dataset"
    PLUGIN = "plug-in"
    POLICY = "policy"
    BUDGET = "budget"
    NOT_READY = "not-ready"


MEANINGS = {
    RefusalCode.UNSIGNED: "it does not carry its author's signature",
    RefusalCode.STRANGER: "it names a party that the site's consortium file lacks",
    RefusalCode.CHANGED: "it was changed after it was signed",
    RefusalCode.REPEATED: "the site has had this study before; submit --again asks for a repeat",
    RefusalCode.TOO_LARGE: "it is too large",
    RefusalCode.EXPIRED: "it has expired, by the site's clock",
    RefusalCode.INVALID: "it does not compile to the same plan there; compare the versions",
    RefusalCode.DATASET: "the site has no data set of that name",
    RefusalCode.PLUGIN: "it names code that the site's policy does not list",
    RefusalCode.POLICY: "the site's policy does not allow it",
    RefusalCode.BUDGET: "it does not fit the site's privacy budget",
    RefusalCode.NOT_READY: "the site's machine cannot run it; its operator can see why",
}


class ProposalError(InputError):
    """A proposal is refused. Only the `code` is ever told to another party."""

    def __init__(self, code: RefusalCode, *problems: str) -> None:
        super().__init__(*problems)
        self.code = code


class Sealed(Struct, frozen=True):
    """A JSON document, and its author's Ed25519 signature."""

    body: bytes
    signature: bytes = b""

    @property
    def id(self) -> str:
        """The id of a proposal."""
        return digest("proposal id", self.body).hex()[:32]

    @classmethod
    def by(cls, identity: Identity, content: "ProposalBody | Decision") -> "Sealed":
        """Sign a proposal or a decision."""
        body = msgspec.json.encode(content)
        return cls(body, identity.signing_key.sign(digest(_PURPOSES[type(content)], body)))

    def is_by(self, card: Card, kind: "type[ProposalBody | Decision]") -> bool:
        """Return whether this card's owner signed it, as a document of this kind."""
        try:
            card.signing_key.verify(self.signature, digest(_PURPOSES[kind], self.body))
        except InvalidSignature:
            return False
        return True


class ProposedStudy(Struct, frozen=True, forbid_unknown_fields=True):
    """A study without its local paths and its cards, which each party fills in for itself."""

    text: str  # TOML
    digest: Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]  # of the plan that it compiles to
    datasets: Annotated[dict[PartyName, PartyName], Meta(max_length=MAX_SITES)]  # by site
    target: PartyName | None = None  # these two name data sets of the coordinator
    evaluation: PartyName | None = None
    again: bool = False  # its author knows that it repeats an earlier study


class ProposalBody(Struct, frozen=True, forbid_unknown_fields=True):
    """What an analyst or the coordinator signs: either a study, or a change to the consortium."""

    author: PartyName
    expires: Annotated[int, Meta(ge=0, le=2**36)]  # the Unix time by which its run must begin
    study: ProposedStudy | None = None
    change: Change | None = None
    nonce: ProposalId = msgspec.field(default_factory=lambda: secrets.token_hex(16))

    def __post_init__(self) -> None:
        if (self.study is None) == (self.change is None):
            raise ValueError("it needs either a study or a change")

    def asked(self, consortium: Consortium) -> list[str]:
        """List the sites that must approve it."""
        if self.change:
            return consortium.consenters(self.change)
        return sorted(self.study.datasets if self.study else ())


class Decision(Struct, frozen=True, forbid_unknown_fields=True):
    """All that a site says about a proposal. Who decided, and why, stay at the site."""

    proposal: ProposalId
    site: PartyName
    verdict: Verdict
    code: RefusalCode | None = None


class Enactment(Struct, frozen=True):
    """A change to the consortium, with the consents that put it into effect."""

    proposal: Sealed
    consents: list[Sealed]


_PURPOSES = {ProposalBody: "proposal", Decision: "decision"}
_UNREADABLE = msgspec.DecodeError, UnicodeDecodeError, RecursionError


def read_body(sealed: Sealed) -> ProposalBody:
    """Parse a proposal, without checking who wrote it. Raises `ProposalError`."""
    if len(sealed.body) > MAX_BYTES:
        text = f"the proposal has {len(sealed.body):,} bytes, over {MAX_BYTES:,}; shorten the study"
        raise ProposalError(RefusalCode.TOO_LARGE, text)
    try:
        return msgspec.json.decode(sealed.body, type=ProposalBody)
    except _UNREADABLE as error:
        text = f"the proposal is malformed ({error!s:.200}); make it with `secure-fed submit`"
        raise ProposalError(RefusalCode.INVALID, text) from None


def open_proposal(sealed: Sealed, consortium: Consortium) -> ProposalBody:
    """Return a proposal that a party with the right to do so has signed, or raise."""
    body = read_body(sealed)
    role = consortium.role_of(body.author)
    if role != "coordinator" and (role != "analyst" or body.change):
        who = "the coordinator" if body.change else "an analyst of the consortium"
        raise ProposalError(RefusalCode.STRANGER, f"its author, {body.author}, is not {who}")
    if not sealed.is_by(consortium.cards[body.author], ProposalBody):
        text = f"it is not signed by {body.author}, or was changed after it was signed"
        raise ProposalError(RefusalCode.UNSIGNED, text)
    if strangers := [site for site in body.asked(consortium) if site not in consortium.sites]:
        text = f"it names {', '.join(strangers[:5])}, which the consortium has not enrolled"
        raise ProposalError(RefusalCode.STRANGER, text)
    if body.change:
        try:
            consortium.changed(body.change)
        except InputError as error:
            raise ProposalError(RefusalCode.INVALID, *error.problems) from None
    return body


def check_in_date(body: ProposalBody) -> None:
    """Refuse a proposal that has expired, or that would stay valid for too long."""
    if not 0 < body.expires - time.time() <= (MAX_DAYS + 1) * DAY:
        text = f"it has expired, or is valid for over {MAX_DAYS} days; check the clocks"
        raise ProposalError(RefusalCode.EXPIRED, text)


def open_decision(sealed: Sealed, consortium: Consortium) -> Decision | None:
    """Return a decision if the site that it names has signed it, and otherwise None."""
    try:
        decision = msgspec.json.decode(sealed.body[:1000], type=Decision)
    except _UNREADABLE:
        return None
    is_site = decision.site in consortium.sites and len(sealed.body) <= 1000
    return decision if is_site and sealed.is_by(consortium.cards[decision.site], Decision) else None


def all_approve(
    proposal: str, sites: Iterable[str], decisions: Iterable[Sealed], consortium: Consortium
) -> bool:
    """Return whether each of these sites has signed an approval of this very proposal."""
    signed = {open_decision(each, consortium) for each in decisions}
    return all(Decision(proposal, site, "approved") in signed for site in sites)


def enact(consortium: Consortium, enactment: Enactment) -> tuple[Change, Consortium]:
    """Apply a change that the coordinator proposed, if every other site has consented to it."""
    sealed = enactment.proposal
    body = open_proposal(sealed, consortium)
    if body.change is None or not all_approve(
        sealed.id, body.asked(consortium), enactment.consents, consortium
    ):
        raise InputError(
            f"the {COORDINATOR} announced a change to the consortium that lacks a site's consent, "
            "so it was not made; ask its operator why"
        )
    return body.change, consortium.changed(body.change)
