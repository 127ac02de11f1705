"""How a file was read, for its owner's eyes. None of it leaves the party."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

_OFTEN_MISSING = 0.25
_OFTEN_MISFIT = 0.05


@dataclass(frozen=True)
class ColumnTally:
    """Numbers of cells. `codes` are values far out of range that look like missing codes."""

    missing: int = 0
    unknown: int = 0
    out_of_range: int = 0
    censored: int = 0
    codes: frozenset[float] = frozenset()

    def __add__(self, other: "ColumnTally") -> "ColumnTally":
        return ColumnTally(
            self.missing + other.missing,
            self.unknown + other.unknown,
            self.out_of_range + other.out_of_range,
            self.censored + other.censored,
            self.codes | other.codes,
        )


@dataclass(frozen=True)
class Tally:
    """Of some rows. `flat` counts the images of over 8 bits that were left with no contrast."""

    rows: int = 0
    columns: Mapping[str, ColumnTally] = field(default_factory=dict)
    flat: int = 0

    def __add__(self, other: "Tally") -> "Tally":
        columns = dict(self.columns)
        for name, tally in other.columns.items():
            columns[name] = columns.get(name, ColumnTally()) + tally
        return Tally(self.rows + other.rows, columns, self.flat + other.flat)

    @property
    def is_flat(self) -> bool:
        """Whether most of the images lost their contrast."""
        return self.flat > self.rows / 2

    def share(self, count: int) -> str:
        """Of the rows, as a percentage that is 0% only for none."""
        return "<1%" if 0 < count < self.rows / 100 else f"{count / max(1, self.rows):.0%}"

    def lines(self) -> Iterator[tuple[str, bool]]:
        """One for each column, or for flat images, and whether any of its shares is high."""
        if self.flat:
            yield f"{self.share(self.flat)} of the images have almost no contrast", self.is_flat
        for name, of in self.columns.items():
            censored = f", {self.share(of.censored)} censored" if of.censored else ""
            line = (
                f"{name!r}: {self.share(of.missing)} missing, {self.share(of.unknown)} unknown, "
                f"{self.share(of.out_of_range)} out of range{censored}"
            )
            is_misfit = of.codes or max(of.unknown, of.out_of_range) > _OFTEN_MISFIT * self.rows
            yield line, bool(is_misfit or of.missing > _OFTEN_MISSING * self.rows)

    def misfits(self, *, scaled: bool = True) -> Iterator[str]:
        """A warning for each sign that the file and the study do not mean the same."""
        fate = "read as the range's end" if scaled else "used as it is"
        for name, of in self.columns.items():
            if of.unknown:
                yield (
                    f"{of.unknown} rows have a category of {name!r} that the study does not list; "
                    "they count as missing"
                )
            if of.codes:
                codes = ", ".join(f"{code:.12g}" for code in sorted(of.codes))
                yield (
                    f"{name!r} holds {codes}, far out of its range, and {fate}; "
                    f"if that means missing, list it in data.columns.{name}.missing"
                )
            elif of.out_of_range > _OFTEN_MISFIT * self.rows:
                yield (
                    f"{self.share(of.out_of_range)} of {name!r} is out of its range, and "
                    f"{fate}; check the column's units, or widen the range"
                )
        if self.is_flat:
            yield (
                f"{self.share(self.flat)} of the images have almost no contrast once brought to 8 "
                "bits; set data.window to the values that should be black and white"
            )
