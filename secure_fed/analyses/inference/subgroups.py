"""The effect of a term in each subgroup of a column that it interacts with."""

from collections.abc import Iterator

import numpy as np

from secure_fed.analyses.inference.coefficients import (
    Estimates,
    forest,
    line_of,
    numbers_of,
    written,
)
from secure_fed.analyses.inference.hypotheses import written_p
from secure_fed.analyses.inference.interactions import at_values, levels_of, typical_values
from secure_fed.analyses.inference.likelihood import Likelihood
from secure_fed.analyses.inference.model_tests import wald
from secure_fed.methods import Result, Section, Table
from secure_fed.plan.formula import Factor
from secure_fed.plan.results import Cell

FILE = "subgroups.csv"
COLUMNS = ("term", "subgroup", "estimate", "standard_error", "low", "high", "p", "p_interaction")


def _crossings(likelihood: Likelihood) -> Iterator[tuple[Factor, str]]:
    """Yield each factor of a two-way interaction's one column, with the other, which has groups.

    The subgroups are those of the second column, as in `arm * sex`, unless only the first has any.
    """
    formula, data = likelihood.formula, likelihood.data
    for pair in dict.fromkeys(tuple(f.column for f in t) for t in formula.terms if len(t) == 2):
        effect, by = pair if levels_of(pair[1], formula, data) else pair[::-1]
        if levels_of(by, formula, data) and not formula.basis_of(effect):
            crossed = (t for t in formula.terms if tuple(f.column for f in t) == pair)
            for factor in dict.fromkeys(f for t in crossed for f in t if f.column == effect):
                yield factor, by


def subgroups(likelihood: Likelihood, found: Estimates) -> Iterator[Result]:
    """Yield the report's table and plot, and the file, if the model has such interactions."""
    formula, data, rows, table, lines = (
        likelihood.formula,
        likelihood.data,
        list[list[Cell]](),
        [],
        [],
    )
    typical, first = (
        typical_values(formula, data, found.means),
        len(found.values) - len(found.means),
    )
    for factor, by in _crossings(likelihood):
        levels = levels_of(by, formula, data)
        weights = np.array(
            [at_values(formula, (factor,), typical | own) for own in levels.values()]
        )
        p = next((test.p for test in wald(found, "", "", weights[1:] - weights[0])), None)
        for place, (level, own) in enumerate(zip(levels, weights, strict=True)):
            if own.any():
                numbers = numbers_of(found, np.pad(own, (first, 0)))
                lines.append(line_of(likelihood, f"{factor.name}, in {level}", numbers))
                rows.append([factor.name, level, *numbers, p])
                name, shown_p = ("", "") if place else (factor.name, written_p(p))
                table.append([name, level, *written(lines[-1]), shown_p])
    if not rows:
        return
    measure, text = likelihood.measure, "These come from the model's interactions."
    if len({by for _, by in _crossings(likelihood)}) > 1 or any(
        f.column in typical for term in formula.terms if len(term) > 1 for f in term
    ):
        text += " Any other column that a term interacts with is at its reference, or at its mean."
    caption = f"The p for interaction tests that the subgroups have the same effect. See {FILE}."
    yield Section("Effects in subgroups", [text])
    yield Table(["Term", "Subgroup", measure, "95% interval", "p for interaction"], table, caption)
    known = [line for line in lines if line.low is not None]
    yield from forest(likelihood, known, "in subgroups, with their 95% intervals")
    yield Table(COLUMNS, rows, file=FILE)
