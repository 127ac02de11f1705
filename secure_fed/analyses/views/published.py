"""The tables of a weighted analysis: `balance.csv` and, for `statistics`, the weighted Table 1."""

import math
from collections.abc import Iterator

import numpy as np

from secure_fed.analyses.inference.halves import Arrays
from secure_fed.analyses.inference.limbs import Floats, Mask, join
from secure_fed.analyses.statistics import published as plain
from secure_fed.analyses.statistics.ranges import as_date
from secure_fed.analyses.views.tables import TableRow, WeightedTable
from secure_fed.methods import Headline, Result, Section, Table, Terms
from secure_fed.plan.results import Cell

BALANCE_FILE = "balance.csv"
BALANCE_COLUMNS = (
    "variable",
    *(
        f"{figure}_{when}"
        for when in ("before", "after")
        for figure in ("smd", "mean_treated", "mean_control", "sd_treated", "sd_control")
    ),
)
IMBALANCED = 0.1  # a standardised difference


class WeightedFigures:
    """The figures of a table, as (groups, rows), with NaN for a row that was withheld.

    Args:
        table: The table's layout.
        total: The opened sum `weighted_moments`.
        sites: The number of sites.
        with_overall: Whether to put all patients before the groups, if there are several.
    """

    def __init__(
        self, table: WeightedTable, total: Arrays, sites: int, *, with_overall: bool = False
    ) -> None:
        self.table, sums = table, join(total[table.name], sites).astype(np.float64)
        passed, self.hides_gaps = total[f"{table.name}_rows"] > 0
        if with_overall and len(sums) > 1:
            sums = np.concatenate([sums.sum(0)[None], sums])
        self._sums = np.where(passed[:, None, None], sums, np.nan)
        self.counts, self.weights, self._squares = np.moveaxis(self._sums[..., 0], 2, 0)
        self.ones = self._sums[..., 0, 1]  # a category's patients
        self._centres = np.array([row.centre for row in table.rows])

    @property
    def effective_sizes(self) -> Floats:
        """Each group's effective sample size, (Σw)² / Σw²."""
        return np.asarray(self.weights[:, 0] ** 2 / self._squares[:, 0].clip(min=1e-300))

    @property
    def is_share(self) -> Mask:
        """Which rows are of a category, or of a number that is always 0 or 1."""
        ones, squares = np.moveaxis(self._sums[:, :, 0, 1:].sum(0), 1, 0)
        ranges = [getattr(self.table.columns.get(r.column), "range", None) for r in self.table.rows]
        may_be = [each in (None, [0, 1]) for each in ranges]
        return np.asarray(np.isclose(ones, squares, 1e-9) & may_be)

    def means_and_deviations(self, *, weighted: bool) -> tuple[Floats, Floats]:
        """Return means, and deviations as in Austin and Stuart (2015). A share's is √(p(1 − p))."""
        size, first, second = np.moveaxis(self._sums[:, :, int(weighted)], 2, 0)
        with np.errstate(all="ignore"):
            means, lost = first / size, (self._squares / size**2 if weighted else 1 / size)
            variances = (second / size - means**2).clip(min=0) / (1 - lost * ~self.is_share)
        return means + self._centres, np.sqrt(variances)

    @property
    def errors(self) -> Floats:
        """The robust standard errors of the weighted means, with the weights taken as known."""
        size, first, second = np.moveaxis(self._sums[:, :, 2], 2, 0)
        means = self.means_and_deviations(weighted=True)[0] - self._centres
        squares = (second - 2 * means * first + means**2 * size).clip(min=0)
        with np.errstate(all="ignore"):
            return np.asarray(np.sqrt(squares) / self.weights)


def _cell(value: float) -> Cell:
    return float(f"{value:.12g}") if math.isfinite(value) else None


def _shown(value: float, row: TableRow, figures: WeightedFigures, deviation: float) -> str:
    """Write a mean as a percentage, a date, or a number with decimals that suit its deviation."""
    if not math.isfinite(value):
        return plain.WITHHELD
    if figures.is_share[figures.table.rows.index(row)]:
        return f"{value:.1%}"
    if figures.table.columns[row.column].dates:
        return as_date(value).isoformat()
    return f"{value:,.{_decimals(deviation)}f}"


def _decimals(deviation: float) -> int:
    return max(0, 1 - math.floor(math.log10(deviation / 2))) if 0 < deviation < math.inf else 2


def sizes_of(figures: WeightedFigures) -> Table:
    """Return the table of each group's patients, total weight and effective sample size."""
    columns = figures.counts[:, 0], figures.weights[:, 0], figures.effective_sizes
    rows = [
        [name or "All", f"{count:,.0f}", f"{weight:,.1f}", f"{size:,.0f}"]
        for name, count, weight, size in zip(figures.table.groups, *columns, strict=True)
    ]
    caption = "Unequal weights make a group as informative as one of its effective size."
    return Table(["Group", "Rows", "Total weight", "Effective size"], rows, caption)


