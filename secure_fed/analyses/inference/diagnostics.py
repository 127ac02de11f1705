"""The declaration of `diagnostics`, the one sum that follows a converged fit without DP.

It gives the log-likelihood, the likelihood-ratio test, and the tests that an effect differs between
sites or changes over time. The step `influence` has the tests for small cells that guard it.
"""

import math

from secure_fed.analyses.inference.count_tests import CountTest
from secure_fed.analyses.inference.limbs import exact_summand
from secure_fed.methods import Field, Step, Summand, Terms

# With fewer, the mean and the variance of the sites' intercepts can be solved for each of them.
FEWEST_RANDOM_SITES = 5


def variance_count(terms: Terms) -> int:
    """Return how many variances a fit has beside its coefficients: none unless sites are random."""
    assert terms.formula is not None
    is_random = getattr(terms.options, "sites", None) == "random"
    return is_random * (1 + (terms.formula.link == "identity"))


class DiagnosticPlan:
    """What a study's `diagnostics` sum holds, and the tests that guard it.

    Attributes:
        has_likelihood: Whether the estimates maximise a likelihood, so that it can be reported.
        has_null: Whether the model without terms needs no fit, so that the two can be compared.
        compared: The terms whose effects are compared between sites.
        has_trends: Whether proportional hazards are tested.
        fitted: For each of `compared`, the patients behind the sites' own estimates.
        unfitted: The same at the sites that have none.
        several: In a Poisson model, the patients whose count is neither 0 nor 1.
        spread: For survival, the patients whose event is not at their site's usual time.
    """

    def __init__(self, terms: Terms) -> None:
        formula, options, least = terms.formula, terms.options, terms.privacy.min_cell
        assert formula is not None
        is_due, sites = not (terms.private or options.ridge), getattr(options, "sites", "fixed")
        self._terms, self._count, is_timed = terms, len(formula.terms), bool(terms.data.time)
        self.has_likelihood = is_due and not formula.weights
        is_shifted = formula.link == "logit" and bool(formula.offset or formula.exposure)
        has_null = sites == "fixed" or (sites == "ignored" and not is_shifted)
        self.has_null = self.has_likelihood and has_null
        self.has_trends = self.has_likelihood and is_timed
        places = range(self._count if is_due and sites != "ignored" else 0)
        self.compared = [place for place in places if not formula.is_curved(place)]

        def test(name: str, count: int, **kind: bool) -> CountTest:
            return CountTest(name, (int(count),), least, len(terms.sites), **kind)

        is_count = self.has_likelihood and formula.link == "log" and not is_timed
        self.fitted = test("fitted", len(self.compared), strict=True)
        self.unfitted = test("unfitted", len(self.compared))
        self.several = test("several", is_count)
        self.spread = test("spread", self.has_trends, strict=True)

    def guards(self) -> list[Summand]:
        """Return the tests that must open before the sum."""
        tests = self.fitted, self.unfitted, self.several, self.spread
        return [each for test in tests for each in test.summands()]

    def steps(self, of_newton: list[Field]) -> list[Step]:
        """Return the step, if the study has one. It repeats some of the fields of `newton`."""
        sites, compared = len(self._terms.sites), len(self.compared)
        fields = [each for each in of_newton if each.name in ("variances", "small_pairs")]
        meanings, sums = list[str](), list[Summand]()
        if self.has_likelihood:
            meanings.append("the final log-likelihood, and its gain over a model without terms")
            sums.append(exact_summand("log_likelihoods", (2,), sites))
            fields.append(Field("null", "the intercept of that model", (), "float64"))
            fields.append(Field("asked", "which of those two to sum", (2,), "uint8", high=1))
        if compared:
            meanings.append("the distances of the sites' own estimates from the consortium's")
            sums.append(exact_summand("distances", (4, compared), sites))
            meaning = "the terms to compare between sites, and those to compare in full"
            fields.append(Field("compared", meaning, (2, compared), "uint8", high=1))
        if self.has_trends:
            meanings.append("the gradient and the Hessians for effects that change over time")
            sums.append(exact_summand("trend_gradient", (self._count,), sites))
            sums.append(exact_summand("trend_hessians", (2, math.comb(self._count + 1, 2)), sites))
        meaning = f"{'; '.join(meanings)}; all with slight noise"
        return [Step("diagnostics", meaning, sums, fields=fields)] if sums else []
