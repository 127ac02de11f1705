"""A fit's estimates as `coefficients.csv`, and as a table and a forest plot for the report."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from secure_fed.analyses.inference.hypotheses import settled, written_p
from secure_fed.analyses.inference.interactions import effects_of
from secure_fed.analyses.inference.likelihood import Likelihood
from secure_fed.analyses.inference.limbs import Floats
from secure_fed.analyses.inference.regression import references
from secure_fed.analyses.inference.study import spelt
from secure_fed.methods import Estimate, Forest, Result, Section, Table

FILE = "coefficients.csv"
COLUMNS = ("term", "estimate", "standard_error", "low", "high", "p")
COVARIANCE_FILE = "covariance.csv"
INTERCEPT = "intercept"

_LARGEST_EXPONENT = 700
_NOTHING = 1e-8  # in standard errors. Less is rounding, which differs between machines


@dataclass(frozen=True)
class Estimates:
    """The estimates of any published intercept and then of the terms, in their own units."""

    values: Floats
    covariance: Floats
    means: Floats  # of the terms
    freedom: float | None  # for Student's t; None for the normal distribution
    summary: Sequence[str]  # paragraphs on the fit
    treatment: Sequence[Result]  # the headline, and what was done to the rows
    # Whether the sums say enough of the sum of `values` with these weights to publish it.
    is_known: Callable[[Floats], bool] = lambda weights: True


def publish(likelihood: Likelihood, found: Estimates) -> list[Result]:
    """Return the estimates with 95% Wald intervals, in the order of the coordinator's study."""
    formula, order = likelihood.formula, _order(likelihood)
    first, each = len(found.values) - len(formula.terms), np.eye(len(found.values))
    rows = [(INTERCEPT, *numbers_of(found, weights)) for weights in each[:first]]
    rows += [(formula.names[place], *numbers_of(found, each[first + place])) for place in order]
    chosen, table, lines = references(likelihood.terms.options, likelihood.data), [], []
    for place in order:
        for effect in effects_of(formula, place, likelihood.data, chosen, found.means):
            value, *_, p = numbers = numbers_of(found, np.pad(effect.weights, (first, 0)))
            line = line_of(likelihood, effect.name, numbers)
            table.append([line.name, *written(line), written_p(p)])
            lines += [line] * (
                effect.is_plotted and value is not None and not formula.is_curved(place)
            )
    measure = likelihood.measure
    return [
        Section(f"{measure}s", [*found.summary, *_penalty(likelihood)]),
        Table(["Term", measure, "95% interval", "p"], table, _caption(likelihood)),
        *forest(likelihood, lines, "with their 95% intervals"),
        Table(COLUMNS, rows, file=FILE),
        _covariances(found, [str(row[0]) for row in rows], [*range(first), *np.add(order, first)]),
    ]


def forest(likelihood: Likelihood, lines: Sequence[Estimate], about: str) -> list[Forest]:
    """Return a forest plot of these lines, if there are any. `about` ends its caption."""
    measure = likelihood.measure
    return [Forest(measure, lines, likelihood.ratios, f"{measure}s, {about}")] if lines else []


def titles_of(likelihood: Likelihood) -> list[str]:
    """Return each term's name, with where it holds if it is part of an interaction."""
    formula, data = likelihood.formula, likelihood.data
    chosen, means = references(likelihood.terms.options, data), np.zeros(len(formula.terms))
    return [effects_of(formula, n, data, chosen, means)[0].name for n in range(len(means))]


def _covariances(found: Estimates, names: Sequence[str], places: Sequence[int]) -> Table:
    """Return the estimates' covariance matrix, with no entry for a term that is withheld."""
    matrix = found.covariance[np.ix_(places, places)]
    matrix, variances = (matrix + matrix.T) / 2, np.diag(matrix)
    matrix *= matrix**2 > _NOTHING**2 * np.outer(variances, variances)
    known = list(map(found.is_known, np.eye(len(places))[places]))
    rows = [
        [
            name,
            *(
                settled(v) if is_known and both else None
                for v, both in zip(row, known, strict=True)
            ),
        ]
        for name, row, is_known in zip(names, matrix, known, strict=True)
    ]
    return Table(("term", *names), rows, file=COVARIANCE_FILE)


