"""Say where the effect of a term holds, when that term is also part of an interaction.

Its coefficient is then its effect where the other columns of the interaction are 0, or at their
reference. For a number such as age, nobody may be at 0, so the effect at its mean is given too.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from secure_fed.analyses.inference.limbs import Floats
from secure_fed.plan.formula import Factor, Formula, Term, is_indicator
from secure_fed.study.keys.data_keys import Data


@dataclass(frozen=True)
class Effect:
    """A sum of coefficients with these `weights`, and the name that the report gives it."""

    name: str
    weights: Floats
    is_plotted: bool = True


def at_values(formula: Formula, term: Term, values: Mapping[str, float]) -> Floats:
    """Return the weights that give a term's effect at these values of other factors (else 0)."""
    weights = np.zeros(len(formula.terms))
    for place, other in enumerate(formula.terms):
        if set(term) <= set(other):
            further = set(other) - set(term)
            weights[place] = math.prod(values.get(factor.name, 0) for factor in further)
    return weights


def typical_values(formula: Formula, data: Data, means: Floats) -> dict[str, float]:
    """Return the rounded mean of each number that is a term by itself."""
    return {
        term[0].column: float(f"{mean:.3g}")
        for term, mean in zip(formula.terms, means, strict=True)
        if len(term) == 1 and not is_indicator(term, data)
    }


def levels_of(column: str, formula: Formula, data: Data) -> dict[str, dict[str, float]]:
    """Return each group of a column, with the `values` that stand for it. A number has none."""
    if categories := data.columns[column].categories:
        return {(name := Factor(column, each).name): {name: 1.0} for each in categories}
    is_flag = is_indicator((Factor(column),), data) and not formula.basis_of(column)
    return {f"{column}={value}": {column: float(value)} for value in (0, 1) if is_flag}


def effects_of(
    formula: Formula, place: int, data: Data, references: Mapping[str, str], means: Floats
) -> list[Effect]:
    """Return a term's coefficient and, if it interacts with a number, its effect at the mean."""
    term, name = formula.terms[place], formula.names[place]
    wider = (other for other in formula.terms if set(term) < set(other))
    partners = sorted({f.column for other in wider for f in other} - {f.column for f in term})
    typical = {c: v for c, v in typical_values(formula, data, means).items() if c in partners}

    def effect(values: Mapping[str, float], *, is_plotted: bool) -> Effect:
        where = [
            f"{each} = {references.get(each, f'{values.get(each, 0):g}')}" for each in partners
        ]
        title = f"{name}, where {' and '.join(where)}" if where else name
        return Effect(title, at_values(formula, term, values), is_plotted)

    own = effect({}, is_plotted=not typical)
    return [own, effect(typical, is_plotted=True)] if typical else [own]
