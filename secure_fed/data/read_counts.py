"""Counts of how a file was read, which are shown to its owner and never leave the party."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from secure_fed.data.signal_counts import SignalCounts
from secure_fed.data.text_counts import TextCounts
from secure_fed.tasks.base import FEW_OUTSIDE

_OFTEN_MISSING = 0.25
_OFTEN_MISFIT = 0.05


@dataclass(frozen=True)
class ColumnCounts:
    """Counts of one column's odd cells. `codes` are outliers that look like missing codes."""

    missing: int = 0
    unknown: int = 0
    out_of_range: int = 0
    censored: int = 0
    codes: frozenset[float] = frozenset()
    merged: int = 0  # cells that the study does not list, and that count as its catch-all
    off_scale: int = 0  # numbers that are several times too large or too small for the range

    def __add__(self, other: "ColumnCounts") -> "ColumnCounts":
        return ColumnCounts(
            self.missing + other.missing,
            self.unknown + other.unknown,
            self.out_of_range + other.out_of_range,
            self.censored + other.censored,
            self.codes | other.codes,
            self.merged + other.merged,
            self.off_scale + other.off_scale,
        )


@dataclass(frozen=True)
class ReadCounts:
    """Counts of what was read from a file, or from a piece of it."""

    rows: int = 0  # without the unlabelled ones
    columns: Mapping[str, ColumnCounts] = field(default_factory=dict)
    flat: int = 0  # images of over 8 bits that were left with no contrast
    unlabelled: int = 0  # rows that were left out for lack of a label
    layout: str = ""  # where a table's header is, and what separates its cells
    signals: SignalCounts = field(default_factory=SignalCounts)
    texts: TextCounts = field(default_factory=TextCounts)

    def __add__(self, other: "ReadCounts") -> "ReadCounts":
        columns = dict(self.columns)
        for name, tally in other.columns.items():
            columns[name] = columns.get(name, ColumnCounts()) + tally
        flat, unlabelled = self.flat + other.flat, self.unlabelled + other.unlabelled
        layout, signals = self.layout or other.layout, self.signals + other.signals
        rows, texts = self.rows + other.rows, self.texts + other.texts
        return ReadCounts(rows, columns, flat, unlabelled, layout, signals, texts)

    @property
    def is_flat(self) -> bool:
        """Whether most of the images lost their contrast."""
        return self.flat > self.rows / 2

    def share(self, count: int) -> str:
        """Return a count as a percentage of the rows, which is `0%` only for a count of 0."""
        return "<1%" if 0 < count < self.rows / 100 else f"{count / max(1, self.rows):.0%}"

    def lines(self) -> Iterator[tuple[str, bool]]:
        """Yield a line of summary for each column or problem, and whether it needs attention."""
        if self.unlabelled:
            is_high = self.unlabelled > _OFTEN_MISSING * (self.rows + self.unlabelled)
            yield f"{self.unlabelled:,} more rows have no outcome, and are left out", is_high
        yield from ((line, True) for line in self.signals.misfits(self.rows))
        yield from self.texts.lines(self.rows)
        if self.flat:
            yield f"{self.share(self.flat)} of the images have almost no contrast", self.is_flat
        for name, of in self.columns.items():
            censored = f", {self.share(of.censored)} censored" if of.censored else ""
            merged = f", {self.share(of.merged)} counted as any other" if of.merged else ""
            line = (
                f"{name!r}: {self.share(of.missing)} missing, {self.share(of.unknown)} unknown, "
                f"{self.share(of.out_of_range)} out of range{censored}{merged}"
            )
            is_misfit = of.codes or of.unknown > _OFTEN_MISFIT * self.rows or self._is_outside(of)
            yield line, bool(is_misfit or max(of.missing, of.merged) > _OFTEN_MISSING * self.rows)

    def _is_outside(self, of: ColumnCounts) -> bool:
        """Return whether more cells are out of range than the few that `init` leaves out."""
        return of.out_of_range > max(_OFTEN_MISFIT * self.rows, min(FEW_OUTSIDE, self.rows / 3))

    def refusals(self) -> Iterator[str]:
        """Yield a problem for each column whose categories or units are clearly not the study's."""
        yield from self.signals.refusals(self.rows)
        for name, of in self.columns.items():
            if of.unknown > max(FEW_OUTSIDE, self.rows / 2):
                yield (
                    f"most of {name!r} is none of the study's categories; spell them as "
                    f"data.columns.{name}.categories does, or list them there"
                )
            if of.off_scale > max(FEW_OUTSIDE, 0.9 * (self.rows - of.missing)):
                yield (
                    f"nearly all of {name!r} is far out of its range, as if it were in other "
                    f"units; convert the column, or widen data.columns.{name}.range"
                )

    def misfits(self, *, scaled: bool = True) -> Iterator[str]:
        """Yield a warning for each sign that the file does not mean what the study assumes."""
        yield from self.signals.misfits(self.rows)
        yield from (line for line, _ in self.texts.lines(self.rows))
        fate = "read as the range's end" if scaled else "used as it is"
        if self.unlabelled:
            yield f"{self.unlabelled:,} rows have no outcome, and are left out"
        for name, of in self.columns.items():
            if of.unknown:
                yield (
                    f"{of.unknown} rows have a category of {name!r} that the study does not list; "
                    "they count as missing"
                )
            if of.merged > _OFTEN_MISSING * self.rows:
                yield (
                    f"{self.share(of.merged)} of {name!r} is not listed, and counts as any other; "
                    "check that this file spells the categories as the study does"
                )
            if of.codes:
                codes = ", ".join(f"{code:.12g}" for code in sorted(of.codes))
                yield (
                    f"{name!r} holds {codes}, far out of its range, and {fate}; "
                    f"if that means missing, list it in data.columns.{name}.missing"
                )
            elif self._is_outside(of):
                yield (
                    f"{self.share(of.out_of_range)} of {name!r} is out of its range, and "
                    f"{fate}; check the column's units, or widen the range"
                )
        if self.is_flat:
            yield (
                f"{self.share(self.flat)} of the images have almost no contrast once brought to 8 "
                "bits; set data.window to the values that should be black and white"
            )
