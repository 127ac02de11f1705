"""Make an analysis's table from the rows of a site's file, as the plan's `AnalysisView` says.

Each row of the result depends on one row of the file alone, so DP's bounds hold for it too.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secure_fed.data.read_counts import ColumnCounts
from secure_fed.data.rows import UNLABELLED, ArrayRows, Rows, is_labelled
from secure_fed.expressions.nodes import Node
from secure_fed.expressions.operations import evaluate
from secure_fed.learning.formula import DerivingDesign
from secure_fed.plan.terms import Terms
from secure_fed.plan.view import (
    TREATMENT_WEIGHT,
    AnalysisView,
    FormulaOutcome,
    Propensity,
    nameable_columns,
)

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


def columns_of(terms: Terms, read: ArrayRows) -> dict[str, Floats]:
    """Return each column that an expression may name, from rows that were read whole."""
    return dict(zip(nameable_columns(terms.source), read.x.T, strict=False))


def values_of(node: Node, columns: Mapping[str, Floats]) -> Floats:
    """Return an expression's value in each row, even if it reads no column."""
    return np.broadcast_to(evaluate(node, columns), next(iter(columns.values())).shape)


def where_mask(terms: Terms, read: ArrayRows) -> Mask:
    """Return which rows meet the analysis's `where`. One for which that is unknown does not."""
    if terms.view is None or terms.view.where is None:
        return np.ones(len(read), bool)
    return np.asarray(values_of(terms.view.where, columns_of(terms, read)) == 1)


def cohort_mask(terms: Terms, read: ArrayRows) -> Mask:
    """Return which rows meet the analysis's `where` and, if it is weighted, have a weight.

    Args:
        terms: The analysis's plan.
        read: A site's rows, as read with `Data.read_whole`. `Plan.data_of` asks for that.
    """
    meets, view = where_mask(terms, read), terms.view or AnalysisView()
    if view.propensity:
        return meets & propensity_rows(view.propensity, terms, read)[2]
    if view.weights:
        meets &= values_of(view.derived[view.weights].node, columns_of(terms, read)) > 0
    return meets


def propensity_rows(of: Propensity, terms: Terms, read: ArrayRows) -> tuple[Floats, Floats, Mask]:
    """Return each row's terms and offset in an earlier fit, its treatment, and if it was fitted."""
    columns, design = (
        columns_of(terms, read),
        DerivingDesign(of.formula, nameable_columns(terms.source)),
    )
    own = design.derive(np.stack([columns[name] for name in sorted(columns)], 1))
    x = np.column_stack([design.terms(own), design.offset(own)])
    treated = values_of(of.treatment.node, columns)
    is_fitted = np.isfinite(x).all(1) & ~np.isnan(treated)
    return x, treated, is_fitted & (values_of(of.where, columns) == 1 if of.where else True)


def _labels(outcome: FormulaOutcome, columns: Mapping[str, Floats]) -> NDArray[Any]:
    y = values_of(outcome.value.node, columns)
    if outcome.duration:
        y = np.column_stack([values_of(outcome.duration.node, columns), y])
        return np.where(np.isnan(y).any(1, keepdims=True), np.nan, y)
    if outcome.value.categories:
        return np.nan_to_num(y, nan=UNLABELLED).astype(np.int64)
    return y.copy()


def _labels_of(terms: Terms, read: ArrayRows) -> NDArray[Any]:
    outcome = terms.view and terms.view.outcome
    return _labels(outcome, columns_of(terms, read)) if outcome else read.y


def analysed_mask(terms: Terms, read: ArrayRows) -> Mask:
    """Return which of the rows `analysis_rows` keeps: those of the cohort with an outcome."""
    labels = _labels_of(terms, read)
    kept = cohort_mask(terms, read) & is_labelled(labels)
    if terms.formula and (name := terms.formula.entry):  # follow-up must end after it begins
        derived = terms.formula.derived.get(name)
        node = derived.node if derived else Node("column", column=name)
        kept &= values_of(node, columns_of(terms, read)) < labels[:, 0]
    return np.asarray(kept)


def analysis_rows(terms: Terms, read: ArrayRows, weights: Floats | None = None) -> ArrayRows:
    """Return the rows that an analysis works on, with the columns and outcome of `terms.data`.

    Args:
        terms: The analysis's plan.
        read: A site's rows, as for `cohort_mask`. Without a view they may also be read as usual.
        weights: Each of those rows' weight from an earlier fit. Until that is known, it is 1.
    """
    if terms.members:  # each of them makes its own
        return read
    is_as_usual = terms.view is None and read.x.shape[1:] == terms.data.input_shape
    if terms.data.scaled or (is_as_usual and not (terms.formula and terms.formula.entry)):
        return read
    view, columns = terms.view or AnalysisView(), columns_of(terms, read)
    table = columns | {name: values_of(own.node, columns) for name, own in view.derived.items()}
    table[TREATMENT_WEIGHT] = np.ones(len(read)) if weights is None else weights
    kept, tally = analysed_mask(terms, read), read.tally
    x = np.stack([table[name][kept] for name in sorted(terms.data.columns)], 1)
    if tally:
        counts = {name: tally.columns.get(name, ColumnCounts()) for name in terms.data.columns}
        unlabelled = int((cohort_mask(terms, read) & ~kept).sum()) + tally.unlabelled * is_as_usual
        tally = replace(tally, rows=len(x), columns=counts, unlabelled=unlabelled)
    patients = None if read.patients is None else read.patients[kept]
    return Rows(x, _labels_of(terms, read)[kept], (), patients, tally)
