"""The solver of a regression: Newton's method, on exact or on noised sums."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import ClassVar

from secure_fed.analyses.inference.coefficients import publish
from secure_fed.analyses.inference.exact_fit import ExactFit
from secure_fed.analyses.inference.halves import Arrays
from secure_fed.analyses.inference.likelihood import Likelihood
from secure_fed.analyses.inference.noisy_estimates import NoisyEstimates
from secure_fed.analyses.solver import Request, Solver
from secure_fed.errors import InputError
from secure_fed.methods import Result, Terms


class RegressionSolver(Solver):
    """The base class of a regression at the coordinator. A subclass sets `likelihood`."""

    steps: ClassVar[tuple[str, ...]] = ("cohort", "newton")
    likelihood: Callable[[Terms], Likelihood]

    @cached_property
    def _likelihood(self) -> Likelihood:
        return self.likelihood(self.terms)

    def request(self, step: str) -> Request:
        if step != "newton":
            return None if self.opened(step) else {}
        return fit.broadcast() if (fit := self._fit()) and not fit.is_over else None

    def local_releases(self, step: str) -> Sequence[str]:
        return ["baseline"] if step == "newton" and self._likelihood.has_site_baselines else []

    def model_after(self, step: str, *, is_last_round: bool) -> Arrays:
        fit = self._fit() if step == "newton" else None
        return fit.model() if fit and (fit.is_over or is_last_round) else {}

    def _fit(self) -> ExactFit | NoisyEstimates | None:
        cohort, sums = next(iter(self.opened("cohort")), None), self.opened("newton")
        if self.terms.private:
            return NoisyEstimates(self._likelihood, cohort, sums)
        return None if cohort is None else ExactFit(self._likelihood, cohort, sums)

    @property
    def finished(self) -> bool:
        return (fit := self._fit()) is not None and fit.is_over

    def results(self) -> Sequence[Result]:
        if (fit := self._fit()) is None:
            raise InputError("the cohort sum never opened; see that every site takes part")
        return [*publish(self._likelihood, fit.estimates()), *self.absences()]
