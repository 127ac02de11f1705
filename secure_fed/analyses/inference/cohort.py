"""The patients of a regression without DP, as its tests and its sum `cohort` show them."""

import math
from collections.abc import Iterator

import numpy as np

from secure_fed.analyses.inference.halves import Arrays
from secure_fed.analyses.inference.likelihood import Likelihood
from secure_fed.analyses.inference.limbs import Floats, join, mean_and_deviation
from secure_fed.analyses.inference.screening import COUNTED, Group, Span, halves
from secure_fed.analyses.inference.study import CELL_KINDS
from secure_fed.methods import Headline, Result, Section, Table

_MOST_COLUMNS = 10  # in the table of the costliest
_HIDDEN = "under the limit"


def counts_to_show(likelihood: Likelihood, tested: Arrays) -> Arrays:
    """Return the fields of the step `cohort`, which say which counts have passed their tests."""
    tests = likelihood.screening
    groups, gaps = tests.groups.verdicts(tested), tests.gaps.verdicts(tested)
    shown = ~groups.failed[:COUNTED]
    # The survival curves are of all patients, so the events of those left out would follow.
    has_few = not groups.empty[Group.LEFT_OUT] and tests.left_out.verdicts(tested).failed.any()
    shown[Group.WITHOUT_EVENT] &= shown[Group.REPEATED] and not has_few
    lacking, misfits = ~gaps.failed & ~gaps.empty, tests.misfits.verdicts(tested)
    fields = {
        "shown": shown,
        "shown_gaps": np.array([lacking, lacking & ~tests.sole_gaps.verdicts(tested).failed]),
        "hides_gaps": gaps.failed.any(),
        "shown_misfits": ~misfits.failed & ~misfits.empty,
    }
    return {name: np.asarray(values, np.float64) for name, values in fields.items()}


def culprit(likelihood: Likelihood, losses: Floats) -> str | None:
    """Return the column that a row of the summand `losses` blames, if any."""
    return likelihood.formula.columns[losses.argmax()] if losses.any() else None


