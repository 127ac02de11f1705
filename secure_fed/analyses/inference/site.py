"""A regression at a site."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property

import numpy as np

from secure_fed.analyses.inference.diagnostic_site import DiagnosticSite
from secure_fed.analyses.inference.exact_site import ExactSite
from secure_fed.analyses.inference.halves import Arrays, floats
from secure_fed.analyses.inference.likelihood import Likelihood
from secure_fed.analyses.inference.limbs import split
from secure_fed.analyses.inference.noisy_site import NoisySite
from secure_fed.analyses.inference.own_report import beside_the_consortium
from secure_fed.analyses.inference.threads import threads_for
from secure_fed.arrays import Named
from secure_fed.data.rows import ArrayRows
from secure_fed.methods import Result, SiteHalf, StepInput, Terms

_FEW = 0.5  # a model that uses less than this share of a site's rows needs a look


class RegressionSite(SiteHalf):
    """The base class of a regression at a site. A subclass sets `likelihood`."""

    likelihood: Callable[[Terms], Likelihood]

    @classmethod
    def review(cls, terms: Terms, read: ArrayRows) -> tuple[str, bool]:
        """Return a sentence on the rows that the model would use, and whether to look into it.

        It is for the site's operator, before approval. Nothing that the site sends depends on it.
        """
        likelihood = cls.likelihood(terms)
        key = "formula" if terms.view and terms.view.formula else f"{terms.method}.columns"
        rows = likelihood.rows_to_fit(read)
        complete = likelihood.complete(rows)
        used, unit = int(complete.sum()), "rows" if len(rows) == len(read) else "patients"
        text = f"the model would use {used:,} of this site's {len(rows):,} {unit}"
        if not len(rows):
            return "this site would give no rows, since none is in the cohort", True
        if not used:
            text = f"this site would give no rows: the model would use none of its {len(rows):,}"
        is_few = used < max(terms.privacy.min_cell, _FEW * len(rows))
        if used < len(rows):
            gaps = likelihood.design.gaps(rows.x).sum(0)
            worst = [place for place in np.argsort(-gaps, kind="stable")[:3] if gaps[place]]
            columns = likelihood.formula.columns
            text += ", since " + " and ".join(f"{gaps[n]:,} lack {columns[n]!r}" for n in worst)
            text += f"; fill that in, or have it left out of {key}" * is_few
        if used and not likelihood.is_informative(likelihood.outcomes_of(rows).take(complete)):
            return (
                f"{text}. They all have the same outcome, so they add nothing to the estimates",
                True,
            )
        return text, is_few

    @classmethod
    def own_results(
        cls, terms: Terms, read: ArrayRows, published: Sequence[Result]
    ) -> list[Result]:
        """Return the site's own estimates beside the published ones. They are never sent."""
        return beside_the_consortium(cls.likelihood(terms), read, published)

    @cached_property
    def _diagnostic(self) -> DiagnosticSite:
        return DiagnosticSite(self.likelihood(self.terms), self._exact.census)

    @cached_property
    def _exact(self) -> ExactSite:
        return ExactSite(self.likelihood(self.terms), self.rows)

    @cached_property
    def _noisy(self) -> NoisySite:
        return NoisySite(self.likelihood(self.terms), self.rows)

    def contribute(self, step: str, given: StepInput, memory: Named) -> Named:
        with self._threads():
            return super().contribute(step, given, memory)

    def _threads(self) -> AbstractContextManager[object]:
        return threads_for(len(self.terms.formula.terms) if self.terms.formula else 0)

    def cells(self, given: StepInput, memory: Arrays) -> Arrays:
        """Return the tests that come before any exact sum. The broadcast is not used."""
        return self._exact.cells()

    def cohort(self, given: StepInput, memory: Arrays) -> Arrays:
        """Return the counts and moments that describe the rows."""
        return self._noisy.cohort() if self.terms.private else self._exact.cohort(given.notes)

    def newton(self, given: StepInput, memory: Arrays) -> Arrays:
        """Return the derivatives at the broadcast coefficients."""
        sums = self._noisy if self.terms.private else self._exact
        return sums.newton(given.model | given.notes, memory)

    def influence(self, given: StepInput, memory: Arrays) -> Arrays:
        """Return the test of how many patients each term's estimate rests on."""
        return self._exact.influence(given.notes) | floats(self._diagnostic.guards())

    def screened(self, step: str, given: StepInput) -> Arrays:
        """Return a step's summands, but not the costly tests that guard only `diagnostics`."""
        if step == "influence":
            with self._threads():
                return self._exact.influence(given.notes)
        return self.contribute(step, given, {})

    def diagnostics(self, given: StepInput, memory: Arrays) -> Arrays:
        """Return the sums at the converged estimates."""
        sums = self._diagnostic_sums(given.model | given.notes)
        return floats({name: split(each, self.sites) for name, each in sums.items()})

    def _diagnostic_sums(self, given: Arrays) -> Arrays:
        return self._diagnostic.sums(given)
