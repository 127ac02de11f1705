"""A formula's terms and linear predictor, from rows that were read in their own units."""

import math
from collections.abc import Mapping

import torch
from msgspec import structs
from torch import Tensor, nn

from secure_fed.expressions.operations import ArrayLibrary, evaluate
from secure_fed.plan.formula import Factor, Formula, range_of
from secure_fed.study.keys.data_keys import Column, Data

_TORCH = ArrayLibrary(torch, lambda value: torch.tensor(value, dtype=torch.float64))


class Design:
    """Computes a formula from `x`, whose columns are in name order. What is missing stays NaN."""

    def __init__(self, formula: Formula, data: Data) -> None:
        self.formula, self.data = formula, data
        self.places = {name: place for place, name in enumerate(sorted(data.columns))}

    def terms(self, x: Tensor) -> Tensor:
        """Return the value of each term, with the shape (rows, terms)."""
        products = [[self._factor(x, factor) for factor in term] for term in self.formula.terms]
        return torch.stack([math.prod(rest, start=first) for first, *rest in products], 1)

    def offset(self, x: Tensor) -> Tensor:
        """Return each row's offset. It is not finite where the exposure is not above 0."""
        formula, offset = self.formula, torch.zeros_like(x[:, 0])
        if formula.offset:
            offset = offset + x[:, self.places[formula.offset]]
        if formula.exposure:
            offset = offset + x[:, self.places[formula.exposure]].log()
        return offset

    def weights(self, x: Tensor) -> Tensor:
        """Return each row's weight in the fit."""
        name = self.formula.weights
        return x[:, self.places[name]] if name else torch.ones_like(x[:, 0])

    def gaps(self, x: Tensor) -> Tensor:
        """Mark each missing value or unusable exposure, as (rows, the formula's columns)."""
        values = x[:, [self.places[name] for name in self.formula.columns]]
        is_exposure = torch.tensor([name == self.formula.exposure for name in self.formula.columns])
        return ~values.isfinite() | (is_exposure & (values <= 0))

    def usual_offset(self) -> float:
        """Return the offset of a row whose values are in the middle of their ranges."""
        columns = [self.data.columns[name] for name in self.places]
        middles = [0.0 if column.categories else sum(range_of(column)) / 2 for column in columns]
        return float(self.offset(torch.tensor([middles], dtype=torch.float64)).nan_to_num())

    def _factor(self, x: Tensor, factor: Factor) -> Tensor:
        values = x[:, self.places[factor.column]]
        if factor.category is None:
            return values
        place = (self.data.columns[factor.column].categories or []).index(factor.category)
        return torch.where(values.isnan(), values, (values == place).to(values.dtype))


class DerivingDesign(Design):
    """A `Design` for rows that have only the study's own columns. Give it what `derive` returns."""

    def __init__(self, formula: Formula, columns: Mapping[str, Column]) -> None:
        needed = {*formula.variables, formula.offset, formula.exposure}
        derived = {name: each for name, each in formula.derived.items() if name in needed}
        self._inputs, formula = sorted(columns), structs.replace(formula, derived=derived)
        own = {**columns, **{name: each.declared() for name, each in formula.derived.items()}}
        super().__init__(formula, Data.model_construct(kind="table", columns=own))

    def derive(self, x: Tensor) -> Tensor:
        """Add the derived columns to `x`, whose columns are in name order."""
        if not self.formula.derived:
            return x
        columns = {name: x[:, place] for place, name in enumerate(self._inputs)}
        derived = {
            n: evaluate(own.node, columns, _TORCH) for n, own in self.formula.derived.items()
        }
        return torch.stack([(columns | derived)[name] for name in self.places], 1)


class LinearPredictor(nn.Module):
    """A fitted formula. A term that a row lacks is taken at its mean, so that it adds nothing."""

    intercepts: Tensor
    coefficients: Tensor
    means: Tensor

    def __init__(self, formula: Formula, data: Data) -> None:
        super().__init__()
        self._design = DerivingDesign(formula, data.columns)
        self._usual_offset = self._design.usual_offset()
        for field in formula.fields(data):
            self.register_buffer(field.name, torch.zeros(field.shape, dtype=torch.float64))

    def forward(self, x: Tensor) -> Tensor:
        """Return the linear predictor, with the shape (rows, intercepts)."""
        x = self._design.derive(x.double())
        terms, offset = self._design.terms(x), self._design.offset(x)
        effect = (terms - self.means).nan_to_num() @ self.coefficients
        return self.intercepts + (effect + offset.nan_to_num(self._usual_offset))[:, None]
