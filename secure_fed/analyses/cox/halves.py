"""Cox regression at a site and at the coordinator: the shared fit, and the curves."""

from collections.abc import Iterator
from functools import partial

from secure_fed.analyses.cox import counts, log_rank, proportionality
from secure_fed.analyses.cox.curves import PublishedCurves
from secure_fed.analyses.cox.disclosure import CurveBins
from secure_fed.analyses.cox.hazards import ProportionalHazards
from secure_fed.analyses.inference.diagnostics import DiagnosticPlan
from secure_fed.analyses.inference.exact_fit import ExactFit
from secure_fed.analyses.inference.halves import Arrays, floats
from secure_fed.analyses.inference.hypotheses import Finding
from secure_fed.analyses.inference.limbs import split
from secure_fed.analyses.inference.noisy_estimates import NoisyEstimates
from secure_fed.analyses.inference.patients import as_their_patients, by_patient
from secure_fed.analyses.inference.site import RegressionSite
from secure_fed.analyses.inference.solver import RegressionSolver
from secure_fed.analyses.solver import Request
from secure_fed.data.rows import ArrayRows
from secure_fed.errors import InputError
from secure_fed.methods import Result, StepInput, Terms
from secure_fed.privacy.bounding import Products


class CoxSite(RegressionSite):
    likelihood = ProportionalHazards

    @classmethod
    def review(cls, terms: Terms, read: ArrayRows) -> tuple[str, bool]:
        """Review the rows, and raise `InputError` if a patient has a visit after their event."""
        first, last = (by_patient(read, terms.data, last_row=r).y[:, 0] for r in (False, True))
        count = int((last > first).sum())
        if count and terms.options.repeats == "visits":
            raise InputError(
                f"{count:,} patients have a row with a later {terms.data.time!r} than their event; "
                'set cox.repeats to "first-event", to "last-row" if every row repeats the final '
                'status, or to "separate" if each row is a follow-up of its own'
            )
        return super().review(terms, read)

    def _patients(self) -> ArrayRows:
        is_last = self.options.repeats == "last-row"
        return by_patient(self.rows.plain, self.terms.data, last_row=is_last)

    def curve_tests(self, given: StepInput, memory: Arrays) -> Arrays:
        """Return the votes on which spans of time may be counted. The broadcast is not used."""
        is_first, patients = self.name == min(self.terms.sites), self._patients()
        votes = counts.curve_tests(self.terms, patients, is_first=is_first)
        return floats(votes | log_rank.guards(self.terms, patients))

    def curves(self, given: StepInput, memory: Arrays) -> Arrays:
        """Count the patients for each curve. Each counts once, whatever `cox.repeats` is."""
        terms, last_row = self.terms, self.options.repeats == "last-row"
        if not terms.private:
            patients, fields = self._patients(), given.notes
            below = partial(counts.binned_counts, terms, patients, fields)
            sums = {"curves": below()} | log_rank.sums(terms, patients, fields)
            if terms.formula and terms.formula.weights:
                sums["curve_weights"] = split([below(1), below(2)], self.sites)
            return floats(sums)

        def each_row(rows: ArrayRows) -> Products:
            return counts.tally(terms, as_their_patients(rows, terms.data, last_row=last_row))

        return {"curves": self.rows.total("curves", each_row)}

    def influence(self, given: StepInput, memory: Arrays) -> Arrays:
        spread = proportionality.guard(self.terms, self._exact.census)
        return super().influence(given, memory) | floats(spread)

    def _diagnostic_sums(self, given: Arrays) -> Arrays:
        found, hazards = super()._diagnostic_sums(given), ProportionalHazards(self.terms)
        if "clock" in given:
            found |= proportionality.trend_sums(hazards, self._exact.census, given)
        return found


class CoxSolver(RegressionSolver):
    steps = ("curve_tests", "curves", *RegressionSolver.steps)
    likelihood = ProportionalHazards

    def _bins(self) -> CurveBins | None:
        return next((CurveBins(self.terms, total) for total in self.opened("curve_tests")), None)

    def request(self, step: str) -> Request:
        if step == "curves" and not (self.terms.private or self.opened(step)):
            fields = bins.request() if (bins := self._bins()) else None
            return fields and fields | log_rank.groups_to_compare(
                self.terms, self._totals("curve_tests")
            )
        asked = super().request(step)
        if step == "diagnostics" and asked and (plan := DiagnosticPlan(self.terms)).has_trends:
            is_spread = not plan.spread.verdicts(self._totals("influence")).failed.any()
            return {**asked, "clock": self._published_curves().clock() * is_spread}
        return asked

    def _published_curves(self) -> PublishedCurves:
        return PublishedCurves(self.terms, self._totals("curves"), self._bins())

    def curves(self) -> Iterator[Result]:
        """Return the plots, the tables and the files of the curves."""
        return self._published_curves().results()

    def assumptions(self, fit: ExactFit) -> Iterator[Finding]:
        if "clock" in (total := self._totals("diagnostics")):
            yield from proportionality.findings(self.terms, total, fit.inverse_hessian)

    def findings(self, fit: ExactFit | NoisyEstimates) -> Iterator[Finding]:
        yield from super().findings(fit)
        yield from (*self.curves(), *log_rank.findings(self.terms, self._totals("curves")))
