"""A fit's estimates as `coefficients.csv`, and as a table and a forest plot for the report."""

import math
from typing import Any

import numpy as np
from scipy import special

from secure_fed.methods import Estimate, Forest, Result, Section, Table
from secure_fed.methods.inference.fit import Estimates
from secure_fed.methods.inference.likelihood import Likelihood
from secure_fed.methods.inference.regression import references
from secure_fed.methods.inference.study import spelt

FILE = "coefficients.csv"
COLUMNS = ("term", "estimate", "standard_error", "low", "high", "p")
INTERCEPT = "intercept"

_LARGEST_EXPONENT = 700


def publish(likelihood: Likelihood, found: Estimates) -> list[Result]:
    """Intervals are Wald's, at 95%. The terms come in the order of the coordinator's study."""
    values, errors, formula = found.values, found.errors, likelihood.formula
    with np.errstate(divide="ignore", invalid="ignore"):
        z = -np.abs(values / errors)
    if found.freedom is None:
        reach, p = special.ndtri(0.975), 2 * special.ndtr(z)
    else:
        reach, p = special.stdtrit(found.freedom, 0.975), 2 * special.stdtr(found.freedom, z)
    numbers = np.stack([values, errors, values - reach * errors, values + reach * errors, p], 1)
    cells = [[None if math.isnan(value) else value for value in row] for row in numbers.tolist()]
    first, names, order = len(values) - len(formula.terms), formula.names, _order(likelihood)
    rows: list[tuple[Any, ...]] = [(names[place], *cells[first + place]) for place in order]

    def shown(value: float | None) -> float | None:
        is_ratio = likelihood.ratios and value is not None
        return math.exp(min(value or 0, _LARGEST_EXPONENT)) if is_ratio else value

    lines = [Estimate(r[0], shown(r[1]) or 0.0, shown(r[3]), shown(r[4])) for r in rows]
    table = [
        [line.name, *_written(line), _p(row[5])] for line, row in zip(lines, rows, strict=True)
    ]
    measure = likelihood.measure
    return [
        Section(f"{measure}s", [*found.summary, *_penalty(likelihood)]),
        Table(["Term", measure, "95% interval", "p"], table, _caption(likelihood)),
        Forest(measure, lines, likelihood.ratios, f"{measure}s, with any 95% intervals"),
        Table(COLUMNS, [*((INTERCEPT, *row) for row in cells[:first]), *rows], file=FILE),
        *found.treatment,
    ]


def _order(likelihood: Likelihood) -> list[int]:
    terms, known = likelihood.formula.terms, likelihood.data.columns
    columns = [spelt(name, known) for name in likelihood.terms.options.columns or known]
    places = [columns.index(term[0].column) if len(term) == 1 else len(columns) for term in terms]
    return sorted(range(len(terms)), key=places.__getitem__)


def _written(line: Estimate) -> tuple[str, str]:
    """With as many decimals as it takes to tell the interval's ends apart."""
    if line.low is None or line.high is None:
        return f"{line.value:.3g}", "not given"
    finest = min(line.high - line.low, line.low if line.low > 0 else math.inf)
    decimals = max(1 - math.floor(math.log10(finest)), 2 * (abs(line.value) < 10)) if finest else 2
    form = f",.{decimals}f" if decimals <= 8 and abs(line.high) < 1e9 else ".3g"
    return f"{line.value:{form}}", f"{line.low:{form}} to {line.high:{form}}"


def _p(value: float | None) -> str:
    if value is None:
        return ""
    return "<0.001" if value < 0.001 else f"{value:.3f}" if value < 0.1 else f"{value:.2f}"


def _caption(likelihood: Likelihood) -> str:
    formula, chosen = likelihood.formula, references(likelihood.terms.options, likelihood.data)
    parts = ["Each effect is adjusted for the others. A number's is for one more of its own unit."]
    if any(likelihood.data.columns[name].dates for name in formula.columns):
        parts.append("A date's unit is a day.")
    if chosen:
        listed = ", ".join(f"{name}={category}" for name, category in chosen.items())
        parts.append(f"A category is compared with its column's reference: {listed}.")
    if formula.offset:
        parts.append(f"{formula.offset} is an offset.")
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
