"""What is published of a summary: `statistics.csv` and Table 1, with the same cells suppressed."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from secure_fed.analyses.inference.limbs import Floats
from secure_fed.analyses.statistics.ranges import as_date, rounded_range
from secure_fed.analyses.statistics.summary import FLAG, Summary
from secure_fed.analyses.statistics.variables import Variables
from secure_fed.methods import Headline, Result, Section, Table, Terms
from secure_fed.plan.results import Cell

FILE = "statistics.csv"
COLUMNS = ("column", "statistic", "level", "value")
WITHHELD = "–"

_COUNTS = ("count", "missing")
_SPREADS = ("sd", "mean_noise")  # of dates too, these are in days
_QUARTILES = ("q1", "median", "q3")
_INDENT = "    "


class PublishedStatistics:
    """The published figures. Each has a value for each heading, or NaN if it is withheld."""

    def __init__(self, terms: Terms, summary: Summary) -> None:
        self._terms, self._of, self._summary = terms, Variables(terms.data), summary
        self._least, self._rows = terms.privacy.min_cell, summary.rows
        self._figures: dict[str, dict[str, Floats]] = {}
        self._levels: dict[str, dict[str, Floats]] = {}
        self.ranges: dict[str, tuple[float, float]] = {}
        for name, own in summary.counts.items():
            self._figures[name] = {"count": own.present, "missing": own.table[:, -1]}
            self._levels[name] = dict(zip(own.levels, own.table.T, strict=False))
        for place, (name, declared) in enumerate(self._of.numbers.items()):
            figures, (low, high) = self._figures[name], summary.ends[place]
            figures |= {"mean": summary.means[:, place], "sd": summary.deviations[:, place]}
            figures |= zip(_QUARTILES, summary.quartiles[:, place].T, strict=True)
            if summary.noise_in_means is not None:
                figures["mean_noise"] = summary.noise_in_means[:, place]
            if low < high:
                self.ranges[name] = rounded_range(low, high, declared)

    @property
    def _names(self) -> list[str]:
        """The columns' names, in the order of the coordinator's study."""
        return list(dict.fromkeys([*self._of.data.columns, *self._figures]))

    def _is_date(self, name: str) -> bool:
        return name in self._of.data.columns and bool(self._of.data.columns[name].dates)

    def results(self) -> list[Result]:
        """Return the headline, Table 1 and `statistics.csv`."""
        headings = [heading or "All" for heading in self._of.headings]
        text = [
            f"A figure that rests on fewer than {self._least} patients is suppressed "
            f"({WITHHELD}). The coordinator saw small cells only with DP's noise."
        ]
        if not self._terms.private:
            text = [
                f"A count under the limit is shown as <{self._least}. A dash ({WITHHELD}) stands "
                "for a figure that would give such a count away, or that would rest on a few "
                "patients, on an outlier, or on fewer than three sites. None of these figures was "
                "summed, so the coordinator did not see them either.",
                f"Medians and quartiles are estimated from bins of {self._least} patients or more. "
                "Where a column's number of missing values is hidden, its mean and deviation are "
                "close estimates too.",
            ]
        caption = (
            "SD is the standard deviation. Percentages are of the values that are not missing."
        )
        return [
            self._headline(),
            Section("Table 1", text),
            Table(["", *headings], list(self._table()), caption),
            Table(COLUMNS, list(self._file()), file=FILE),
        ]

    def _headline(self) -> Headline:
        about, data = "about " * self._terms.private, self._of.data
        labels = ["patients", *(f"with {heading}" for heading in self._of.headings[1:])]
        shown = [0, 2] if data.time or len(self._of.groups) == 2 else [0]  # the event's group
        figures = [(about + _count(self._rows[place]), labels[place]) for place in shown]
        return Headline(figures, None if self._terms.private else len(self._terms.sites))

    def _file(self) -> Iterator[list[Cell]]:
        of, label = self._of, self._of.data.label
        if label and label not in self._figures:
            yield [label, "count", "", self._cell("", "count", self._rows[0])]
            yield [label, "missing", "", 0]
            for group, rows in zip(of.groups, self._rows[1:], strict=True):
                yield [label, "count", group, self._cell("", "count", rows)]
        for place, heading in enumerate(of.headings):
            for name in self._names:
                for key, values in self._figures[name].items():
                    yield [name, key, heading, self._cell(name, key, values[place])]
                for category, counts in self._levels.get(name, {}).items():
                    level = f"{category} | {heading}" if heading else category
                    yield [name, "count", level, self._cell(name, "count", counts[place])]
                own = self._summary.counts[name]
                for category in itertools.compress(own.levels, own.is_few[place]):
                    level = f"{category} | {heading}" if heading else category
                    yield [name, "count_under", level, self._least]
                if own.is_few[place, -1]:
                    yield [name, "missing_under", heading, self._least]
        for name, ends in self.ranges.items():
            for key, end in zip(("range_low", "range_high"), ends, strict=True):
                yield [name, key, "", self._cell(name, key, end)]

    def _cell(self, name: str, key: str, value: float) -> Cell:
        if math.isnan(value):
            return None
        if key in _COUNTS:
            return int(value)
        if self._is_date(name) and key not in _SPREADS:
            return as_date(value).isoformat()
        return float(f"{value:.12g}")

    def _table(self) -> Iterator[list[str]]:
        yield ["Patients", *map(_count, self._rows)]
        for name in self._names:
            figures, levels = self._figures[name], self._levels.get(name, {})
            if tuple(levels) == FLAG:
                yield [f"{name} = 1, n (%)", *self._shares(name, 1)]
            elif levels:
                yield [f"{name}, n (%)", *[""] * len(self._rows)]
                for place, category in enumerate(levels):
                    yield [_INDENT + category, *self._shares(name, place)]
            else:
                yield from self._number_lines(name, figures)
            parts = 1 + len(self._of.categories.get(name, [name]))  # each has its own noise
            has_gaps = figures["missing"] > 2.5 * self._summary.noise * math.sqrt(parts)
            if has_gaps.any() or (np.isnan(figures["missing"][0]) and not self._terms.private):
                yield [f"{_INDENT}missing", *self._shares(name, -1)]

    def _shares(self, name: str, level: int) -> Iterator[str]:
        """Yield a level's count for each heading, with its percentage unless it is of gaps."""
        own = self._summary.counts[name]
        for count, total, is_few in zip(
            own.table[:, level], own.present, own.is_few[:, level], strict=True
        ):
            yield f"<{self._least}" if is_few else _share(count, total * (level >= 0))

    def _number_lines(self, name: str, figures: dict[str, Floats]) -> Iterator[list[str]]:
        spread = next((v for v in (figures["sd"][0], abs(figures["mean"][0])) if v > 0), 1.0)
        decimals = max(0, 1 - math.floor(math.log10(spread / 2)))

        def lines(form: str, *keys: str) -> Iterator[str]:
            for values in zip(*(figures[key] for key in keys), strict=True):
                cells = [self._cell(name, key, v) for key, v in zip(keys, values, strict=True)]
                texts = [
                    f"{c:,.{decimals}f}" if isinstance(c, float) else c or WITHHELD for c in cells
                ]
                yield WITHHELD if cells[0] is None else form.format(*texts)

        yield [f"{name}, mean (SD)", *lines("{} ({})", "mean", "sd")]
        yield [f"{_INDENT}median [quartiles]", *lines("{} [{} to {}]", "median", "q1", "q3")]


def _count(count: float) -> str:
    return WITHHELD if math.isnan(count) else f"{count:,.0f}"


def _share(count: float, total: float) -> str:
    return f"{count:,.0f} ({count / total:.1%})" if count >= 0 and total > 0 else _count(count)
