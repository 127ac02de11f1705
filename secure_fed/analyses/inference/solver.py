"""The solver of a regression: Newton's method, on exact or on noised sums."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import ClassVar

from secure_fed.analyses.inference.coefficients import publish
from secure_fed.analyses.inference.cohort import Cohort, counts_to_show
from secure_fed.analyses.inference.combinations import remainders
from secure_fed.analyses.inference.diagnosis import Diagnosis
from secure_fed.analyses.inference.exact_fit import ExactFit
from secure_fed.analyses.inference.halves import Arrays
from secure_fed.analyses.inference.hypotheses import Finding, with_file
from secure_fed.analyses.inference.likelihood import Likelihood
from secure_fed.analyses.inference.limbs import join_matrix
from secure_fed.analyses.inference.model_tests import model_tests
from secure_fed.analyses.inference.noisy_estimates import NoisyEstimates
from secure_fed.analyses.inference.refusals import Obstacle, Obstacles
from secure_fed.analyses.inference.spline_curves import spline_curves
from secure_fed.analyses.inference.subgroups import subgroups
from secure_fed.analyses.solver import Request, Solver
from secure_fed.errors import InputError
from secure_fed.methods import Result, Terms


class RegressionSolver(Solver):
    """The base class of a regression at the coordinator. A subclass sets `likelihood`."""

    steps: ClassVar[tuple[str, ...]] = ("cells", "cohort", "influence", "newton", "diagnostics")
    likelihood: Callable[[Terms], Likelihood]

    @cached_property
    def _likelihood(self) -> Likelihood:
        return self.likelihood(self.terms)

    def request(self, step: str) -> Request:
        """Return a step's fields, but none until the tests that guard its sum have passed."""
        if step != "newton" and self.opened(step):
            return None
        if not self.terms.private and step in RegressionSolver.steps:
            earlier = RegressionSolver.steps[: RegressionSolver.steps.index(step)]
            if self.obstacles() or not all(map(self.opened, self._declared & set(earlier))):
                return None
            if step == "cohort":
                return counts_to_show(self._likelihood, self._totals("cells"))
            if step == "influence":
                covariances = self._totals("cohort")["covariances"]
                return remainders(join_matrix(covariances, len(self.terms.sites)))
        if step == "diagnostics":
            fit = self._fit()
            return (
                self._diagnosis(fit).request()
                if isinstance(fit, ExactFit) and fit.model()
                else None
            )
        if step != "newton":
            return {}
        return fit.broadcast() if (fit := self._fit()) and not fit.is_over else None

    def _totals(self, *steps: str) -> Arrays:
        """Return, together, the sums of steps that open only once."""
        opened = (total for step in steps for total in self.opened(step))
        return {name: values for total in opened for name, values in total.items()}

    def obstacles(self) -> list[Obstacle]:
        """Return why the fit is refused, as far as the sums before the first Newton step show."""
        if self.terms.private or not (total := self._totals("influence", "cells", "cohort")):
            return []
        found = Obstacles(self._likelihood, total)
        if not self.opened("cohort"):
            return found.before_any_exact_sum()
        return found.before_newton(Cohort(self._likelihood, total))

    def local_releases(self, step: str) -> Sequence[str]:
        return ["baseline"] if step == "newton" and self._likelihood.has_site_baselines else []

    def model_after(self, step: str, *, is_last_round: bool) -> Arrays:
        fit = self._fit() if step == "newton" else None
        return fit.model() if fit and (fit.is_over or is_last_round) else {}

    def _fit(self) -> ExactFit | NoisyEstimates | None:
        cohort, sums = next(iter(self.opened("cohort")), None), self.opened("newton")
        if self.terms.private:
            return NoisyEstimates(self._likelihood, cohort, sums)
        total = self._totals("influence", "cells", "cohort")
        return None if cohort is None else ExactFit(self._likelihood, total, sums)

    def _diagnosis(self, fit: ExactFit) -> Diagnosis:
        sums = self._totals("influence"), self._totals("diagnostics")
        return Diagnosis(self._likelihood, fit, *sums)

    @property
    def finished(self) -> bool:
        return bool(self.obstacles()) or ((fit := self._fit()) is not None and fit.is_over)

    def results(self) -> Sequence[Result]:
        if found := self.obstacles():
            raise InputError(*map(str, found))
        if (fit := self._fit()) is None:
            raise InputError("the cohort sum never opened; see that every site takes part")
        return with_file(self.findings(fit))

    def findings(self, fit: ExactFit | NoisyEstimates) -> Iterator[Finding]:
        """Yield the report's parts in order, with the tests for `tests.csv` among them."""
        likelihood, found = self._likelihood, fit.estimates()
        yield from publish(likelihood, found)
        yield from (*subgroups(likelihood, found), *spline_curves(likelihood, found))
        if isinstance(fit, ExactFit):
            after = self._diagnosis(fit)
            yield from model_tests(likelihood, found, after.likelihood_ratio(), after.measures())
            yield from (*self.assumptions(fit), *after.between_sites())
        else:
            yield from model_tests(likelihood, found, [], {})
        yield from (*found.treatment, *self.absences())

    def assumptions(self, fit: ExactFit) -> Iterator[Finding]:
        """Yield the tests of what this kind of regression assumes."""
        yield from ()
