"""Statistics without DP. Every set of patients is tested before anything is summed over it."""

import itertools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cached_property

import numpy as np

from secure_fed.analyses.inference.count_tests import Grade, fails
from secure_fed.analyses.inference.halves import Arrays
from secure_fed.analyses.inference.limbs import Floats, Mask, join, mean_and_deviation
from secure_fed.analyses.inference.study import CELL_KINDS
from secure_fed.analyses.nesting import CohortPart
from secure_fed.analyses.solver import Request
from secure_fed.analyses.statistics import MOST_BINS, MOST_COUNTS, MOST_SEARCHES, spans_in_a_sum
from secure_fed.analyses.statistics.cells import EVERYONE, NO_OUTCOME, TestedCells
from secure_fed.analyses.statistics.distribution import Distribution
from secure_fed.analyses.statistics.moments import MomentTests, centre_of
from secure_fed.analyses.statistics.summary import FLAG, QUARTILES, Counts, Summary
from secure_fed.analyses.statistics.variables import Variables
from secure_fed.errors import InputError
from secure_fed.methods import Result, Section, Table, Terms
from secure_fed.plan.bins import Span, as_array, spans_of

STEPS = ("cells", "counts", "spans", "bins", "unusual", "moments")


class ExactStatistics:
    """What to ask for next, and in the end the statistics, given each step's `opened` sums."""

    def __init__(self, terms: Terms, opened: Callable[[str], list[Arrays]]) -> None:
        self._terms, self._of, self._least = terms, Variables(terms.data), terms.privacy.min_cell
        self._sums = {step: opened(step) for step in STEPS}

    @cached_property
    def _cells(self) -> TestedCells:
        return TestedCells(self._of, self._sums["cells"])

    @property
    def _is_too_small(self) -> bool:
        return bool(self._cells.verdicts[0, EVERYONE] != Grade.LARGE)

    def request(self, step: str) -> Request:
        """Return the fields of a step's next sum, or None if it needs none now."""
        if not self._sums["cells"]:
            return TestedCells.first_request(self._of) if step == "cells" else None
        fields = None if self._is_too_small else getattr(self, f"_ask_{step}")
        return fields and fields | {"rows": self._cells.rows}

    @property
    def is_over(self) -> bool:
        """Whether it needs no further sum."""
        return all(self.request(step) is None for step in STEPS)

    @cached_property
    def _ask_cells(self) -> Request:
        return {"asked": asked} if (asked := self._cells.to_test()).any() else None

    @cached_property
    def _ask_counts(self) -> Request:
        return None if self._ask_cells or self._sums["counts"] else {"asked": self._cells.to_count}

    @cached_property
    def _ask_spans(self) -> Request:
        if len(self._sums["spans"]) >= MOST_SEARCHES:
            return None
        most = spans_in_a_sum(self._terms)
        spans = np.zeros((len(self._of.numbers), most, 2))
        for place, found in self._distributions.items():
            spans[place] = as_array(found.to_test(most), most)
        return {"spans": spans} if spans.any() else None

    @cached_property
    def _ask_bins(self) -> Request:
        done, is_searching = len(self._sums["bins"]), self._ask_spans is not None
        ready = {n: d for n, d in self._distributions.items() if d.needs_counts or not is_searching}
        if not self._sums["counts"] or not any(each.has_new_cuts for each in ready.values()):
            return None
        if done >= MOST_COUNTS - 4 * is_searching:  # the last few are kept for the finished tree
            return None
        ends = np.zeros((len(self._of.numbers), MOST_BINS))
        asked = np.zeros((len(self._of.headings), *ends.shape), bool)
        for place, found in ready.items():
            wanted = found.to_count()
            ends[place, : len(wanted[0])] = wanted[0]
            for row, own in wanted.items():
                asked[row, place] = np.isin(ends[place], own)
        return {"ends": ends, "asked": asked, "blurred": np.isnan(self._present)}

    @cached_property
    def _moment_tests(self) -> MomentTests:
        return MomentTests(self._of, self._cells, self._distributions, self._sums["unusual"])

    @cached_property
    def _has_bins(self) -> bool:
        is_searching = self._ask_spans or self._ask_bins
        return bool(self._sums["bins"]) and not is_searching

    @cached_property
    def _ask_unusual(self) -> Request:
        return self._moment_tests.request() if self._has_bins else None

    @cached_property
    def _ask_moments(self) -> Request:
        if not self._has_bins or self._ask_unusual or self._sums["moments"]:
            return None
        centres, asked = np.zeros(len(self._of.numbers)), self._moment_tests.to_sum()
        for place, found in self._distributions.items():
            centres[place] = centre_of(found) if np.isnan(self._present[:, place]).any() else 0
        return {"centres": centres, "asked": asked} if asked.any() else None

    @cached_property
    def _counts(self) -> Floats:
        """The count of each cell, or NaN if it was not summed."""
        total, verdicts = self._sums["counts"][0], self._cells.verdicts
        counts = np.where(total["asked"], total["counts"], np.nan)
        counts[verdicts[:, EVERYONE] == Grade.EMPTY] = 0
        return counts

    @cached_property
    def _present(self) -> Floats:
        """The patients with a value, as (headings, numbers), or NaN if that may not be known."""
        missing = [own["missing"] for own in self._cells.layout.numbers.values()]
        return np.asarray(self._counts[:, [EVERYONE]] - self._counts[:, missing])

    def _expected(self, name: str, row: int) -> float:
        """Return the likely number of a row's patients with a value, if at most a few lack it."""
        verdicts, sizes = self._cells.verdict(name, "missing"), self._counts[:, EVERYONE]
        tested = row if verdicts[row] else 0
        missing = {Grade.EMPTY: 0, Grade.FEW_PATIENTS: self._least // 2}
        return float(sizes[row] * (1 - missing.get(verdicts[tested], math.nan) / sizes[tested]))

    @cached_property
    def _distributions(self) -> dict[int, Distribution]:
        """The numbers that enough patients have, by their place. Flags are counted instead."""
        cells = self._cells
        return {
            place: self._distribution(place, name)
            for place, name in enumerate(self._of.numbers)
            if cells.verdict(name, "present")[0] == Grade.LARGE and not cells.is_flag(name)
        }

    def _distribution(self, place: int, name: str) -> Distribution:
        cells, tested = self._cells, set[Span]()
        full = [set[Span]() for _ in self._of.headings]
        for total in self._sums["spans"]:
            tested.update(spans := spans_of(total["spans"][place]))
            for own, verdicts in zip(full, total["full"][:, place], strict=True):
                own.update(itertools.compress(spans, verdicts))
        parts, counted = list[int](), {}
        if self._sums["counts"]:
            parts = [r for r in cells.blocks if cells.verdict(name, "present")[r] == Grade.LARGE]
            parts.sort(key=lambda row: (row == cells.pool, -self._counts[row, EVERYONE]))
        for total in self._sums["bins"][-1:]:
            for row in np.flatnonzero(total["asked"][:, place].any(1)).tolist():
                chosen = total["asked"][row, place] > 0
                below = total["below"][row, place, chosen].copy()
                if total["blurred"][row, place]:  # half of the noise is at each end
                    noise = np.nan_to_num(below[-1] - round(self._expected(name, row), 0))
                    below -= noise * np.append(np.full(len(below) - 1, 0.5), 1)
                ends = total["ends"][place, chosen].astype(np.int64).tolist()
                counted[row] = CohortPart(full[row], ends, below)
        is_whole = bool(cells.verdict(name, "not whole")[0] == Grade.EMPTY)
        return Distribution(full, tested, counted, parts, is_whole=is_whole, least=self._least)

    def _by_heading(self, values: Floats) -> Floats:
        """Blank the groups that are hidden. A group that has all patients gets their figures."""
        values, cells = values.copy(), self._cells
        if not cells.blocks:
            values[cells.verdicts[:, EVERYONE] == Grade.LARGE] = values[0]
        values[cells.hidden_groups] = np.nan
        return values

    def summary(self) -> Summary:
        """Return the statistics, with NaN for any that would rest on too few patients or sites."""
        of, cells = self._of, self._cells
        if self._is_too_small:
            raise InputError(
                f"the cohort has fewer than {self._least} patients, or patients of fewer than "
                "three sites, so no figure may be summed; add sites or rows"
            )
        if not self.is_over:
            raise InputError("too few sums opened; see that every site takes part")
        counts, tables = self._by_heading(self._counts), {}
        is_few = (cells.verdicts == Grade.FEW_PATIENTS) & ~cells.hidden_groups[:, None]
        for name, own in cells.tables.items():
            levels = of.categories.get(name) or FLAG * cells.is_flag(name)
            present = counts[:, EVERYONE] - counts[:, own[-1]]
            tables[name] = Counts(levels, counts[:, own], present, is_few[:, own])
        figures = np.full((len(of.headings), len(of.numbers), 2 + len(QUARTILES)), np.nan)
        ends = np.full((len(of.numbers), 2), np.nan)
        for place, name in enumerate(of.numbers):
            if cells.is_flag(name):
                figures[:, place] = [self._of_flag(*each[:2]) for each in tables[name].table]
                ends[place] = 0, 1
            elif found := self._distributions.get(place):
                figures[:, place], ends[place] = self._of_number(place, name), found.ends
        means, deviations, *quartiles = np.moveaxis(self._by_heading(figures), 2, 0)
        reach = 10 * deviations[0, :, None]  # beyond it lie 1% of the patients at most
        ends = np.fmin(np.fmax(ends, means[0, :, None] - reach), means[0, :, None] + reach)
        return Summary(
            counts[:, EVERYONE],
            tables,
            means,
            deviations,
            np.stack(quartiles, 2),
            ends,
            self._notes(),
        )

    def _with_tails(self, quartiles: Floats, count: float) -> Floats:
        """Blank the quartiles that lack enough patients on one side."""
        has_tail = np.minimum(QUARTILES, 1 - QUARTILES) * count >= self._least
        return np.where(has_tail | (self._least == 1), quartiles, np.nan)

    def _of_flag(self, zeros: float, ones: float) -> list[float]:
        if not (count := zeros + ones) > 0:
            return [math.nan] * (2 + len(QUARTILES))
        quartiles = ((count - 1) * QUARTILES - zeros + 1).clip(0, 1)
        moments = mean_and_deviation(*map(Fraction, (count, ones, ones)))
        return [*moments, *self._with_tails(quartiles, count)]

    def _of_number(self, place: int, name: str) -> Floats:
        """Return the mean, the deviation and the quartiles, for each heading."""
        found = self._distributions[place]
        figures = np.full((len(self._of.headings), 2 + len(QUARTILES)), np.nan)
        is_shared = fails(self._cells.verdict(name, "present")).any()  # the last part covers those
        for row in (0, *found.parts[: -1 if is_shared else None]):
            size = self._present[row, place]
            size = next(n for n in (size, self._expected(name, row), found.size(row)) if n >= 0)
            mean, deviation = self._moments(place, name, row, round(size))
            # No distribution has a quantile further than this from its mean (Cantelli).
            low = mean - deviation * np.sqrt((1 - QUARTILES) / QUARTILES) * 1.1
            high = mean + deviation * np.sqrt(QUARTILES / (1 - QUARTILES)) * 1.1
            quartiles = np.fmin(np.fmax(found.quartiles(row), low), high)
            figures[row] = mean, deviation, *self._with_tails(quartiles, size)
        return figures

    @cached_property
    def _totals(self) -> tuple[Mask, Floats, Floats]:
        for total in self._sums["moments"]:
            return (
                total["asked"] > 0,
                total["centres"],
                join(total["moments"], len(self._terms.sites)),
            )
        return np.zeros((*self._present.shape, 1), bool), np.zeros(0), np.zeros(0)

    def _moments(self, place: int, name: str, row: int, size: int) -> tuple[float, float]:
        """Return a mean and a deviation. If the count is only estimated, they are rounded."""
        asked, centres, totals = self._totals
        if not asked[row, place, 0]:
            return math.nan, math.nan
        if any(map(math.isnan, totals[row, place])):
            raise InputError(f"{name!r} has a value too large to compute with; correct it")
        mean, deviation = mean_and_deviation(Fraction(size), *totals[row, place])
        mean, deviation = mean + centres[place], deviation if asked[row, place, 1] else math.nan
        if np.isnan(self._present[row, place]) and deviation != 0:
            decimals = -math.floor(
                math.log10(np.nan_to_num(deviation, nan=1) * self._least / size / 2)
            )
            return round(mean, decimals), round(deviation, decimals)
        return mean, deviation

    def _described(self, cell: int, ending: str = "") -> str:
        """Write a count of rows or cells that may not have been summed."""
        verdict, least = self._cells.verdicts[0, cell], self._least
        if verdict == Grade.FEW_PATIENTS:
            return f"fewer than {least}"
        if verdict == Grade.LARGE:
            return f"{max(self._counts[0, cell], least):,.0f}{ending * (least > 1)}"
        return "0" if verdict == Grade.EMPTY else f"{least} or more"

    def _notes(self) -> Sequence[Result]:
        text = "Nothing was imputed, held to its range, or held out."
        if (left_out := self._described(NO_OUTCOME)) != "0":
            text = f"{left_out.capitalize()} rows have no outcome, and were left out. {text}"
        if self._of.data.patient:
            text += " Each patient counts once, with the values of their first visit."
        misfits = self._cells.layout.misfits.items()
        rows = [
            [name, *(self._described(cell, " or more") for cell in own)] for name, own in misfits
        ]
        caption = (
            "Cells that did not fit the study, among all rows. An unlisted category counts as "
            "missing. A value outside its declared range was used as it is, and a censored one, "
            "such as <5, at its limit."
        )
        rows = [row for row in rows if set(row[1:]) != {"0"}]
        table = [Table(["Column", *CELL_KINDS], rows, caption)] if rows else []
        return [Section("What was done to the rows", [text]), *table]
