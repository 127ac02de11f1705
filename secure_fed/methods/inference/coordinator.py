"""A regression at the coordinator."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from secure_fed.errors import InputError
from secure_fed.methods import Result, Round, Terms
from secure_fed.methods.inference.coefficients import publish
from secure_fed.methods.inference.exact_fit import ExactFit
from secure_fed.methods.inference.fit import Fit
from secure_fed.methods.inference.halves import RecordingHalf, tensors
from secure_fed.methods.inference.likelihood import Likelihood
from secure_fed.methods.inference.noisy_estimates import NoisyEstimates
from secure_fed.runtime.coordinator_half import Stage


class RegressionCoordinator(RecordingHalf):
    """Subclass it, and give `likelihood`."""

    def __init__(self, terms: Terms, target: Tensor | None) -> None:
        super().__init__(terms, target)
        self._likelihood = self.likelihood()
        fields = self._likelihood.formula.fields(terms.data)
        self.model = tensors({field.name: np.zeros(field.shape) for field in fields})

    def likelihood(self) -> Likelihood:
        """Of this study."""
        raise NotImplementedError

    def script(self) -> list[Stage]:
        return [self.cohort, self.newton]

    def cohort(self, round_: Round) -> None:
        """Until it has opened once."""
        if not self.opened("cohort"):
            self.ask(round_, "cohort")

    def newton(self, round_: Round) -> None:
        """One step of the fit."""
        if (fit := self._fit()) and not fit.is_over:
            local = ["baseline"] * self._likelihood.has_site_baselines
            self.ask(round_, "newton", fit.broadcast(), local)
            if (fit := self._fit()) and (fit.is_over or round_.number == self.terms.rounds):
                self.model |= tensors(fit.model())

    def _fit(self) -> Fit | None:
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
