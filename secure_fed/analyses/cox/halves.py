"""Cox regression at a site and at the coordinator: the shared fit, and the curves."""

from collections.abc import Iterator, Sequence
from functools import partial

from secure_fed.analyses.cox import counts
from secure_fed.analyses.cox.curves import PublishedCurves
from secure_fed.analyses.cox.disclosure import CurveBins
from secure_fed.analyses.cox.hazards import ProportionalHazards
from secure_fed.analyses.inference.halves import arrays, tensors
from secure_fed.analyses.inference.limbs import split
from secure_fed.analyses.inference.patients import as_their_patients, by_patient
from secure_fed.analyses.inference.site import RegressionSite
from secure_fed.analyses.inference.solver import RegressionSolver
from secure_fed.analyses.solver import Request
from secure_fed.data.rows import Rows
from secure_fed.errors import InputError
from secure_fed.learning.extractor import Tensors
from secure_fed.methods import Result, StepInput, Terms
from secure_fed.privacy.bounding import Products


class CoxSite(RegressionSite):
    likelihood = ProportionalHazards

    @classmethod
    def review(cls, terms: Terms, read: Rows) -> tuple[str, bool]:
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

    def _patients(self) -> Rows:
        is_last = self.options.repeats == "last-row"
        return by_patient(self.rows.plain, self.terms.data, last_row=is_last)

    def curve_tests(self, given: StepInput, memory: Tensors) -> Tensors:
        """Return the votes on which spans of time may be counted. The broadcast is not used."""
        is_first = self.name == min(self.terms.sites)
        return tensors(counts.curve_tests(self.terms, self._patients(), is_first=is_first))

    def curves(self, given: StepInput, memory: Tensors) -> Tensors:
        """Count the patients for each curve. Each counts once, whatever `cox.repeats` is."""
        terms, last_row = self.terms, self.options.repeats == "last-row"
        if not terms.private:
            below = partial(counts.binned_counts, terms, self._patients(), arrays(given.notes))
            if not (terms.formula and terms.formula.weights):
                return tensors({"curves": below()})
            weights = split([below(1), below(2)], self.sites)
            return tensors({"curves": below(), "curve_weights": weights})

        def each_row(rows: Rows) -> Products:
            return counts.tally(terms, as_their_patients(rows, terms.data, last_row=last_row))

        return {"curves": self.rows.total("curves", each_row)}


class CoxSolver(RegressionSolver):
    steps = ("curve_tests", "curves", *RegressionSolver.steps)
    likelihood = ProportionalHazards

    def _bins(self) -> CurveBins | None:
        return next((CurveBins(self.terms, total) for total in self.opened("curve_tests")), None)

    def request(self, step: str) -> Request:
        if step != "curves" or self.terms.private or self.opened(step):
            return super().request(step)
        return bins.request() if (bins := self._bins()) else None

    def curves(self) -> Iterator[Result]:
        """Return the plots, the tables and the file of the curves."""
        total = next(iter(self.opened("curves")), None)
        return PublishedCurves(self.terms, total, self._bins()).results()

    def results(self) -> Sequence[Result]:
        return [*super().results(), *self.curves()]