def balance_of(figures: WeightedFigures) -> Iterator[Result]:
    """Yield the standardised differences between the treated and the others."""
    rows, stages = figures.table.rows, []
    for weighted in (False, True):
        means, deviations = figures.means_and_deviations(weighted=weighted)
        with np.errstate(all="ignore"):
            differences = (means[1] - means[0]) / np.sqrt(np.square(deviations).mean(0))
        stages.append(np.array([differences, *means[::-1], *deviations[::-1]]).T)
    listed, shown = list[list[Cell]](), list[list[Cell]]()
    for row, *both in list(zip(rows, *stages, strict=True))[1:]:
        listed.append([row.name, *map(_cell, np.concatenate(both))])
        shown.append([row.name])
        for difference, *means, deviation, _ in both:
            shown[-1] += [_shown(mean, row, figures, deviation) for mean in means]
            shown[-1].append(f"{difference:z.3f}" if math.isfinite(difference) else plain.WITHHELD)
    left = [
        row.name
        for row, own in zip(rows[1:], stages[1][1:], strict=True)
        if abs(own[0]) > IMBALANCED
    ]
    verdict = f"After weighting, no standardised difference is above {IMBALANCED}."
    if left:
        verdict = (
            f"After weighting, the standardised difference is still above {IMBALANCED} for "
            f"{', '.join(left)}. The weighted comparison may be confounded by that."
        )
    control, treated = figures.table.groups
    headings = [
        f"{each}, {when}" for when in ("before", "after") for each in (treated, control, "SMD")
    ]
    caption = (
        "Means and shares before and after weighting. SMD is the difference of the two means, over "
        "the root mean square of the two deviations. A dash stands for a row that would rest on "
        f"too few patients or sites, and was not summed. {BALANCE_FILE} has the figures."
    )
    yield from (Section("Balance", [verdict]), Table(["Variable", *headings], shown, caption))
    yield Table(BALANCE_COLUMNS, listed, file=BALANCE_FILE)


def weighted_statistics(terms: Terms, figures: WeightedFigures) -> Iterator[Result]:
    """Yield the weighted Table 1 and `statistics.csv`. `figures` begins with all patients."""
    table, (means, deviations) = figures.table, figures.means_and_deviations(weighted=True)
    headings, errors = ["", *table.groups][: len(means)], figures.errors
    order = list(dict.fromkeys([*terms.data.columns, *table.columns]))
    places = sorted(range(1, len(table.rows)), key=lambda n: order.index(table.rows[n].column))
    sizes = {"count": figures.counts[:, 0], "weight": figures.weights[:, 0]}
    listed: list[list[Cell]] = [
        [terms.data.label, key, heading, round(value) if key == "count" else _cell(value)]
        for key, values in sizes.items()
        for heading, value in zip(headings, values, strict=True)
    ]
    shown: list[list[Cell]] = [["Patients", *(f"{count:,.0f}" for count in sizes["count"])]]
    shown.append(["Total weight", *(f"{weight:,.1f}" for weight in sizes["weight"])])
    for place in places:
        row, is_share = table.rows[place], figures.is_share[place]
        shown.append([row.name + (", %" if is_share else ", mean (SD)")])
        for heading, mean, deviation, error in zip(
            headings, means[:, place], deviations[:, place], errors[:, place], strict=True
        ):
            spread = f" ({deviation:,.{_decimals(deviations[0, place])}f})"
            text = _shown(mean, row, figures, deviations[0, place])
            shown[-1].append(text + spread * (not is_share and math.isfinite(deviation)))
            found = {"mean": _cell(mean), "sd": _cell(deviation), "mean_error": _cell(error)}
            if row.category is not None:
                found = {"share": found["mean"], "share_error": found["mean_error"]}
            elif table.columns[row.column].dates and math.isfinite(mean):
                found["mean"] = text
            level = " | ".join(filter(None, (row.category, heading)))
            listed += [[row.column, key, level, value] for key, value in found.items()]
    text = (
        "Means, deviations and percentages are weighted, and are of the values that are not "
        f"missing. A dash stands for a figure that would rest on fewer than "
        f"{terms.privacy.min_cell} patients or on fewer than three sites, and was not summed. "
        f"{plain.FILE} also has the robust standard error of each mean and share."
    )
    yield Headline([(f"{sizes['count'][0]:,.0f}", "patients")], len(terms.sites))
    yield Section("Table 1, weighted", [text])
    yield Table(["", *(heading or "All" for heading in headings)], shown)
    yield Table(plain.COLUMNS, listed, file=plain.FILE)
