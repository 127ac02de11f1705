"""A generalised linear model at a site and at the coordinator."""

from secure_fed.analyses.glm.families import family_of
from secure_fed.analyses.inference.site import RegressionSite
from secure_fed.analyses.inference.solver import RegressionSolver


class GlmSite(RegressionSite):
    likelihood = staticmethod(family_of)


class GlmSolver(RegressionSolver):
    likelihood = staticmethod(family_of)
