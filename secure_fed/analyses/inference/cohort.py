"""The patients of a regression without DP, as its first sum shows them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from secure_fed.analyses.inference.cells import Cell, cells_of
from secure_fed.analyses.inference.halves import Arrays, cells_table
from secure_fed.analyses.inference.likelihood import Likelihood
from secure_fed.analyses.inference.limbs import join, mean_and_deviation
from secure_fed.analyses.inference.small_cells import banded, is_small
from secure_fed.methods import Headline, Result, Section, Table

_MOST_COLUMNS = 10  # in the table of the costliest


class Flow(NamedTuple):
    """The counts in the summand `flow`, which follow the rows from the files to the analysis."""

    no_outcome: int  # rows that were left out when the files were read
    read: int  # the other rows
    rows: int  # what is left of them once any visits are joined
    patients: int  # of the rows that have every value
    with_event: int  # of those patients
    impossible: int  # rows whose outcome the likelihood does not allow
    sites: int  # that have a row with every value
    informative_sites: int  # of those, the ones whose outcomes tell something of the terms


class CellCounts(NamedTuple):
    """A cell's counts among the rows used. Only a yes-or-no cell has `rows` and `events`."""

    patients: int
    rows: int
    events: int
    emptied_by: str | None  # the column whose gaps took most of the cell's rows at some site


class Cohort:
    """The opened sum `cohort`. `means` and `deviations` are those of the terms in rows used."""

    def __init__(self, likelihood: Likelihood, total: Arrays) -> None:
        self.likelihood, columns = likelihood, likelihood.formula.columns
        self.flow, self.least = Flow(*map(int, total["flow"])), likelihood.terms.privacy.min_cell
        self._misfits = dict(zip(columns, total["misfits"], strict=True))
        gaps = zip(columns, total["gaps"].T.astype(int).tolist(), strict=True)
        # For each column that has gaps, the rows that lack it and that lack only it; most first.
        self.gaps = dict(sorted((pair for pair in gaps if pair[1][0]), key=lambda p: -p[1][0]))
        self.cells: dict[Cell, CellCounts] = {}
        cells = cells_of(likelihood.formula, likelihood.data)
        for cell, counts, losses in zip(cells, total["cells"], total["losses"], strict=True):
            culprit = columns[losses.argmax()] if losses.any() else None
            self.cells[cell] = CellCounts(int(counts[0]), int(counts[1]), int(counts[2]), culprit)
        moments = join(total["moments"], len(likelihood.terms.sites))
        self.used, self.outcomes = int(moments[0, 0]), float(moments[-2, 1])
        means, deviations = np.array([mean_and_deviation(*each) for each in moments]).T
        self.means, self.deviations = means[:-2], deviations[:-2]
        self.outcome, self.exposure = float(means[-2]), float(means[-1])
        self.outcome_deviation = float(deviations[-2])

    def headline(self) -> Headline:
        """Return the numbers of patients, of rows if those are more, and of events."""
        flow, likelihood = self.flow, self.likelihood
        figures = [(f"{flow.patients:,}", "patients")]
        if self.used > flow.patients:
            figures.append((f"{self.used:,}", "rows"))
        if likelihood.has_events:
            events = f"{flow.with_event:,}"
            # Curves count the events of all patients, so the difference would be of those few.
            if likelihood.data.time and is_small(flow.rows - self.used, self.least):
                events = banded(flow.with_event, self.least)
            figures.append((events, "with the event" if self.used > flow.patients else "events"))
        return Headline(figures, flow.sites)

    def cautions(self) -> Iterator[str]:
        """Yield sentences on the rows and the sites that the result does not rest on."""
        flow, sites = self.flow, len(self.likelihood.terms.sites)
        if self.gaps:
            exposure = " or has no exposure above 0" if self.likelihood.formula.exposure else ""
            worst, (count, _) = next(iter(self.gaps.items()))
            yield (
                f"{flow.rows - self.used:,} of {flow.rows:,} rows were left out, because each "
                f"lacks a value{exposure} (a complete-case analysis). {worst!r} cost the most: "
                f"{count:,} lack it."
            )
        if flow.sites < sites:
            too_few = " Each of the two can work out the other's totals."
            yield (
                f"Only {flow.sites} of the {sites} sites have rows with every value, so the result "
                "is of those sites alone." + too_few * (flow.sites == 2)
            )
        if flow.informative_sites < flow.sites:
            yield (
                f"At {flow.sites - flow.informative_sites} of the sites every outcome is the same. "
                "Such a site's own baseline explains it, so its rows add nothing to the estimates."
            )

    def flow_of_patients(self) -> list[Result]:
        """Return the report's tables of rows that were left out, and of the columns at fault."""
        flow = self.flow
        steps = {
            "Rows in the sites' files": flow.no_outcome + flow.read,
            "Left out, for lack of an outcome": flow.no_outcome,
            "Joined to the same patient's first visit": flow.read - flow.rows,
            "Left out, for lack of a value that the model needs": flow.rows - self.used,
            "Rows in the analysis": self.used,
            "Patients in the analysis": flow.patients,
            "Sites that they come from": flow.sites,
        }
        shown = [[step, f"{n:,}"] for step, n in steps.items() if n or step.startswith("Left")]
        text = "Nothing was imputed, held to its range, or held out."
        parts: list[Result] = [Section("Flow of patients", [text]), Table(["", "Number"], shown)]
        if self.gaps:
            rows = [[name, *(f"{n:,}" for n in of)] for name, of in self.gaps.items()]
            caption = (
                "The columns that cost the most rows. A model without a column would regain the "
                "rows that lack only that one."
            )
            columns = ["Column", "Rows that lack it", "Rows that lack only it"]
            parts.append(Table(columns, rows[:_MOST_COLUMNS], caption))
        return [*parts, *cells_table(self._misfits, self.least)]
