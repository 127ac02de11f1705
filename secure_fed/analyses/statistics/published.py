"""What is published of a summary: `statistics.csv` and Table 1, with the same cells suppressed."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from secure_fed.analyses.inference.limbs import Floats, Mask
from secure_fed.analyses.inference.small_cells import is_small, seen_by_coordinator
from secure_fed.analyses.statistics import suppression
from secure_fed.analyses.statistics.ranges import as_date, rounded_range
from secure_fed.analyses.statistics.summary import Summary
from secure_fed.analyses.statistics.variables import Variables
from secure_fed.methods import Headline, Result, Section, Table, Terms
from secure_fed.plan.results import Cell

FILE = "statistics.csv"
COLUMNS = ("column", "statistic", "level", "value")
WITHHELD = "–"

_COUNTS = ("count", "missing")
_SPREADS = ("sd", "mean_noise")  # of dates too, these are in days
_TAILS = {"q1": 0.25, "median": 0.5, "q3": 0.25}  # the share of the values on the shorter side
_FLAG = ("0", "1")
_INDENT = "    "


class PublishedStatistics:
    """The published figures. Each has a value for each heading, or NaN if it is withheld."""

    def __init__(self, terms: Terms, summary: Summary) -> None:
        self._terms, self._of, self._summary = terms, Variables(terms.data), summary
        self._least = terms.privacy.min_cell
        self._hidden_groups = is_small(summary.rows, self._least)
        if not terms.private:
            self._hidden_groups = suppression.hidden_groups(summary.rows, self._least)
        self._rows = np.where(self._hidden_groups, np.nan, summary.rows)
        self._figures: dict[str, dict[str, Floats]] = {}
        self._levels: dict[str, dict[str, Floats]] = {}
        self.ranges: dict[str, tuple[float, float]] = {}
        for place, name in enumerate(self._of.numbers):
            self._add_number(place, name)
        for name, table in summary.categories.items():
            self._add_counts(name, self._of.categories[name], table)

    def _add_counts(self, name: str, categories: Sequence[str], table: Floats) -> Floats:
        """Add a column's counts, with missing values as a category. Return the table shown."""
        counts = table.sum(1)
        table = np.column_stack([table, (self._summary.rows - counts).clip(min=0)])
        if self._terms.private:  # noised counts do not add up, so no cell has to cover another
            hidden = is_small(table, self._least) | is_small(counts, self._least)[:, None]
            is_count_hidden = is_small(counts, self._least)
        else:
            hidden = suppression.hidden_cells(table, self._least)
            is_count_hidden = hidden[:, -1] | is_small(counts, self._least)
            hidden[:, -1] = is_count_hidden
        shown = np.where(hidden, np.nan, table)
        counts = np.where(is_count_hidden, np.nan, counts)
        self._figures[name] = {"count": counts, "missing": shown[:, -1]}
        if categories:
            self._levels[name] = dict(zip(categories, shown[:, :-1].T, strict=True))
        return shown

    def _add_number(self, place: int, name: str) -> None:
        found, noise = self._summary, self._summary.noise_in_means
        counts, ones, (low, high) = found.counts[:, place], found.ones[:, place], found.ends[place]
        if np.isnan(ones[0]):
            self._add_counts(name, (), counts[:, None])
            hidden = self._hidden_moments(place)
        else:
            table = np.column_stack([counts - ones, ones])
            hidden = np.isnan(self._add_counts(name, _FLAG, table)[:, :-1].sum(1))
            hidden |= np.isnan(self._figures[name]["count"])
        more = {"mean": found.means[:, place], "sd": found.deviations[:, place]}
        for (key, share), values in zip(_TAILS.items(), found.quartiles[:, place].T, strict=True):
            has_tail = (share * counts >= self._least) | (self._least == 1) | self._terms.private
            more[key] = np.where(has_tail, values, np.nan)
        more |= {} if noise is None else {"mean_noise": noise[:, place]}
        figures = {key: np.where(hidden, np.nan, values) for key, values in more.items()}
        if not self._terms.private and np.isnan(self._figures[name]["count"][~hidden]).any():
            figures |= _rounded(figures, counts, self._least)
        self._figures[name] |= figures
        if low < high and not hidden[0]:
            self.ranges[name] = rounded_range(low, high, self._of.numbers[name])

    def _hidden_moments(self, place: int) -> Mask:
        found = self._summary
        counts, varies = found.counts[:, place], found.deviations[:, place] > 0
        if found.is_thin is None:
            return is_small(counts, self._least)
        is_thin = found.is_thin[:, place]
        return suppression.hidden_moments(counts, is_thin, varies, self._hidden_groups, self._least)

    @property
    def _names(self) -> list[str]:
        """The columns' names, in the order of the coordinator's study."""
        return list(dict.fromkeys([*self._of.data.columns, *self._figures]))

    def _is_date(self, name: str) -> bool:
        return name in self._of.data.columns and bool(self._of.data.columns[name].dates)

    def results(self) -> list[Result]:
        """Return the headline, Table 1 and `statistics.csv`."""
        headings = [heading or "All" for heading in self._of.headings]
        covered = (
            ", with enough others that no total gives it away. A median or a quartile needs that "
            "many on each side"
        ) * (not self._terms.private)
        text = (
            f"A figure that rests on fewer than {self._least} patients is suppressed "
            f"({WITHHELD}){covered}. {seen_by_coordinator(self._terms)}"
        )
        caption = (
            "SD is the standard deviation. Percentages are of the values that are not missing."
        )
        return [
            self._headline(),
            Section("Table 1", [text]),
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
        if label not in self._figures:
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
            if tuple(levels) == _FLAG:
                yield [f"{name} = 1, n (%)", *map(_share, levels["1"], figures["count"])]
            elif levels:
                yield [f"{name}, n (%)", *[""] * len(self._rows)]
                for category, counts in levels.items():
                    yield [_INDENT + category, *map(_share, counts, figures["count"])]
            else:
                yield from self._number_lines(name, figures)
            parts = 1 + len(self._of.categories.get(name, [name]))  # each has its own noise
            has_gaps = figures["missing"] > 2.5 * self._summary.noise * math.sqrt(parts)
            if has_gaps.any() or (np.isnan(figures["missing"][0]) and not self._terms.private):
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


def _rounded(figures: dict[str, Floats], counts: Floats, least: int) -> dict[str, Floats]:
    """Round means and deviations whose count is hidden, since all their digits would give it."""
    spreads = np.fmax(figures["sd"], np.abs(figures["mean"] - figures["mean"][0]))
    wanted = np.nan_to_num(spreads * np.minimum(least / counts.clip(min=1), 0.3))
    units = 10 ** np.log10(np.where(wanted > 0, wanted, 1)).round()
    return {
        key: np.where(wanted > 0, (figures[key] / units).round() * units, figures[key])
        for key in ("mean", "sd")
    }


def _count(count: float) -> str:
    return WITHHELD if math.isnan(count) else f"{count:,.0f}"


def _share(count: float, total: float) -> str:
    return f"{count:,.0f} ({count / total:.1%})" if count >= 0 and total > 0 else _count(count)
