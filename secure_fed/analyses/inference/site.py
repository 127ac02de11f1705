"""A regression at a site."""

from functools import cached_property

from secure_fed.analyses.inference.exact_site import ExactSite
from secure_fed.analyses.inference.halves import arrays
from secure_fed.analyses.inference.likelihood import Likelihood
from secure_fed.analyses.inference.noisy_site import NoisySite
from secure_fed.analyses.inference.review import review
from secure_fed.data.rows import Rows
from secure_fed.learning.extractor import Tensors
from secure_fed.methods import SiteHalf, StepInput, Terms


class RegressionSite(SiteHalf):
    """Subclass it, and give `likelihood`. Under DP it remembers its own baseline."""

    @staticmethod
    def likelihood(terms: Terms) -> Likelihood:
        """Of this study."""
        raise NotImplementedError

    @classmethod
    def review(cls, terms: Terms, rows: Rows) -> tuple[str, bool]:
        """For the site's operator, before approval: how many rows the model would use."""
        return review(cls.likelihood(terms), rows)

    @cached_property
    def _sums(self) -> ExactSite | NoisySite:
        return (NoisySite if self.terms.private else ExactSite)(
            self.likelihood(self.terms), self.rows
        )

    def cohort(self, given: StepInput, memory: Tensors) -> Tensors:
        """What the rows are like, which depends on no broadcast."""
        return self._sums.cohort()

    def newton(self, given: StepInput, memory: Tensors) -> Tensors:
        """The derivatives at the broadcast coefficients."""
        return self._sums.newton(arrays(given.model | given.notes), memory)
