"""A step of a round, declared once: what goes to the sites, what comes back, and what it reads.

The checks at a site, the egress gate, the accountant, `plan`, `audit` and the reports all read
these declarations, and no other description.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from secure_fed.protocols.fixed_point import Segment

EVALUATION = "evaluation"  # the last step of a round, and its release
EXTRACTOR = "extractor."  # begins the name of each of the extractor's tensors
TARGET_ROWS = "target rows"

_ITEM_BYTES = {"uint8": 1, "float16": 2, "float32": 4, "float64": 8, "int64": 8}


@dataclass(frozen=True)
class Summand:
    """One tensor that each site adds to a step's sum.

    A site's values must lie within ±`bound`, which also sets their precision. A `value` needs
    one. The other kinds take theirs from the study: an `update` is a change to parameters, a
    `statistic` a change to running statistics, and a `count` carries whole numbers exactly.
    A `total` is a sum over the rows, each within the sensitivity of the step's release (of the
    same name, if it has several). The compiler sets `modular`, under shared noise.

    With a `resolution`, each site rounds its values to multiples of it. Give one to any rate or
    mean: at full precision, a total of fractions whose denominators differ from site to site can
    be solved for each site's own fraction. A plain sum over rows needs none.
    """

    name: str
    shape: tuple[int, ...]
    bound: float = 0.0
    kind: Literal["value", "update", "statistic", "count", "total"] = "value"
    modular: bool = False
    resolution: float | None = None

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)


@dataclass(frozen=True)
class Field:
    """One tensor that the coordinator broadcasts. A site refuses any that differs from this.

    Its values are finite, and from `low` to `high` where those are given.
    """

    name: str
    meaning: str = ""
    shape: tuple[int, ...] = ()
    dtype: Literal["uint8", "float16", "float32", "float64", "int64"] = "float32"
    _: KW_ONLY
    low: float | None = None
    high: float | None = None
    after: str | None = None  # sent exactly when history has this step's sum in the same round
    optional: bool = False
    unit_rows: bool = False  # no row is longer than 1
    from_target: bool = False  # it tells of the target's data
    by_target_row: bool = False  # the first axis is the target's rows, and `shape` has the most
    part: Literal["model", "notes", "target"] = "notes"

    @property
    def nbytes(self) -> int:
        """Its largest size on the wire."""
        return _ITEM_BYTES[self.dtype] * math.prod(self.shape)

    def is_due(self, opened: Collection[str]) -> bool:
        """Whether it is sent, given the steps of this round whose sums have opened."""
        return self.after is None or self.after in opened


@dataclass(frozen=True)
class Release:
    """One use of a site's rows, made at most once in each round of its step.

    With `epochs` it is training, which is DP-SGD under DP. Without, it is a sum over the rows.
    Under DP, each row's part is clipped to an L2 norm of `sensitivity` (by default
    `privacy.clip_norm`), and noise is added for `share` of the budget. Releases with no share
    split what the others leave. A sensitivity of 0 declares a value that reads no row.

    A `local` release is not sent. The site keeps it to steer its later work, so it gets all of its
    noise from the site, even where noise is shared.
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
    """One secure sum of a round. The site's half answers it with its method of the same `name`.

    `meaning` completes "The sum of …" for people. The shared model is always broadcast, so
    `fields` lists only what goes with it.
    """

    name: str
    meaning: str = ""
    sums: Sequence[Summand] = ()
    _: KW_ONLY
    releases: Sequence[Release] = ()
    fields: Sequence[Field] = ()
    rounds: tuple[int, ...] | None = None  # None: every round
    # A step of the same round whose sum history must have. Its survivors form any groups.
    after: str | None = None
    # These take the place of `sums` in a study with enough sites for two groups in every round.
    group_sums: Sequence[Summand] = ()
    kept: Sequence[str] = ()  # summands of which a site's memory totals its own opened parts

    def is_due(self, round_: int) -> bool:
        """Whether this round has the step."""
        return self.rounds is None or round_ in self.rounds

    def release_of(self, summand: Summand) -> Release | None:
        """The release of that summand's name, or else the step's only one."""
        named = [each for each in self.releases if each.name == summand.name] or self.releases
        return named[0] if len(named) == 1 else None

    @property
    def segments(self) -> tuple[Segment, ...]:
        """`sums`, as the protocol takes them."""
        return _segments(self.sums)

    @property
    def by_group(self) -> tuple[Segment, ...]:
        """`group_sums`, as the protocol takes them."""
        return _segments(self.group_sums)

    @property
    def size(self) -> int:
        """The most values that a site uploads."""
        return sum(summand.size for summand in self.group_sums or self.sums)


def _segments(sums: Sequence[Summand]) -> tuple[Segment, ...]:
    return tuple(
        Segment(s.name, tuple(s.shape), s.bound, modular=s.modular, resolution=s.resolution)
        for s in sums
    )
