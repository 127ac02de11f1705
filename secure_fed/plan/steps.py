"""A step of a round, declared once: what goes to the sites, what comes back, and what it reads.

The checks at a site, the egress gate, the accountant, `plan`, `audit` and the reports all read
these declarations, and no other description.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from secure_fed.protocols.fixed_point import Segment

EVALUATION = "evaluation"  # the step that sums over held-out rows, and its release
EXTRACTOR = "extractor."  # begins the name of each of the extractor's tensors
TARGET_ROWS = "target rows"

_ITEM_BYTES = {"uint8": 1, "float16": 2, "float32": 4, "float64": 8, "int64": 8}


@dataclass(frozen=True)
class Summand:
    """One tensor that each site adds to a step's sum.

    Attributes:
        name: The key under which the site's code returns it.
        shape: The tensor's shape.
        bound: A site's values must lie within ±`bound`, which also sets their precision.
        kind: A `value` needs a `bound`, and the other kinds take theirs from the study. An
            `update` is a change to parameters, a `statistic` is a change to running statistics,
            and a `count` carries whole numbers exactly. A `total` is the sum over the rows of the
            step's release (the one of the same name, if the step has several). A `test` holds
            counts that nobody sees: its sum opens as 1 where the total count is 0 or at least
            `least`, and as 0 where it lies between.
        modular: Whether only the sum has to fit. The compiler sets it, under shared noise.
        resolution: Each site rounds its values to multiples of this. Give one to any rate or
            mean, or the total could be solved for each site's own fraction.
        least: For a `test`, the smallest total count above 0 that passes.
    """

    name: str
    shape: tuple[int, ...]
    bound: float = 0.0
    kind: Literal["value", "update", "statistic", "count", "total", "test"] = "value"
    modular: bool = False
    resolution: float | None = None
    least: int | None = None

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    @property
    def uploaded(self) -> int:
        """The number of values that it takes in an upload, which for a `test` is many more."""
        return self.size if self.least is None else _segments([self])[0].words


@dataclass(frozen=True)
class Field:
    """One tensor that the coordinator broadcasts. A site refuses any that differs from this.

    Attributes:
        name: Its key in the coordinator's `model` or `carry`, and in the site's `StepInput`.
        meaning: What it holds, in words for `plan` and `audit`.
        shape: The tensor's shape.
        dtype: The tensor's type. Its values must be finite.
        low: The least value allowed, if there is one.
        high: The greatest value allowed, if there is one.
        after: If this names a step, the field is sent only once that sum has opened in the round.
        optional: Whether the coordinator may leave it out.
        unit_rows: Whether each row must have an L2 norm of at most 1.
        from_target: Whether it reveals something of the target's data.
        by_target_row: Whether its first axis is the target's rows. `shape` then gives the most.
        part: The part of the broadcast that carries it.
    """

    name: str
    meaning: str = ""
    shape: tuple[int, ...] = ()
    dtype: Literal["uint8", "float16", "float32", "float64", "int64"] = "float32"
    _: KW_ONLY
    low: float | None = None
    high: float | None = None
    after: str | None = None
    optional: bool = False
    unit_rows: bool = False
    from_target: bool = False
    by_target_row: bool = False
    part: Literal["model", "notes", "target"] = "notes"

    @property
    def nbytes(self) -> int:
        """The tensor's largest size on the wire."""
        return _ITEM_BYTES[self.dtype] * math.prod(self.shape)

    def is_due(self, opened: Collection[str]) -> bool:
        """Return whether it is sent, given the steps of this round whose sums have opened."""
        return self.after is None or self.after in opened


@dataclass(frozen=True)
class Release:
    """One use of a site's rows, made at most once in each round of its step.

    Attributes:
        name: The name that the site's code passes to `rows.fit`, `rows.total` or `rows.gradient`.
        meaning: What it computes, in words for `plan` and `audit`.
        epochs: If given, the release is training (DP-SGD under DP). Otherwise it is a sum of rows.
        sensitivity: The L2 norm to which DP clips each row's part. The default is
            `privacy.clip_norm`, and 0 declares a value that reads no row.
        share: Its share of the privacy budget. Releases with none split what the others leave.
        local: Whether the result stays at the site, which then adds all of its noise by itself.
    """

    name: str
    meaning: str = ""
    _: KW_ONLY
    epochs: int | None = None
    sensitivity: float | None = None
    share: float | None = None
    local: bool = False


@dataclass(frozen=True)
class Step:
    """One secure sum of a round.

    Attributes:
        name: The name of the function of the site's class that answers this step.
        meaning: Words that complete "The sum of …", for `plan` and `audit`.
        sums: The tensors that each site adds.
        releases: The uses that the step makes of a site's rows.
        fields: The tensors that the coordinator broadcasts beside the shared model.
        rounds: The rounds that have this step, counted from 1. The default is every round.
        after: An earlier step of the round, whose sum must have opened first.
        group_sums: These replace `sums` if the survivors of `after` can always form two groups.
        kept: Summands for which a site's `memory` keeps the total of its own opened parts.

    Examples:
        >>> totals = Summand("ages", (2,), kind="total")
        >>> step = Step("ages", "counts and ages", [totals], releases=[Release("ages")])
        >>> step.size, step.release_of(totals).name
        (2, 'ages')
    """

    name: str
    meaning: str = ""
    sums: Sequence[Summand] = ()
    _: KW_ONLY
    releases: Sequence[Release] = ()
    fields: Sequence[Field] = ()
    rounds: tuple[int, ...] | None = None
    after: str | None = None
    group_sums: Sequence[Summand] = ()
    kept: Sequence[str] = ()

    def is_due(self, round_: int) -> bool:
        """Return whether this round has the step."""
        return self.rounds is None or round_ in self.rounds

    def release_of(self, summand: Summand) -> Release | None:
        """Return the release that has this summand's name, or else the step's only release."""
        named = [each for each in self.releases if each.name == summand.name] or self.releases
        return named[0] if len(named) == 1 else None

    @property
    def has_tests(self) -> bool:
        """Whether it tests any counts."""
        return any(summand.kind == "test" for summand in self.sums)

    @property
    def segments(self) -> tuple[Segment, ...]:
        """The `sums`, in the form that the aggregation protocol takes."""
        return _segments(self.sums)

    @property
    def by_group(self) -> tuple[Segment, ...]:
        """The `group_sums`, in the form that the aggregation protocol takes."""
        return _segments(self.group_sums)

    @property
    def size(self) -> int:
        """The most values that a site uploads."""
        return sum(summand.uploaded for summand in self.group_sums or self.sums)


def _segments(sums: Sequence[Summand]) -> tuple[Segment, ...]:
    return tuple(
        Segment(s.name, tuple(s.shape), s.bound, 32, s.modular, s.resolution, s.least) for s in sums
    )
