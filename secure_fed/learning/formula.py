"""A formula's terms and predictions, from rows that were read in their own units.

Fits and `predict` compute them in NumPy. The same code runs on tensors, so that a fitted formula
can be a `torch.nn.Module`, and can be exported.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from secure_fed.arrays import Array, Kind, cast, is_tensor, library_of, type_of
from secure_fed.expressions.operations import NUMPY, ArrayLibrary, evaluate
from secure_fed.plan.formula import Factor, Formula, range_of
from secure_fed.study.keys.data_keys import Column, Data


def _library(x: Array) -> ArrayLibrary:
    on = library_of(x)
    return (
        ArrayLibrary(on, lambda value: on.tensor(value, dtype=on.float64))
        if is_tensor(x)
        else NUMPY
    )


class Design:
    """Computes a formula from `x`, whose columns are in name order. What is missing stays NaN."""

    def __init__(self, formula: Formula, data: Data) -> None:
        self.formula, self.data = formula, data
        self.places = {name: place for place, name in enumerate(sorted(data.columns))}

    @np.errstate(all="ignore")
    def terms(self, x: Kind) -> Kind:
        """Return the value of each term, with the shape (rows, terms)."""
        products = [[self._factor(x, factor) for factor in term] for term in self.formula.terms]
        terms = [math.prod(rest, start=one) for one, *rest in products]
        found: Kind = library_of(x).stack(terms).T  # a fit takes the terms one at a time
        return found

    @np.errstate(all="ignore")
    def offset(self, x: Kind) -> Kind:
        """Return each row's offset. It is not finite where the exposure is not above 0."""
        formula, on = self.formula, library_of(x)
        offset: Kind = on.zeros_like(x[:, 0])
        if formula.offset:
            offset = offset + x[:, self.places[formula.offset]]
        if formula.exposure:
            offset = offset + on.log(x[:, self.places[formula.exposure]])
        return offset

    def weights(self, x: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return each row's weight in the fit."""
        name = self.formula.weights
        return x[:, self.places[name]] if name else np.ones_like(x[:, 0])

    def gaps(self, x: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Mark each missing value or unusable exposure, as (rows, the formula's columns)."""
        names = self.formula.columns
        found = ~np.isfinite(x).T[[self.places[name] for name in names]]
        if exposure := self.formula.exposure:
            found[names.index(exposure)] |= x[:, self.places[exposure]] <= 0
        return np.ascontiguousarray(found).T

    def usual_offset(self) -> float:
        """Return the offset of a row whose values are in the middle of their ranges."""
        columns = [self.data.columns[name] for name in self.places]
        middles = [0.0 if column.categories else sum(range_of(column)) / 2 for column in columns]
        return float(np.nan_to_num(self.offset(np.array([middles]))[0]))

    def _factor(self, x: Any, factor: Factor) -> Any:
        values = x[:, self.places[factor.column]]
        if factor.category is None:
            return values
        place = (self.data.columns[factor.column].categories or []).index(factor.category)
        on = library_of(x)
        return on.where(on.isnan(values), values, cast(values == place, type_of(values)))


class DerivingDesign(Design):
    """A `Design` for rows that have only the study's own columns. Give it what `derive` returns."""

    def __init__(self, formula: Formula, columns: Mapping[str, Column]) -> None:
        needed = {*formula.variables, formula.offset, formula.exposure}
        derived = {name: each for name, each in formula.derived.items() if name in needed}
        self._inputs, formula = sorted(columns), structs.replace(formula, derived=derived)
        own = {**columns, **{name: each.declared() for name, each in formula.derived.items()}}
        super().__init__(formula, Data.model_construct(kind="table", columns=own))

    def derive(self, x: Kind) -> Kind:
        """Add the derived columns to `x`, whose columns are in name order."""
        if not self.formula.derived:
            return x
        columns = {name: x[:, place] for place, name in enumerate(self._inputs)}
        derived = {
            n: evaluate(own.node, columns, _library(x)) for n, own in self.formula.derived.items()
        }
        found: Kind = library_of(x).stack([(columns | derived)[name] for name in self.places], 1)
        return found


class Response:
    """What a formula gives for rows of the study's own columns, once it is `fitted`.

    `fitted` holds the arrays that `Formula.fields` names, of the same kind as `x`. A term that a
    row lacks is taken at its mean, so that it adds nothing.
    """

    def __init__(self, formula: Formula, data: Data) -> None:
        self._design, self._link = DerivingDesign(formula, data.columns), formula.link
        self._usual_offset = self._design.usual_offset()
        self._bin_lengths = np.diff([0.0, *data.time_bins]).tolist()

    @np.errstate(all="ignore")
    def outputs(self, x: Any, fitted: Mapping[str, Any]) -> Any:
        """Return what a network would: the logits, the value, or the hazards' log odds."""
        on, linear = library_of(x), self._linear(x, fitted)
        if self._link == "logit":
            return on.concat([on.zeros_like(linear), linear], 1)
        if self._bin_lengths:
            hazards = self._hazards(linear)
            return hazards + on.log(-on.expm1(-hazards))
        return on.exp(linear) if self._link == "log" else linear

    @np.errstate(all="ignore")
    def predictions(self, x: Any, fitted: Mapping[str, Any]) -> Any:
        """Return the numbers that `predict` writes, as (rows, columns)."""
        on = library_of(x)
        if self._link == "logit":
            linear = self._linear(x, fitted)
            return 1 / (1 + on.exp(on.concat([linear, -linear], 1)))
        if self._bin_lengths:
            return -on.expm1(-self._hazards(self._linear(x, fitted)).cumsum(1)).mean(1)[:, None]
        return self.outputs(x, fitted)

    def _linear(self, x: Any, fitted: Mapping[str, Any]) -> Any:
        """Return the linear predictor, with the shape (rows, intercepts)."""
        on, x = library_of(x), self._design.derive(cast(x, "float64"))
        terms, offset = self._design.terms(x), self._design.offset(x)
        effect = on.nan_to_num(terms - fitted["means"]) @ fitted["coefficients"]
        return (
            fitted["intercepts"] + (effect + on.nan_to_num(offset, nan=self._usual_offset))[:, None]
        )

    def _hazards(self, linear: Any) -> Any:
        """Return the cumulative hazard within each time bin."""
        library = _library(linear)
        return library.module.exp(linear) * library.constant(self._bin_lengths)