def line_of(likelihood: Likelihood, name: str, numbers: Sequence[float | None]) -> Estimate:
    """Return `numbers_of` on the report's scale, which may be that of ratios."""

    def shown(value: float | None) -> float | None:
        if value is None or not likelihood.ratios:
            return value
        return math.exp(min(value, _LARGEST_EXPONENT))

    value, _, low, high, _ = numbers
    return Estimate(name, shown(value) or 0.0, shown(low), shown(high))


def numbers_of(found: Estimates, weights: Floats) -> list[float | None]:
    """Return the estimate, error, interval and p-value of a weighted sum of coefficients."""
    if not found.is_known(weights):
        return [None] * 5
    value, error = weights @ found.values, np.sqrt(weights @ found.covariance @ weights)
    value = value * (abs(value) > _NOTHING * error)
    with np.errstate(divide="ignore", invalid="ignore"):
        z = -np.abs(value / error)
    if found.freedom is None:
        reach, p = scipy.special.ndtri(0.975), 2 * scipy.special.ndtr(z)
    else:
        reach, p = (
            scipy.special.stdtrit(found.freedom, 0.975),
            2 * scipy.special.stdtr(found.freedom, z),
        )
    numbers = value, error, value - reach * error, value + reach * error, p
    return [None if math.isnan(number) else settled(float(number)) for number in numbers]


def _order(likelihood: Likelihood) -> list[int]:
    terms, known = likelihood.formula.terms, likelihood.data.columns
    columns = [spelt(name, known) for name in likelihood.terms.options.columns or known]
    places = [columns.index(term[0].column) if len(term) == 1 else len(columns) for term in terms]
    return sorted(range(len(terms)), key=places.__getitem__)


def written(line: Estimate) -> tuple[str, str]:
    """Format an estimate and its interval, with enough decimals to tell the ends apart."""
    if line.low is None or line.high is None:
        return "not given", ""
    finest = min(line.high - line.low, line.low if line.low > 0 else math.inf)
    decimals = max(1 - math.floor(math.log10(finest)), 2 * (abs(line.value) < 10)) if finest else 2
    form = f",.{decimals}f" if decimals <= 8 and abs(line.high) < 1e9 else ".3g"
    return f"{line.value:{form}}", f"{line.low:{form}} to {line.high:{form}}"


def _caption(likelihood: Likelihood) -> str:
    formula, chosen = likelihood.formula, references(likelihood.terms.options, likelihood.data)
    parts = ["Each effect is adjusted for the others. A number's is for one more of its own unit."]
    if any(likelihood.data.columns[name].dates for name in formula.columns):
        parts.append("A date's unit is a day.")
    if chosen:
        listed = ", ".join(f"{name}={category}" for name, category in chosen.items())
        parts.append(f"A category is compared with its column's reference: {listed}.")
    if any(len(term) > 1 for term in formula.terms):
        how = "multiplies" if likelihood.ratios else "adds to"
        parts.append(
            "A term that is part of an interaction holds only where its row says. The "
            f"interaction's row {how} that effect for each step away from there."
        )
    if formula.offset:
        parts.append(f"{formula.offset} is an offset.")
    if likelihood.has_intercept and likelihood.has_site_baselines:
        parts.append(
            "The model's one intercept, for predicting elsewhere, is over all sites' rows."
        )
    if likelihood.variances:
        parts.append("Each effect is within a site, and the intercept is that of a median site.")
    if formula.exposure:
        parts.append(f"The logarithm of {formula.exposure} is an offset.")
    return " ".join([*parts, f"{FILE} has the coefficients{' (logarithms)' * likelihood.ratios}."])


def _penalty(likelihood: Likelihood) -> list[str]:
    ridge = likelihood.terms.options.ridge
    text = (
        f"A ridge penalty of {ridge:g} shrinks the estimates toward no effect. The intervals do "
        "not allow for that bias, so they may cover the truth less often than 95%."
    )
    return [text] if ridge else []
