"""A regression's terms, as plain data. `learning/formula.py` computes them.

A model's file stores its formula, so it predicts without the method that fitted it.
"""

import math
from typing import Any, Literal

import msgspec
from msgspec import Struct

from secure_fed.expressions.nodes import Derived
from secure_fed.plan.steps import Field
from secure_fed.study.keys.data_keys import Column, Data

MAX_TERMS = 300


class Factor(Struct, frozen=True):
    """One factor of a term: a column's value or, with `category`, that category's indicator."""

    column: str
    category: str | None = None

    @property
    def name(self) -> str:
        """The factor's name in `coefficients.csv`."""
        return self.column if self.category is None else f"{self.column}={self.category}"


Term = tuple[Factor, ...]  # a term is the product of its factors


class Formula(Struct, frozen=True):
    """A linear predictor: intercept + Σ coefficient·(term − mean) + offset + log(exposure).

    For survival there is an intercept for each time bin: the logarithm of its hazard.

    Attributes:
        terms: The products of factors, each of which has one coefficient.
        link: The function of the outcome's mean that the predictor models.
        offset: The column that is added with no coefficient.
        exposure: The column whose logarithm is added with no coefficient.
        derived: How each column that is not the study's own is computed. Those of one spline share
            their `basis`.
        sources: For each term, the term of the study's `formula` that gave it, such as `age:stage`.
        weights: The column that holds each row's weight in the fit.
        entry: For survival, the column with the time after which each row is at risk.
    """

    terms: tuple[Term, ...]
    link: Literal["identity", "logit", "log"]
    offset: str | None = None
    exposure: str | None = None
    derived: dict[str, Derived] = {}
    sources: tuple[str, ...] = ()
    weights: str | None = None
    entry: str | None = None

    @property
    def names(self) -> list[str]:
        """The name of each term."""
        return [":".join(factor.name for factor in term) for term in self.terms]

    @property
    def variables(self) -> list[str]:
        """The columns of the terms, in the order in which they first occur."""
        return list(dict.fromkeys(factor.column for term in self.terms for factor in term))

    @property
    def columns(self) -> list[str]:
        """The columns that the fit reads, in name order. Some may be derived."""
        others = self.offset, self.exposure, self.weights, self.entry
        return sorted({*self.variables, *filter(None, others)})

    @property
    def inputs(self) -> list[str]:
        """The study's own columns that a prediction needs, in name order."""
        named = {*self.variables, *filter(None, (self.offset, self.exposure))}
        read = (self.derived[n].node.columns if n in self.derived else [n] for n in named)
        return sorted({name for own in read for name in own})

    @property
    def groups(self) -> dict[str, list[int]]:
        """The places of the terms that belong together: a spline's, or a column's categories."""
        sources = self.sources or [":".join(f.column for f in term) for term in self.terms]
        return {name: [n for n, own in enumerate(sources) if own == name] for name in sources}

    def basis_of(self, column: str) -> str:
        """Return the name of the spline or polynomial that a column belongs to, or an empty one."""
        return self.derived[column].basis if column in self.derived else ""

    def is_curved(self, place: int) -> bool:
        """Return whether a term has a column of a basis, and so means nothing by itself."""
        return any(self.basis_of(factor.column) for factor in self.terms[place])

    def as_stored(self) -> dict[str, Any]:
        """Return it as JSON's types, without the optional keys that it does not use."""
        stored: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self))
        return {k: v for k, v in stored.items() if v or k in ("terms", "offset", "exposure")}

    def fields(self, data: Data) -> tuple[Field, ...]:
        """Return the tensors that make up the fitted model."""
        count, intercepts = len(self.terms), max(1, len(data.time_bins))
        return (
            Field("intercepts", "the model's intercept, or baseline", (intercepts,), "float64"),
            Field("coefficients", "a coefficient for each term", (count,), "float64"),
            Field("means", "the terms' means", (count,), "float64"),
        )


def range_of(column: Column) -> tuple[float, float]:
    """Return the declared range of a column of numbers, or of dates as day numbers."""
    low, high = column.range or [float(day.toordinal()) for day in column.dates or ()]
    return low, high


def is_indicator(term: Term, data: Data) -> bool:
    """Return whether each factor is a category, or a number that is declared from 0 to 1."""
    return all(f.category is not None or data.columns[f.column].range == [0, 1] for f in term)


def declared_spread(term: Term, data: Data) -> float:
    """Guess a term's standard deviation from the declared ranges alone."""
    centres, squares = [], []
    for factor in term:
        column = data.columns[factor.column]
        low, high = (0, 2) if column.categories else range_of(column)
        centres.append(0.5 if column.categories else (low + high) / 2)
        squares.append(centres[-1] ** 2 + ((high - low) / 4) ** 2)
    return math.sqrt(math.prod(squares) - math.prod(centres) ** 2) or 1.0
