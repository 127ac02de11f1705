"""The records of a log: a header for the run, and an entry for each message."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import msgspec
from msgspec import Struct

from secure_fed.protocols.errors import Code
from secure_fed.protocols.messages import Body, Position, Refusal
from secure_fed.protocols.wire import RunContext

FORMAT = 2


@dataclass(frozen=True)
class Header:
    """The first record of a log, which names its owner, run and plan, and every party's key."""

    owner: str
    run: str
    study_digest: str
    study: str  # JSON: all that the digest covers
    public_keys: str  # JSON: party -> Ed25519 key in hex
    format: int = FORMAT

    @classmethod
    def of(cls, owner: str, context: RunContext, study: str) -> "Header":
        """Make the header of `owner`'s log. `study` is the plan, as canonical JSON."""
        keys = {name: key.public_bytes_raw().hex() for name, key in context.keys.items()}
        return cls(owner, context.run, context.study.hex(), study, json.dumps(keys, sort_keys=True))


class NoiseRecord(Struct, frozen=True):
    """How often a site has added one kind of noise so far. An audit works ε out from these."""

    release: str
    sensitivity: float
    noise_multiplier: float
    sampling_rate: float
    count: int


class TargetStep(Struct, frozen=True):
    """The L2 norm of the coordinator's change to the model, and its share of the model's own."""

    round: int
    norm: float
    share: float


class CheckRecord(Struct, frozen=True, forbid_unknown_fields=True):
    """What a site checked before it began a step, or before it signed the final model.

    Attributes:
        sums: The number of sums in its history. It has checked the newest one's total.
        replayed: Whether it worked out the broadcast, or the model, from that total.
        target_steps: The steps on the target since that sum, which it could only measure.
    """

    sums: int = 0
    replayed: bool = False
    target_steps: tuple[TargetStep, ...] = ()


class _Field(Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Entry:
    """One message. The attributes are the columns that are hashed, and the properties parse them.

    A property raises `ValueError` if its column is malformed.
    """

    time: str
    run: str
    round: int
    step: int
    sender: str
    recipient: str
    kind: str
    fields: str  # see `shapes`
    protection: str
    size: int
    sha256: str
    cohort: str = "[]"  # see `members`
    dp_mechanism: str = "none"  # see `noise`
    evidence: str = ""  # see `checked`; or in hex, a signed message or the head of the history
    attempt: int = 0

    @property
    def position(self) -> Position:
        """The sum, and the attempt at it, that the message belongs to."""
        return Position(self.round, self.step, self.attempt)

    def is_a(self, *kinds: type[Body]) -> bool:
        """Whether the message is of one of these kinds."""
        return any(self.kind == kind.kind() for kind in kinds)

    @property
    def shapes(self) -> list[tuple[str, tuple[int, ...]]]:
        """The name and shape of each thing that the message holds."""
        return [(f.name, f.shape) for f in msgspec.json.decode(self.fields, type=list[_Field])]

    @property
    def refusal(self) -> str | None:
        """The code with which a site refused, if this is a refusal in the site's own ledger."""
        shapes = self.shapes if self.is_a(Refusal) else []
        return shapes[0][0].partition(": ")[2] if shapes else None

    @property
    def is_withdrawal(self) -> bool:
        """Whether this is a site's notice, in its own ledger, that it leaves the run."""
        return self.refusal == Code.WITHDRAWN

    @property
    def members(self) -> list[str]:
        """The sites in the sum, as far as the sender had verified them."""
        return msgspec.json.decode(self.cohort, type=list[str])

    @property
    def checked(self) -> CheckRecord | None:
        """What the site had checked, if this is its first answer in a step, or its signature."""
        is_record = self.evidence.startswith("{")
        return msgspec.json.decode(self.evidence, type=CheckRecord) if is_record else None

    @property
    def noise(self) -> list[NoiseRecord]:
        """All the noise that the site had added by the time of this upload."""
        if self.dp_mechanism == "none":
            return []
        return msgspec.convert(json.loads(self.dp_mechanism), list[NoiseRecord])


def fields_column(shapes: Iterable[tuple[str, Sequence[int]]]) -> str:
    """Encode names and shapes for `Entry.fields`."""
    return json.dumps([{"name": name, "shape": shape} for name, shape in shapes])


def noise_column(records: Sequence[NoiseRecord] | None) -> str:
    """Encode a site's noise for `Entry.dp_mechanism`. None stands for a message without DP."""
    return "none" if records is None else json.dumps(msgspec.to_builtins(records))


def checks_column(record: CheckRecord | None) -> str:
    """Encode a site's checks for `Entry.evidence`."""
    return msgspec.json.encode(record).decode() if record else ""


def now() -> str:
    """Return the present time, for `Entry.time`."""
    return datetime.now(UTC).isoformat(timespec="milliseconds")
