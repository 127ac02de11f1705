"""The records in which a method publishes results, for `metrics.json` and the reports."""

from collections.abc import Sequence

from msgspec import Struct

Cell = str | int | float | None


class Section(Struct, tag=True, frozen=True):
    """A heading of the report, and the paragraphs under it."""

    title: str
    paragraphs: Sequence[str] = ()


class Table(Struct, tag=True, frozen=True):
    """A table that the report shows. With `file`, it is instead written as CSV under that name."""

    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    caption: str = ""
    file: str | None = None


class Listing(Struct, tag=True, frozen=True):
    """Text that the report shows as it is. With `file`, it is also written to the run's folder."""

    text: str
    file: str | None = None


class Estimate(Struct, frozen=True):
    """One line of a forest plot. Its interval may be unknown."""

    name: str
    value: float
    low: float | None = None
    high: float | None = None


class Forest(Struct, tag=True, frozen=True):
    """A forest plot. With `ratios`, the axis is logarithmic, and 1 means no effect."""

    measure: str
    estimates: Sequence[Estimate]
    ratios: bool
    caption: str = ""


class Curve(Struct, frozen=True):
    """A share between 0 and 1 at each of `times`. `low` and `high` give an optional band."""

    name: str
    times: Sequence[float]
    values: Sequence[float]
    low: Sequence[float] = ()
    high: Sequence[float] = ()

    def __post_init__(self) -> None:
        band = len(self.times) if self.low else 0
        if (len(self.values), len(self.low), len(self.high)) != (len(self.times), band, band):
            raise ValueError("a curve needs one value, and both ends of any band, at each time")


class Curves(Struct, tag=True, frozen=True):
    """Several curves in one plot, drawn as steps or, if `joined`, as straight lines.

    `ticks` are the times to mark on the axis, in place of the automatic ones.
    """

    time: str
    measure: str
    curves: Sequence[Curve]
    caption: str = ""
    joined: bool = False
    ticks: Sequence[float] = ()


class EffectLine(Struct, frozen=True):
    """An effect, and the ends of its band, at each of a plot's values."""

    name: str
    values: Sequence[float]
    low: Sequence[float]
    high: Sequence[float]


class EffectCurves(Struct, tag=True, frozen=True):
    """How an effect varies with a `variable`. With `ratios`, the axis is as in a forest plot."""

    variable: str
    measure: str
    at: Sequence[float]
    lines: Sequence[EffectLine]
    ratios: bool
    caption: str = ""

    def __post_init__(self) -> None:
        if any(len(n) != len(self.at) for e in self.lines for n in (e.values, e.low, e.high)):
            raise ValueError("a line needs one value, and both ends of its band, at each point")


class Headline(Struct, tag=True, frozen=True):
    """The figures at the top of a report, each with its label, such as ("148", "events").

    `sites` is the number of sites whose rows the results rest on, or None if that is not known.
    """

    figures: Sequence[tuple[str, str]]
    sites: int | None = None


Result = Section | Table | Listing | Forest | Curves | EffectCurves | Headline
