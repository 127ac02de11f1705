"""The report's section on the model as a whole: Wald tests, the log-likelihood and AIC."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from secure_fed.analyses.inference.coefficients import Estimates
from secure_fed.analyses.inference.diagnostics import DiagnosticPlan
from secure_fed.analyses.inference.elimination import inverse_of
from secure_fed.analyses.inference.hypotheses import FILE, Finding, Hypothesis, table_of
from secure_fed.analyses.inference.likelihood import Likelihood
from secure_fed.analyses.inference.limbs import Floats
from secure_fed.methods import Section, Table

FIT_FILE = "fit.csv"


def wald(found: Estimates, name: str, title: str, contrasts: Floats) -> list[Hypothesis]:
    """Test that each row of `contrasts`, which are weights on the terms, gives 0."""
    contrasts = np.pad(contrasts, ((0, 0), (len(found.values) - contrasts.shape[1], 0)))
    if not all(map(found.is_known, contrasts)):
        return []
    inverse = inverse_of(contrasts @ found.covariance @ contrasts.T)
    statistic = inverse.length(contrasts @ found.values)
    return Hypothesis.of(name, title, statistic, inverse.rank, found.freedom)


def model_tests(
    likelihood: Likelihood,
    found: Estimates,
    ratio: Sequence[Hypothesis],
    measures: Mapping[str, float],
) -> Iterator[Finding]:
    """Yield the section, given any likelihood-ratio test and the rows of `fit.csv`."""
    each = np.eye(len(likelihood.formula.terms))
    whole = [*ratio, *wald(found, "wald", "Wald: all terms", each)]
    by_term = [
        test
        for name, places in likelihood.formula.groups.items()
        for test in wald(found, f"wald: {name}", f"Wald: {name}", each[places])
    ]
    paragraphs = list(_omissions(likelihood, measures))
    if "AIC" in measures:
        kind = "partial log-likelihood" if likelihood.data.time else "log-likelihood"
        text = (
            f"The {kind} is {measures['log-likelihood']:,.1f}, with {measures['parameters']:.0f} "
            f"parameters, so AIC is {measures['AIC']:,.1f}. Compare it only with that of a model "
            "of the same rows."
        )
        paragraphs.insert(0, text)
    yield Section("Tests of the model", paragraphs)
    caption = (
        "Each tests that those terms have no effect, given the others. A term with one coefficient "
        f"has its p in the first table. {FILE} has every test."
    )
    yield from table_of([*whole, *(test for test in by_term if test.df > 1)], "Test", caption)
    yield from (*whole, *by_term)
    if measures:
        yield Table(("statistic", "value"), list(measures.items()), file=FIT_FILE)


def _omissions(likelihood: Likelihood, measures: Mapping[str, float]) -> Iterator[str]:
    """Yield sentences on what is not given, and why."""
    terms, plan = likelihood.terms, DiagnosticPlan(likelihood.terms)
    names = ["log-likelihood", "AIC", "likelihood-ratio test"]
    names += ["test of proportional hazards"] * bool(terms.data.time)
    if terms.private or terms.options.ridge:
        why = "Under DP" if terms.private else "With a ridge penalty"
        yield f"{why} there is no {', '.join(names)} or test that an effect differs between sites."
    elif not plan.has_likelihood:
        yield f"With weights there is no {', '.join(names[:-1])} or {names[-1]}."
    else:
        if "AIC" not in measures:
            yield (
                "The log-likelihood and AIC are not given, since they would show how many of a few "
                "patients, or of those at one or two sites, have a count above 1."
            )
        if not plan.has_null:
            yield "There is no likelihood-ratio test, since the model without terms was not fitted."
        elif terms.options.errors == "robust":
            yield "Only the Wald tests are robust. The others assume that the model is right."