class Cohort:
    """The opened sums `cells` and `cohort`, which are together in `total`.

    Attributes:
        used: The rows with every value. For survival it is blurred if only a few were left out.
        patients: Their patients or, if only a few have several rows, the same as `used`.
        means: The terms' means in those rows.
        deviations: The terms' standard deviations, to about 1%.
    """

    def __init__(self, likelihood: Likelihood, total: Arrays) -> None:
        self.likelihood, self.total, self._tests = likelihood, total, likelihood.screening
        self.sites, self.informative_sites = map(int, total["site_counts"])
        shown = zip(total["flow"], total["shown"], strict=True)
        self._flow = [int(count) if is_shown else None for count, is_shown in shown]
        moments = join(total["moments"], len(likelihood.terms.sites))
        self.used, self.outcomes = round(moments[0, 0]), float(moments[-2, 1])
        self.patients = self.used - (self._flow[Group.REPEATED] or 0)
        means, deviations = np.array([mean_and_deviation(*each) for each in moments]).T
        self.means, self.deviations = means[:-2], deviations[:-2]
        self.outcome, self.exposure = float(means[-2]), float(means[-1])
        self.outcome_deviation = float(deviations[-2])

    def spans(self) -> Floats:
        """Return, for each time bin, the last bin of its span. Each span has enough events."""
        verdicts = self._tests.events.verdicts(self.total)
        failed = dict(zip(self._tests.spans, verdicts.failed, strict=True))

        def ends(span: Span) -> list[int]:
            if span[1] - span[0] == 1 or any(failed[half] for half in halves(span)):
                return [span[1] - 1] * (span[1] - span[0])
            return [end for half in halves(span) for end in ends(half)]

        return np.array(ends((0, len(self.likelihood.data.time_bins))), np.float64)

    def _rough(self, name: str) -> Floats:
        return join(self.total[name], len(self.likelihood.terms.sites)).astype(np.float64)

    def _about(self, count: float) -> str:
        """Write a blurred count. Only those that passed their tests are summed."""
        return f"about {max(self._tests.least, 5 * round(count / 5)):,}"

    def _of_used(self, count: int) -> str:
        """Write a count that follows from `used`, and is blurred if that is."""
        is_blurred = self.likelihood.data.time and self._flow[Group.LEFT_OUT] is None
        return self._about(count) if is_blurred else f"{count:,}"

    def _gaps(self) -> dict[str, list[str]]:
        """Return, for each column with gaps, the rows that lack it and only it. Most come first."""
        counts, shown = self._rough("gaps").T, self.total["shown_gaps"].T
        is_blurred = self._tests.is_on and (shown.any(1).sum() > 1 or self.total["hides_gaps"])
        written = self._about if is_blurred else lambda count: f"{round(count):,}"
        has_gaps = np.flatnonzero(~self._tests.gaps.verdicts(self.total).empty)
        losses = self.total["losses"][0]
        return {
            self.likelihood.formula.columns[n]: [
                written(count) if is_shown else _HIDDEN
                for count, is_shown in zip(counts[n], shown[n], strict=True)
            ]
            for n in sorted(has_gaps, key=lambda n: (-losses[n], -counts[n, 0]))
        }

    def headline(self) -> Headline:
        """Return the numbers of patients, of rows if those are more, and of events."""
        likelihood, repeated = self.likelihood, self._flow[Group.REPEATED]
        figures = [] if repeated is None else [(self._of_used(self.patients), "patients")]
        if repeated != 0:
            figures.append((self._of_used(self.used), "rows"))
        if likelihood.has_events and (without := self._flow[Group.WITHOUT_EVENT]) is not None:
            figures.append(
                (f"{self.patients - without:,}", "with the event" if repeated else "events")
            )
        elif likelihood.data.time:
            figures.append((self._about(self.outcomes), "events"))
        elif likelihood.formula.link == "logit":
            figures.append((f"{self.outcomes:,.0f}", "events"))
        return Headline(figures, self.sites)

    def cautions(self) -> Iterator[str]:
        """Yield sentences on the rows and the sites that the result does not rest on."""
        sites, left_out = len(self.likelihood.terms.sites), self._flow[Group.LEFT_OUT]
        if gaps := self._gaps():
            exposure = " or has no exposure above 0" if self.likelihood.formula.exposure else ""
            how_many = "Some" if left_out is None else f"{left_out:,} of {left_out + self.used:,}"
            worst, (count, _) = next(iter(gaps.items()))
            cost = f"cost the most: {count} lack it"
            yield (
                f"{how_many} rows were left out, because each lacks a value{exposure} (a "
                f"complete-case analysis). {worst!r} {'has gaps' if count == _HIDDEN else cost}."
            )
        if self.sites < sites:
            too_few = " Each of the two can work out the other's totals."
            yield (
                f"Only {self.sites} of the {sites} sites have rows with every value, so the result "
                "is of those sites alone." + too_few * (self.sites == 2)
            )
        if self.informative_sites < self.sites:
            yield (
                f"At {self.sites - self.informative_sites} of the sites every outcome is the same. "
                "Such a site's own baseline explains it, so its rows add nothing to the estimates."
            )

    def flow_of_patients(self) -> list[Result]:
        """Return the report's tables of rows that were left out, and of the columns at fault."""
        no_outcome, joined, left_out, repeated, _ = self._flow
        gone = [count for count in (no_outcome, joined, left_out) if count is not None]
        view = self.likelihood.terms.view
        source = "the cohort" if view and (view.where or view.weights) else "the sites' files"
        steps = {
            f"Rows in {source}": sum(gone) + self.used if len(gone) == 3 else 0,
            "Left out, for lack of an outcome": no_outcome,
            "Joined to the same patient's first visit": joined,
            "Left out, for lack of a value that the model needs": left_out,
        }
        shown = [
            [step, _HIDDEN if n is None else f"{n:,}"]
            for step, n in steps.items()
            if n != 0 or step.startswith("Left")
        ]
        shown.append(["Rows in the analysis", self._of_used(self.used)])
        shown += [["Patients in the analysis", self._of_used(self.patients)]] * (
            repeated is not None
        )
        shown.append(["Sites that they come from", f"{self.sites:,}"])
        text = "Nothing was imputed, held to its range, or held out."
        if self._tests.is_on:
            text += (
                f' A count is "{_HIDDEN}" if it is of fewer than {self._tests.least} patients, or '
                "of only one or two sites. Nobody learnt such a count."
            )
        parts: list[Result] = [Section("Flow of patients", [text]), Table(["", "Number"], shown)]
        if gaps := self._gaps():
            rows = [[name, *counts] for name, counts in gaps.items()]
            caption = (
                "The columns that cost the most rows. A model without a column would regain the "
                "rows that lack only that one."
            )
            columns = ["Column", "Rows that lack it", "Rows that lack only it"]
            parts.append(Table(columns, rows[:_MOST_COLUMNS], caption))
        return [*parts, *self._misfits()]

    def _misfits(self) -> list[Table]:
        """Return the report's table of the cells that did not fit the study, if there are any."""
        found, counts = self._tests.misfits.verdicts(self.total), self._rough("misfits")
        written = self._about if self._tests.is_on else lambda count: f"{round(count):,}"
        cells = np.where(
            found.empty, "0", np.where(found.failed, _HIDDEN, np.vectorize(written)(counts))
        )
        names = self.likelihood.formula.columns
        rows = [[names[n], *cells[n].tolist()] for n in np.flatnonzero(~found.empty.all(1))]
        caption = (
            "Cells that did not fit the study, among all rows. An unlisted category counts as "
            "missing. A value outside its declared range was used as it is, and a censored one, "
            "such as <5, at its limit."
        )
        return [Table(["Column", *CELL_KINDS], rows, caption)] if rows else []

    @property
    def outcomes_size(self) -> float:
        """The root sum of squares of the outcomes."""
        return math.sqrt(self.used) * math.hypot(self.outcome, self.outcome_deviation)
