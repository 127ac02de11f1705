"""What a method may publish beside its model: plain data, for `metrics.json` and the report."""

from collections.abc import Sequence

from msgspec import Struct

Cell = str | int | float | None


class Section(Struct, tag=True, frozen=True):
    """A heading of the report, and the paragraphs under it."""

    title: str
    paragraphs: Sequence[str] = ()


class Table(Struct, tag=True, frozen=True):
    """Shown in the report or, with `file`, written to the run's folder as CSV under that name."""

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
    """A forest plot. `ratios` have a logarithmic axis, on which no effect is 1."""

    measure: str
    estimates: Sequence[Estimate]
    ratios: bool
    caption: str = ""


class Curve(Struct, frozen=True):
    """A share at each of some times. `low` and `high` may be empty."""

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
    """Several curves in one plot. Each steps to its values or, if `joined`, runs straight to them.

    `ticks` are the times to mark on the axis, if the usual ones will not do.
    """

    time: str
    measure: str
    curves: Sequence[Curve]
    caption: str = ""
    joined: bool = False
    ticks: Sequence[float] = ()


class Headline(Struct, tag=True, frozen=True):
    """The figures at the top of a report, each with its label, such as ("148", "events").

    `sites` is the number of sites whose rows the results rest on, or None if that is not known.
    """

    figures: Sequence[tuple[str, str]]
    sites: int | None = None


Result = Section | Table | Listing | Forest | Curves | Headline
