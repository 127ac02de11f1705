"""What is published of a summary: `statistics.csv` and Table 1, with the same cells suppressed."""

import math
from collections.abc import Iterator

import numpy as np

from secure_fed.methods import Result, Section, Table, Terms
from secure_fed.methods.inference.limbs import Floats
from secure_fed.methods.inference.study import small_cells
from secure_fed.methods.statistics import suppression
from secure_fed.methods.statistics.ranges import as_date, rounded_range
from secure_fed.methods.statistics.summary import Summary
from secure_fed.methods.statistics.variables import Variables
from secure_fed.plan.results import Cell

FILE = "statistics.csv"
COLUMNS = ("column", "statistic", "level", "value")
WITHHELD = "–"

_COUNTS = ("count", "missing")
_SPREADS = ("sd", "mean_noise")  # of dates too, these are in days
_INDENT = "    "


class Published:
    """Each figure has an entry for each heading, which is NaN if it is suppressed or unknown."""

    def __init__(self, terms: Terms, summary: Summary) -> None:
        self._terms, self._of, self._summary = terms, Variables(terms.data), summary
        self._least, self._unit = terms.options.min_cell, terms.unit if terms.private else "row"
        self._rows = np.where(self._hidden(summary.rows), np.nan, summary.rows)
        self._figures: dict[str, dict[str, Floats]] = {}
        self._levels: dict[str, Floats] = {}
        self.ranges: dict[str, tuple[float, float]] = {}
        for place, name in enumerate(self._of.numbers):
            self._add_number(place, name)
        for name, table in summary.categories.items():
            self._add_categories(name, table)

    def _hidden(self, counts: Floats) -> suppression.Mask:
        """Noised counts do not add up, so under DP no cell is hidden to cover another."""
        if self._terms.private:
            return suppression.is_small(counts, self._least)
        return suppression.hidden_counts(self._summary.rows, counts[:, None], self._least)[:, 0]

    def _add(self, name: str, counts: Floats, **more: Floats) -> suppression.Mask:
        hidden, missing = self._hidden(counts), (self._summary.rows - counts).clip(min=0)
        figures = {"count": counts, "missing": missing} | more
        self._figures[name] = {key: np.where(hidden, np.nan, v) for key, v in figures.items()}
        return hidden

    def _add_number(self, place: int, name: str) -> None:
        found, noise = self._summary, self._summary.noise_in_means
        more = {"mean": found.means[:, place], "sd": found.deviations[:, place]}
        more |= dict(zip(("q1", "median", "q3"), found.quartiles[:, place].T, strict=True))
        more |= {} if noise is None else {"mean_noise": noise[:, place]}
        counts, (low, high) = found.counts[:, place], found.ends[place]
        tells = self._is_small_flag(counts, more["mean"], more["sd"])
        hidden = self._add(name, counts, **{k: np.where(tells, np.nan, v) for k, v in more.items()})
        if low < high and not hidden[0]:
            self.ranges[name] = rounded_range(low, high, self._of.numbers[name])

    def _is_small_flag(self, counts: Floats, means: Floats, deviations: Floats) -> suppression.Mask:
        """The mean of a column of 0s and 1s is a count, and may be a small one."""
        ones = np.nan_to_num(counts * means)
        squares = (counts[0] - 1) * deviations[0] ** 2 + ones[0] * means[0]
        if self._terms.private or not math.isclose(squares, ones[0], rel_tol=1e-9):
            return np.zeros(len(counts), bool)
        table = np.stack([counts - ones, ones], 1).round()
        return np.asarray(suppression.hidden_cells(table, self._least).any(1))

    def _add_categories(self, name: str, table: Floats) -> None:
        whole_lines = self._add(name, table.sum(1))[:, None]
        hidden = suppression.is_small(table, self._least)
        if not self._terms.private:
            hidden = suppression.hidden_cells(table, self._least, whole_lines)
        self._levels[name] = np.where(hidden, np.nan, table)

    @property
    def _names(self) -> list[str]:
        """In the order of the coordinator's study."""
        return list(dict.fromkeys([*self._of.data.columns, *self._figures]))

    def _is_date(self, name: str) -> bool:
        return name in self._of.data.columns and bool(self._of.data.columns[name].dates)

    def results(self) -> list[Result]:
        """For the report, and the file."""
        headings = [heading or "All" for heading in self._of.headings]
        covered = "" if self._terms.private else ", with enough others that no total gives it away"
        text = (
            f"A figure that rests on fewer than {self._least} {self._unit}s is suppressed "
            f"({WITHHELD}){covered}. Counts of none, and of missing values, are shown. "
            f"{small_cells(self._terms)}"
        )
        caption = (
            "SD is the standard deviation. Percentages are of the values that are not missing."
        )
        return [
            Section("Table 1", [text]),
            Table(["", *headings], list(self._table()), caption),
            Table(COLUMNS, list(self._file()), file=FILE),
        ]

    def _file(self) -> Iterator[list[Cell]]:
        of, label = self._of, self._of.data.label
        if label not in self._figures:
            yield [label, "count", "", self._cell("", "count", self._rows[0])]
            yield [label, "missing", "", 0]
            for group, rows in zip(of.groups, self._rows[1:], strict=True):
                yield [label, "count", group, self._cell("", "count", rows)]
        for place, heading in enumerate(of.headings):
            for name in self._names:
                for key, values in self._figures[name].items():
                    yield [name, key, heading, self._cell(name, key, values[place])]
                for number, category in enumerate(of.categories.get(name, ())):
                    level = f"{category} | {heading}" if heading else category
                    count = self._levels[name][place, number]
                    yield [name, "count", level, self._cell(name, "count", count)]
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
        yield [f"{self._unit.capitalize()}s", *map(_count, self._rows)]
        for name in self._names:
            figures = self._figures[name]
            if name in self._levels:
                yield [f"{name}, n (%)", *[""] * len(self._rows)]
                for category, counts in zip(
                    self._of.categories[name], self._levels[name].T, strict=True
                ):
                    yield [_INDENT + category, *map(_share, counts, figures["count"])]
            else:
                yield from self._number_lines(name, figures)
            parts = 1 + len(self._of.categories.get(name, [name]))  # each has its own noise
            if (figures["missing"] > 2.5 * self._summary.noise * math.sqrt(parts)).any():
                yield [f"{_INDENT}missing", *map(_count, figures["missing"])]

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
