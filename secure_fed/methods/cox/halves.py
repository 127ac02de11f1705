"""Cox regression at a site and at the coordinator: the shared fit, and the curves."""

from collections.abc import Sequence

from secure_fed.learning.extractor import Tensors
from secure_fed.methods import Result, Round, StepInput
from secure_fed.methods.cox import curves
from secure_fed.methods.cox.hazards import ProportionalHazards
from secure_fed.methods.inference.coordinator import RegressionCoordinator
from secure_fed.methods.inference.halves import tensors
from secure_fed.methods.inference.likelihood import Likelihood
from secure_fed.methods.inference.limbs import split
from secure_fed.methods.inference.site import RegressionSite
from secure_fed.runtime.coordinator_half import Stage


class CoxSite(RegressionSite):
    def likelihood(self) -> Likelihood:
        return ProportionalHazards(self.terms)

    def curves(self, given: StepInput, memory: Tensors) -> Tensors:
        if self.terms.private:
            return {"curves": self.rows.total("curves", lambda r: curves.tally(self.terms, r))}
        total = curves.tally(self.terms, self.rows.plain).total()
        return tensors({"curves": split(total.numpy(), self.sites)})


class CoxCoordinator(RegressionCoordinator):
    def likelihood(self) -> Likelihood:
        return ProportionalHazards(self.terms)

    def script(self) -> list[Stage]:
        return [self.curves, *super().script()]

    def curves(self, round_: Round) -> None:
        if not self.opened("curves"):
            self.ask(round_, "curves")

    def results(self) -> Sequence[Result]:
        drawn = [
            part for total in self.opened("curves") for part in curves.publish(self.terms, total)
        ]
        return [*super().results(), *drawn]
