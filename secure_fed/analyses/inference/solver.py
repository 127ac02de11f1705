"""The solver of a regression: Newton's method, on exact or on noised sums."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import ClassVar

from secure_fed.analyses.inference.coefficients import publish
from secure_fed.analyses.inference.cohort import counts_to_show
from secure_fed.analyses.inference.exact_fit import ExactFit
from secure_fed.analyses.inference.halves import Arrays
from secure_fed.analyses.inference.likelihood import Likelihood
from secure_fed.analyses.inference.noisy_estimates import NoisyEstimates
from secure_fed.analyses.inference.refusals import Obstacle, Obstacles
from secure_fed.analyses.solver import Request, Solver
from secure_fed.errors import InputError
from secure_fed.methods import Result, Terms
from secure_fed.runtime.coordinator_half import Stage


class RegressionSolver(Solver):
    """The base class of a regression at the coordinator. A subclass sets `likelihood`."""

    steps: ClassVar[tuple[str, ...]] = ("cells", "cohort", "newton", "influence")
    likelihood: Callable[[Terms], Likelihood]

    @cached_property
    def _likelihood(self) -> Likelihood:
        return self.likelihood(self.terms)

    @property
    def _is_screened(self) -> bool:
        """Whether the plan has the steps that only test for small cells."""
        return not self.terms.private and self.terms.privacy.min_cell > 1

    def script(self) -> list[Stage]:
        unused = () if self._is_screened else ("cells", "influence")
        return [stage for stage in super().script() if stage.__name__ not in unused]

    def request(self, step: str) -> Request:
        """Return a step's fields, but none until the tests that guard its sum have passed."""
        if step == "newton":
            fit, is_tested = self._fit(), not self._is_screened or self.opened("influence")
            may_go_on = is_tested or not self.opened("newton")
            return fit.broadcast() if fit and not fit.is_over and may_go_on else None
        if self.opened(step):
            return None
        if step == "influence":
            fit = self._fit()
            return fit.influence_fields() if isinstance(fit, ExactFit) else None
        if step == "cohort" and not self.terms.private:
            is_waiting = self._is_screened and (not self.opened("cells") or self._obstacles())
            return None if is_waiting else counts_to_show(self._likelihood, self._totals("cells"))
        return {}

    def _totals(self, *steps: str) -> Arrays:
        """Return, together, the sums of steps that open only once."""
        opened = (total for step in steps for total in self.opened(step))
        return {name: values for total in opened for name, values in total.items()}

    def _obstacles(self) -> list[Obstacle]:
        tested = self._totals("cells")
        return Obstacles(self._likelihood, tested).before_any_exact_sum() if tested else []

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

    @property
    def finished(self) -> bool:
        return bool(self._obstacles()) or ((fit := self._fit()) is not None and fit.is_over)

    def results(self) -> Sequence[Result]:
        if found := self._obstacles():
            raise InputError(*map(str, found))
        if (fit := self._fit()) is None:
            raise InputError("the cohort sum never opened; see that every site takes part")
        return [*publish(self._likelihood, fit.estimates()), *self.absences()]
