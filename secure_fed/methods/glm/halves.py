"""A generalised linear model at a site and at the coordinator."""

from secure_fed.methods import Terms
from secure_fed.methods.glm.families import FAMILIES
from secure_fed.methods.inference.coordinator import RegressionCoordinator
from secure_fed.methods.inference.likelihood import Likelihood
from secure_fed.methods.inference.site import RegressionSite


class GlmSite(RegressionSite):
    @staticmethod
    def likelihood(terms: Terms) -> Likelihood:
        return FAMILIES[terms.options.family](terms)


class GlmCoordinator(RegressionCoordinator):
    def likelihood(self) -> Likelihood:
        return FAMILIES[self.options.family](self.terms)
