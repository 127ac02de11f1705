"""The records in which a method publishes results, for `metrics.json` and the reports."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import TypeGuard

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


class Chapter(Struct, tag=True, frozen=True):
    """The results of one of several analyses, or why it has none. Its files go in a folder."""

    name: str
    title: str
    results: Sequence["Result"] = ()
    problems: Sequence[str] = ()


Result = Section | Table | Listing | Forest | Curves | EffectCurves | Headline | Chapter


def files_in(results: Sequence[Result]) -> dict[PurePath, Table | Listing]:
    """Return the results that are written as files, by their paths within a run's folder."""
    files = {PurePath(PurePath(r.file).name): r for r in results if _is_file(r) and r.file}
    for chapter in (each for each in results if isinstance(each, Chapter)):
        files |= {chapter.name / path: own for path, own in files_in(chapter.results).items()}
    return files


def _is_file(result: Result) -> TypeGuard[Table | Listing]:
    return isinstance(result, Table | Listing)
