"""The coordinator's side of the sum `diagnostics`: what to ask for, and what it shows."""

import math
from collections.abc import Iterator

import numpy as np
import scipy

from secure_fed.analyses.inference.coefficients import titles_of
from secure_fed.analyses.inference.diagnostics import DiagnosticPlan
from secure_fed.analyses.inference.exact_fit import ExactFit
from secure_fed.analyses.inference.halves import Arrays
from secure_fed.analyses.inference.hypotheses import Finding, Hypothesis, settled
from secure_fed.analyses.inference.likelihood import Likelihood
from secure_fed.analyses.inference.limbs import Floats, join
from secure_fed.methods import Section, Table
from secure_fed.study.keys.spelling import listing


class Diagnosis:
    """A converged fit, with the verdicts in `tested` and the sum in `total`, once it has opened."""

    def __init__(
        self, likelihood: Likelihood, fit: ExactFit, tested: Arrays, total: Arrays
    ) -> None:
        self._likelihood, self._fit, self._tested, self._total = likelihood, fit, tested, total
        self._plan = DiagnosticPlan(likelihood.terms)

    def request(self) -> Arrays:
        """Return the step's fields. A sum whose test failed is not asked for."""
        plan, tested, cohort = self._plan, self._tested, self._fit.cohort
        fields = self._fit.fitted_fields()
        if plan.has_likelihood:
            # A Poisson likelihood holds Σ log y!, which would count a few patients with several.
            is_safe = not plan.several.verdicts(tested).failed.any()
            null = 0.0
            if not self._likelihood.has_site_baselines:
                null = self._likelihood.scale(cohort.outcome, cohort.exposure).intercept
            fields |= {"asked": np.array([is_safe, plan.has_null], float), "null": np.array(null)}
        if plan.compared:
            is_asked = ~plan.fitted.verdicts(tested).failed
            in_full = is_asked & ~plan.unfitted.verdicts(tested).failed
            fields["compared"] = np.array([is_asked, in_full], float)
        return fields

    def _values(self, name: str) -> Floats:
        return join(self._total[name], len(self._likelihood.terms.sites)).astype(np.float64)

    def likelihood_ratio(self) -> list[Hypothesis]:
        """Return the test of all terms together, if it was summed."""
        if not (self._total and self._plan.has_null):
            return []
        (value, gain), count = self._values("log_likelihoods"), len(self._likelihood.formula.terms)
        if self._likelihood.is_linear:  # the value is minus half the residuals' sum of squares
            gain = self._fit.cohort.used / 2 * math.log1p(max(gain / -value, 0))
        return Hypothesis.of("likelihood-ratio", "Likelihood ratio: all terms", 2 * gain, count)

    def measures(self) -> dict[str, float]:
        """Return the rows of `fit.csv`."""
        likelihood, cohort, found = self._likelihood, self._fit.cohort, self._variances()
        if not (self._total and self._plan.has_likelihood and self._total["asked"][0]):
            return found
        value = self._values("log_likelihoods")[0]
        if likelihood.is_linear and not likelihood.variances:
            value = -cohort.used / 2 * (math.log(-4 * math.pi * value / cohort.used) + 1)
        intercepts = cohort.sites if likelihood.has_site_baselines else 1
        count = len(likelihood.formula.terms) + intercepts * likelihood.has_intercept
        count += likelihood.variances or likelihood.is_linear
        own = {"log-likelihood": value, "parameters": count, "AIC": 2 * (count - value)}
        return {name: settled(each) for name, each in own.items() if math.isfinite(each)} | found

    def _variances(self) -> dict[str, float]:
        """Return the variances of a model with random intercepts, with an interval for the first.

        The interval is the profile likelihood's if the sites are equally informative. Otherwise it
        is that of as many equal sites as have the same information.
        """
        if (found := self._fit.variances()) is None:
            return {}
        (between, *residual), weights, information = found
        whole, sites = weights / information / 2, weights**2 / information / 2

        def excess(logarithm: float) -> float:
            return float(
                sites * (logarithm + math.expm1(-logarithm)) - scipy.special.chdtri(1, 0.05)
            )

        low, high = (
            between + whole * math.expm1(scipy.optimize.brentq(excess, 0, end)) for end in (-20, 20)
        )
        names = [f"variance between sites{end}" for end in ("", ", low", ", high")]
        each = zip([*names, "residual variance"], [between, low, high, *residual], strict=False)
        return {name: settled(max(0.0, value)) for name, value in each}

    def _spread_in_words(self) -> Iterator[str]:
        likelihood = self._likelihood
        if not (found := list(self._variances().values())):
            return
        between, low, high, *residual = found
        text = (
            f"The variance of the sites' intercepts is {between:.3g} (95% interval about {low:.3g} "
            f"to {high:.3g}), which is a standard deviation of {math.sqrt(between):.3g}."
        )
        if residual:
            share = between / (between + residual[0])
            yield f"{text} That is {share:.1%} of the variance that the terms leave unexplained."
        else:
            ratio = math.exp(min(math.sqrt(2 * between) * scipy.special.ndtri(0.75), 100))
            yield (
                f"{text} For the same patient at two sites drawn at random, the median "
                f"{likelihood.measure.lower()} of the higher to the lower is {ratio:.3g}."
            )

    def between_sites(self) -> Iterator[Finding]:
        """Yield the section on how the sites differ, with Cochran's Q for each term."""
        names, titles = self._likelihood.formula.names, titles_of(self._likelihood)
        paragraphs, tests, rows, missing = list(self._spread_in_words()), [], [], []
        totals = self._values("distances").T if self._plan.compared and self._total else ()
        for place, (sites, squares, away, weight) in zip(self._plan.compared, totals, strict=False):
            q, df = squares - (away**2 / weight if weight else 0), round(sites) - 1
            for test in (
                found := Hypothesis.of(f"heterogeneity: {names[place]}", titles[place], q, df)
            ):
                beyond = 1 - df / test.statistic if test.statistic > df else 0
                rows.append([test.title, df + 1, *test.cells, f"{beyond:.0%}"])
            tests += found
            missing += [names[place]] * (not found)
        if rows:
            paragraphs.append(
                "Each site with enough patients fitted the model to its own rows. Only totals of "
                "those estimates left the sites, and each site's report shows its own."
            )
        if missing:
            paragraphs.append(
                f"Too few sites have enough patients to estimate {listing(missing)} by themselves, "
                "so there is no test that the effect differs between them."
            )
        if paragraphs:
            yield Section("How the sites differ", paragraphs)
        if rows:
            caption = (
                "Cochran's Q tests whether a term has the same effect at every site. I² is the "
                "share of the variation in the sites' estimates that is beyond chance."
            )
            yield Table(["Term", "Sites", "Q", "df", "p", "I²"], rows, caption)
        yield from tests
