"""A generalised linear model at a site and at the coordinator."""

from secure_fed.analyses.glm.families import FAMILIES
from secure_fed.analyses.inference.likelihood import Likelihood
from secure_fed.analyses.inference.site import RegressionSite
from secure_fed.analyses.inference.solver import RegressionSolver
from secure_fed.methods import Terms


class GlmSite(RegressionSite):
    @staticmethod
    def likelihood(terms: Terms) -> Likelihood:
        return FAMILIES[terms.options.family](terms)


class GlmSolver(RegressionSolver):
    def likelihood(self) -> Likelihood:
        return FAMILIES[self.terms.options.family](self.terms)
