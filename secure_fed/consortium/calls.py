"""The calls that nodes and analysts make to the standing coordinator, and its replies.

Every call can be repeated safely. A node's `Poll` states all that it needs the coordinator to know,
and the `News` in reply states all that concerns the node, so neither side has a session to lose.
"""

import hashlib
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from secure_fed.consortium.members import PartyName
from secure_fed.consortium.proposals import Enactment, ProposalId, RefusalCode, Sealed, Verdict
from secure_fed.errors import InputError
from secure_fed.protocols.messages import MAX_SITES

VERSION = 1
MAX_OPEN = 1000  # the proposals that one poll may ask about
MAX_RUNS = 12  # each takes one of the calls that a party may have open

StudyState = Literal[
    "checking",
    "waiting",
    "queued",
    "running",
    "finished",
    "incomplete",
    "failed",
    "declined",
    "refused",
    "cancelled",
    "expired",
]
NOT_BEGUN: tuple[StudyState, ...] = ("checking", "waiting", "queued")
CONCLUDED: tuple[StudyState, ...] = ("finished", "incomplete")  # the sites were given an ending

_PART = r"[^./\\\x00-\x1f][^/\\\x00-\x1f]{0,199}"
_Reply = TypeVar("_Reply")
_Digest = Annotated[str, Meta(max_length=64)]


class Poll(Struct, frozen=True, tag=True):
    """All that a node tells the coordinator, outside a run."""

    consortium: _Digest
    runs_at_once: Annotated[int, Meta(ge=1, le=MAX_RUNS)]
    has_room: bool  # for another proposal
    open: Annotated[list[ProposalId], Meta(max_length=MAX_OPEN)]
    decisions: Annotated[list[Sealed], Meta(max_length=MAX_OPEN)]  # until they are `recorded`
    seen: _Digest = ""  # the mark of the last reply; the next one waits until it would differ


class Submit(Struct, frozen=True, tag=True):
    """Hands in a proposal. The reply is its `StudyStatus`."""

    proposal: Sealed


class Look(Struct, frozen=True, tag=True):
    """Asks for the `StudyStatus` of the proposal whose id begins so, or of the latest ones."""

    id: _Digest = ""


class Cancel(Struct, frozen=True, tag=True):
    """Takes a proposal back, or stops its run. The reply is its `StudyStatus`."""

    id: _Digest


class Fetch(Struct, frozen=True, tag=True):
    """Asks for a run's results. The reply is a list of `ResultFile`, and then their bytes."""

    id: _Digest


class CatchUp(Struct, frozen=True, tag=True):
    """Asks for the `Enactment` that followed this state of the consortium, if there is one."""

    consortium: _Digest


AnyCall = Poll | Submit | Look | Cancel | Fetch | CatchUp


class Offer(Struct, frozen=True):
    """A proposal that a site has yet to see."""

    id: ProposalId
    proposal: Sealed


class Update(Struct, frozen=True):
    """Where a proposal stands. A node begins a run only on the signed `approvals` of all sites."""

    state: StudyState
    answers: Annotated[dict[PartyName, Verdict], Meta(max_length=MAX_SITES)] = {}
    approvals: Annotated[list[Sealed], Meta(max_length=MAX_SITES)] = []


class News(Struct, frozen=True):
    """The reply to a `Poll`."""

    consortium: _Digest
    recorded: Annotated[list[Sealed], Meta(max_length=MAX_OPEN)] = []
    updates: Annotated[dict[ProposalId, Update], Meta(max_length=MAX_OPEN)] = {}
    offer: Offer | None = None
    enactment: Enactment | None = None


class SiteAnswer(Struct, frozen=True):
    """One site's answer to a proposal. `verdict` is None until it gives one."""

    site: str
    dataset: str | None
    is_online: bool
    verdict: Verdict | None = None
    code: RefusalCode | None = None


class StudyStatus(Struct, frozen=True):
    """Where a proposal stands, for its author. The attributes are the keys of `studies --json`."""

    id: ProposalId
    author: str
    title: str
    submitted: float
    state: StudyState
    note: str
    answers: list[SiteAnswer]
    is_study: bool
    round: int = 0
    rounds: int = 0

    @property
    def is_open(self) -> bool:
        """Whether anything is still to happen."""
        return self.state in (*NOT_BEGUN, "running")


class ResultFile(Struct, frozen=True):
    """One file of a run's results. `name` is relative, and has no part that begins with a dot."""

    name: Annotated[str, Meta(pattern=rf"\A({_PART}/){{0,3}}{_PART}\Z")]
    size: Annotated[int, Meta(ge=0, le=2**36)]


def encode_call(call: AnyCall) -> bytes:
    """Return a call's frame."""
    return msgspec.msgpack.encode((VERSION, call))


def decode_call(frame: bytes) -> AnyCall:
    """Parse a call's frame, or raise `InputError`."""
    version, rest = decode_reply(frame, tuple[int, msgspec.Raw])
    if version != VERSION:
        raise InputError("the two ends have different releases of secure-fed; install the same")
    call: AnyCall = decode_reply(bytes(rest), AnyCall)  # type: ignore[arg-type]
    return call


def decode_reply(frame: bytes, kind: type[_Reply]) -> _Reply:
    """Parse a frame from another party, or raise `InputError`."""
    try:
        return msgspec.msgpack.decode(frame, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise InputError(
            "a message between the parties is malformed; install the same release everywhere"
        ) from None


def mark_of(reply: bytes) -> str:
    """Return the value of `Poll.seen` that stands for this reply."""
    return hashlib.sha256(reply).hexdigest()
