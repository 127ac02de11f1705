"""The curve of a spline or a polynomial, with its band, and the test that it is not a line."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from secure_fed.analyses.inference.coefficients import Estimates, line_of, numbers_of
from secure_fed.analyses.inference.hypotheses import Finding, settled, table_of
from secure_fed.analyses.inference.interactions import at_values, levels_of, typical_values
from secure_fed.analyses.inference.likelihood import Likelihood
from secure_fed.analyses.inference.limbs import Floats
from secure_fed.analyses.inference.model_tests import wald
from secure_fed.expressions import splines
from secure_fed.expressions.nodes import Node
from secure_fed.expressions.operations import evaluate
from secure_fed.methods import Section, Table
from secure_fed.plan.formula import Factor, range_of
from secure_fed.plan.results import Cell, EffectCurves, EffectLine
from secure_fed.plan.view import nameable_columns

FILE = "splines.csv"
COLUMNS = ("term", "subgroup", "value", "reference", "estimate", "standard_error", "low", "high")

_POINTS, _MOST_LINES = 101, 5


class _Basis:
    """The columns of one basis, on a grid of the variable that they are made from."""

    def __init__(self, likelihood: Likelihood, name: str, columns: Sequence[str]) -> None:
        self.name, self.columns, self.at = name, columns, np.zeros(0)
        nodes = [likelihood.formula.derived[column].node for column in columns]
        read = sorted({each for node in nodes for each in node.columns})
        is_spline = nodes[0].operation in splines.KINDS
        if (
            len(read) == 1
            and not (own := nameable_columns(likelihood.terms.source)[read[0]]).categories
        ):
            self.variable, ends = read[0], range_of(own)
            if is_spline and nodes[0].arguments[0].operation == "column":
                ends = nodes[0].numbers[2], nodes[0].numbers[-1]  # its outer knots
                if nodes[0].operation == "rcs":  # whose tails are part of the curve
                    ends = range_of(own)
        elif is_spline:  # it is of an expression, which then stands on the axis
            self.variable, ends = name, (nodes[0].numbers[2], nodes[0].numbers[-1])
            nodes = [Node(n.operation, (Node("column", column=name),), n.numbers) for n in nodes]
        else:
            return
        self._nodes, at = nodes, np.linspace(*ends, _POINTS)
        self.at = at[np.isfinite(self.values(at)).all(1)]
        # The test of linearity is in the spline's own argument, such as log(x).
        inner = nodes[0].arguments[0] if is_spline else nodes[0]
        self.argument = evaluate(inner, {self.variable: self.at})

    def values(self, at: Floats) -> Floats:
        return np.column_stack([evaluate(node, {self.variable: at}) for node in self._nodes])

    def line(self) -> Floats:
        """Return the coefficients with which the columns add up to a straight line."""
        values = self.values(self.at)
        values = values - values.mean(0)
        scales = np.linalg.norm(values, axis=0).clip(min=1e-300)
        wanted = self.argument - self.argument.mean()
        return np.asarray(np.linalg.lstsq(values / scales, wanted)[0] / scales)


def _bases(likelihood: Likelihood) -> list[_Basis]:
    formula = likelihood.formula
    names = dict.fromkeys(filter(None, map(formula.basis_of, formula.variables)))
    own = {n: [c for c in formula.variables if formula.basis_of(c) == n] for n in names}
    found = (_Basis(likelihood, name, columns) for name, columns in own.items())
    return [each for each in found if len(each.at) > len(each.columns)]


def _subgroups(likelihood: Likelihood, basis: _Basis) -> Mapping[str, Mapping[str, float]]:
    """Return the groups of the first column that the basis interacts with, or one of everyone."""
    formula = likelihood.formula
    crossed = (t for t in formula.terms if len(t) == 2 and Factor(basis.columns[0]) in t)
    each = (levels_of(f.column, formula, likelihood.data) for term in crossed for f in term)
    return next(filter(None, each), {"": {}})


def _reference(likelihood: Likelihood, basis: _Basis, means: Floats) -> float:
    """Return a round value near the patients' mean, or else the middle of the grid."""
    terms, middle = likelihood.formula.terms, basis.at[len(basis.at) // 2]
    if all((Factor(name),) in terms for name in basis.columns):
        mean = means[[terms.index((Factor(name),)) for name in basis.columns]] @ basis.line()
        away = np.abs(basis.values(basis.at) @ basis.line() - mean)
        middle = basis.at[np.argmax(away <= away.min() + 1e-6 * away.max())]
    decimals = 1 - int(np.floor(np.log10(np.ptp(basis.at))))
    rounded = round(settled(middle), decimals)
    return rounded if np.isfinite(basis.values(np.array([rounded]))).all() else float(middle)


def spline_curves(likelihood: Likelihood, found: Estimates) -> Iterator[Finding]:
    """Yield a plot for each basis of the formula, the tests of linearity, and the file."""
    formula, measure, rows, tests = likelihood.formula, likelihood.measure, list[list[Cell]](), []
    if not (bases := _bases(likelihood)):
        return
    typical, first = (
        typical_values(formula, likelihood.data, found.means),
        len(found.values) - len(found.means),
    )
    text = (
        "Each curve compares a patient who has that value with one who has the reference value, "
        f"and is otherwise the same. The bands are pointwise 95% intervals. {FILE} has the numbers."
    )
    yield Section("Curved effects", [text])
    for basis in bases:
        reference, lines, bends = _reference(likelihood, basis, found.means), [], []
        changes = basis.values(basis.at) - basis.values(np.array([reference]))
        for level, values in _subgroups(likelihood, basis).items():
            own = np.array(
                [at_values(formula, (Factor(c),), typical | dict(values)) for c in basis.columns]
            )
            bends += list(_bends(basis, own))
            numbers = [numbers_of(found, np.pad(each, (first, 0))) for each in changes @ own]
            rows += [
                [basis.name, level, settled(value), reference, *each[:4]]
                for value, each in zip(basis.at, numbers, strict=True)
            ]
            points = [line_of(likelihood, level, each) for each in numbers]
            if all(point.low is not None for point in points):
                shown = [(p.value, p.low or 0.0, p.high or 0.0) for p in points]
                lines.append(EffectLine(level, *zip(*shown, strict=True)))
        caption = f"{measure}s for {basis.name}, against {reference:g}"
        if lines:
            at = list(map(settled, basis.at))
            yield EffectCurves(
                basis.variable, measure, at, lines[:_MOST_LINES], likelihood.ratios, caption
            )
        else:
            yield Section(
                basis.name, ["No curve is shown, since it cannot be told from the noise."]
            )
        if bends:
            tests += wald(found, f"non-linearity: {basis.name}", basis.name, np.array(bends))
    yield from table_of(tests, "Curve", "Wald tests that the curve is a straight line")
    yield from tests
    yield Table(COLUMNS, rows, file=FILE)


def _bends(basis: _Basis, weights: Floats) -> Floats:
    """Return contrasts that are all 0 if the columns' effects, with these weights, make a line."""
    line = basis.line()
    sizes = np.abs(line) * basis.values(basis.at).std(0)
    kept = int(np.argmax(sizes > sizes.max() / np.pi))  # the first large one, whatever the rounding
    return np.asarray(np.delete(weights - np.outer(line / line[kept], weights[kept]), kept, 0))
