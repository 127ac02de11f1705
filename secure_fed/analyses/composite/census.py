"""A site's counts of patients for the step `overlaps`. They leave it only as tests."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache

import numpy as np
from numpy.typing import NDArray

from secure_fed.analyses.composite.catalogue import Division, Twin
from secure_fed.analyses.composite.parts import RowPart
from secure_fed.analyses.composite.questions import Questionnaire
from secure_fed.analyses.inference.cells import middle
from secure_fed.analyses.inference.halves import Arrays
from secure_fed.analyses.inference.limbs import Mask
from secure_fed.analyses.inference.patients import by_patient, patient_of_each_row
from secure_fed.data.rows import ArrayRows
from secure_fed.errors import InputError
from secure_fed.learning.analysis_rows import (
    analysed_mask,
    analysis_rows,
    columns_of,
    values_of,
    where_mask,
)
from secure_fed.plan.members import Member
from secure_fed.plan.plan import Plan
from secure_fed.runtime.readiness import is_reviewed, review_rows


def parts_in(plan: Plan, read: ArrayRows) -> NDArray[np.uint8]:
    """Return the `RowPart` that each of a site's rows plays in one analysis."""
    parts = np.where(where_mask(plan, read), RowPart.LEFT_OUT, RowPart.OUTSIDE).astype(np.uint8)
    if not len(places := np.flatnonzero(analysed_mask(plan, read))):
        return parts
    rows = analysis_rows(plan, read)
    numbered = replace(rows, x=np.column_stack([rows.x, places]))
    if plan.formula:
        likelihood = plan.declaration.half("site").likelihood(plan)
        fitted = likelihood.rows_to_fit(numbered)
        complete = likelihood.complete(fitted)
    else:
        fitted = by_patient(numbered, plan.data)
        complete = np.ones(len(fitted), bool)
    incomplete = RowPart.IN_CURVES if plan.data.time else RowPart.LEFT_OUT
    parts[places] = RowPart.LATER_VISIT
    parts[fitted.x[:, -1].astype(int)] = np.where(complete, RowPart.USED, incomplete)
    return parts


def _is_unfit(plan: Plan, read: ArrayRows) -> bool:
    try:
        if is_reviewed(plan):
            review_rows(plan, read)
    except InputError:
        return True
    return False


class OverlapCensus:
    """Answers the questions of a `Questionnaire` from a site's rows, as they were read.

    Attributes:
        parts: The `RowPart` of each row in each analysis, with a line for each analysis.
    """

    def __init__(self, members: Sequence[Member], read: ArrayRows) -> None:
        self._form, self._read = Questionnaire(members), read
        self.parts = np.stack([parts_in(member.plan, read) for member in members])
        self._unfit = [_is_unfit(member.plan, read) for member in members]
        self._columns, self._patients = columns_of(members[0].plan, read), patient_of_each_row(read)
        self._cells = [*self._form.catalogue.cells, *self._form.catalogue.twins]

    def answers(self, given: Arrays) -> Arrays:
        """Return the summands of the step `overlaps`."""

        @cache
        def matching(pattern: tuple[int, ...]) -> NDArray[np.intp]:
            return np.flatnonzero((self.parts & np.array(pattern, np.uint8)[:, None]).all(0))

        levels, counts = lru_cache(maxsize=16)(self._levels), []
        for pattern, number in zip(
            given["patterns"].tolist(), given["cells"].tolist(), strict=True
        ):
            rows, cell = matching(tuple(pattern)), self._cells[number]
            if isinstance(cell, Twin):
                counts.append(self._differing(cell, rows))
                continue
            for variable, level in cell:
                rows = rows[levels(variable)[rows] == level]
            counts.append(self._count(rows))
        return self._form.groups.answer(counts) | self._form.unfit.answer(self._unfit)

    def _count(self, rows: NDArray[np.intp]) -> int:
        return len(rows if self._read.patients is None else np.unique(self._patients[rows]))

    def _levels(self, variable: Division) -> NDArray[np.intp]:
        values, last = values_of(variable.node, self._columns), len(variable.levels) - 1
        if variable.kind == "presence":
            return np.where(np.isnan(values), 1, 0)
        if variable.kind == "not zero":
            return np.where(np.abs(values) > 0, 0, -1)
        listed = np.array(variable.recoded or range(last))
        is_listed = np.isin(values, np.arange(len(listed)))
        levels = np.where(is_listed, listed[np.where(is_listed, values, 0).astype(np.intp)], -1)
        if variable.by_patient:
            highest = np.full(len(levels), -1)
            np.maximum.at(highest, self._patients, levels)
            levels = highest[self._patients]
        return np.where(levels < 0, last, levels)

    def _differing(self, twin: Twin, rows: NDArray[np.intp]) -> int:
        """Count the patients whose two numbers have neither the usual ratio nor difference."""
        one, other = (values_of(node, self._columns)[rows] for node in twin.nodes)
        is_known = np.isfinite(one + other)
        one, other, rows = one[is_known], other[is_known], rows[is_known]

        def unlike(expected: NDArray[np.float64]) -> Mask:
            return np.asarray(~np.isclose(one, expected, rtol=1e-9, atol=1e-12))

        ratio, shift = middle(one[other != 0] / other[other != 0]), middle(one - other)
        return min(self._count(rows[unlike(each)]) for each in (ratio * other, other + shift))
