"""A site's counts of patients for the tests of `screening.py`. They leave it only as tests."""

from dataclasses import replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secure_fed.analyses.inference.cells import Cell, Condition, is_flag, middle
from secure_fed.analyses.inference.dominance import dominant_rows, weighty_patients
from secure_fed.analyses.inference.halves import Arrays, unusable_cells, without_outcome
from secure_fed.analyses.inference.likelihood import Likelihood, ModelRows, rows_of
from secure_fed.analyses.inference.limbs import Floats, Mask
from secure_fed.analyses.inference.patient_sets import PatientSets
from secure_fed.analyses.inference.patients import Places, patient_of_each_row, totals_by_patient
from secure_fed.analyses.inference.screening import Group
from secure_fed.data.rows import ArrayRows, Rows
from secure_fed.plan.formula import Factor, declared_spread

_FIRST_ROWS = 20  # for each patient that a test needs. These rows mostly settle it.


def _with_several_rows(patients: Places) -> int:
    return int((np.bincount(patients) > 1).sum())


class Census:
    """Counts patients, never rows, among the rows that a site has read.

    Attributes:
        rows: The rows to fit, complete or not.
        gaps: For each of those, which of the formula's columns it lacks.
        sample: The complete rows.
        patients: Each complete row's patient, numbered from 0.
        informative: Which of the complete rows add to the gradient and to the Hessian.
    """

    def __init__(self, likelihood: Likelihood, read: ArrayRows) -> None:
        self._likelihood, self._screening, self.read = likelihood, likelihood.screening, read
        self.rows = likelihood.rows_to_fit(read)
        columns = replace(self.rows, x=np.asfortranarray(self.rows.x))
        self._complete = likelihood.complete(columns)
        self._x, self._meeting = rows_of(columns.x, self._complete), dict[Condition, Mask]()
        self.sample = likelihood.model_rows(Rows(self._x, self.rows.y[self._complete]))
        self._everyone = patient_of_each_row(self.rows)
        self.patients = self._everyone[self._complete]
        self._all_sets, self._sets = PatientSets(self._everyone), PatientSets(self.patients)
        self.gaps = likelihood.design.gaps(columns.x)
        self._about: tuple[Floats, ModelRows] | None = None
        self._is_weighted = not (self.sample.w == 1).all()
        self.informative = likelihood.informative_rows(self.sample)
        outcome = likelihood.outcome(self.sample)
        self._outcomes = [each.holds(outcome) for each in self._screening.outcome_conditions]

    def among(self, chosen: Mask) -> int:
        """Return how many patients have a complete row that is chosen."""
        return self._sets.among(chosen)

    def about(self, means: Floats) -> ModelRows:
        """Return the complete rows with these means taken from their terms. The last are kept."""
        if self._about is None or not np.array_equal(self._about[0], means):
            self._about = means.copy(), self.sample._replace(x=self.sample.x - means)
        return self._about[1]

    def by_patient(self, values: Floats) -> Floats:
        """Add up each patient's complete rows in each column. The patients come in any order."""
        return values if self._sets.are_single else totals_by_patient(self.patients, values)

    def members(self, cell: Cell) -> Mask:
        """Return which of the complete rows are in a cell."""
        for each in set(cell) - self._meeting.keys():
            self._meeting[each] = each.holds(
                self._x[:, self._likelihood.design.places[each.column]]
            )
        return reduce(np.logical_and, map(self._meeting.__getitem__, cell))

    def values(self, cell: Cell) -> Floats:
        """Return the cell's indicator, times how far each of its numbers is from the middle."""
        values, data = self.members(cell).astype(np.float64), self._likelihood.data
        for each in cell:
            if each.category is None and not is_flag(each.column, data):
                own = self._x[:, self._likelihood.design.places[each.column]]
                values *= own - middle(own)
        return values

    def first_answers(self) -> Arrays:
        """Return the summands that `Screening.first_summands` declares."""
        tests, everyone, gaps = self._screening, self._all_sets, self.gaps
        is_sole = gaps.sum(1) == 1
        answers = {"losses": self._losses()}
        for test, counts in (
            (tests.groups, self._groups()),
            (tests.enough, [self.among(self.informative)]),
            (tests.outcomes, [self.among(each) for each in self._outcomes]),
            (tests.single, [self._in_cell(cell) for cell in tests.singles]),
            (tests.crossed, [self._in_cell(cell) for cell in tests.crossings]),
            (tests.twins, self._twins()),
            (tests.extremes, self._extremes()),
            (tests.gaps, [everyone.among(each) for each in gaps.T]),
            (tests.sole_gaps, [everyone.among(each & is_sole) for each in gaps.T]),
            (tests.misfits, unusable_cells(self.read, self._likelihood.formula.columns)),
            (tests.left_out, self._left_out()),
            (tests.events, self._events()),
        ):
            answers |= test.answer(counts)
        return answers

    def second_answers(self) -> Arrays:
        """Return the tests of the outcomes within each cell, and of each pair of cells."""
        tests = self._screening
        members = (
            self._tested(cell) & self.informative for cell in tests.singles + tests.crossings
        )
        within = [[self.among(cell & each) for each in self._outcomes] for cell in members]
        return tests.within.answer(within) | tests.shared.answer(self.shared)

    @cached_property
    def shared(self) -> NDArray[np.int64]:
        """The informative patients in both cells of each of `Screening.shared_pairs`."""
        tests, sets = self._screening, self._sets
        cells = tests.hessian_cells if tests.is_on else []
        rows = [sets.of(self.members(cell) & self.informative) for cell in cells]
        pairs = zip(*tests.shared_pairs, strict=True)
        return np.array([sets.count(rows[a] & rows[b]) for a, b in pairs], np.int64)

    def _groups(self) -> list[int]:
        likelihood, is_joined = self._likelihood, len(self.rows) < len(self.read)
        complete = self.among(np.ones(len(self.patients), bool))
        counts = {
            Group.NO_OUTCOME: without_outcome(self.read),
            Group.JOINED: _with_several_rows(patient_of_each_row(self.read)) if is_joined else 0,
            Group.LEFT_OUT: self._all_sets.among(~self._complete),
            Group.REPEATED: _with_several_rows(self.patients),
            Group.WITHOUT_EVENT: complete - self.among(likelihood.has_event(self.sample)),
            Group.IMPOSSIBLE: self.among(likelihood.impossible(self.sample)),
            Group.COMPLETE: complete,
            Group.INFORMATIVE: self.among(self.informative),
        }
        return [counts[group] for group in Group]

    def _tested(self, cell: Cell) -> Mask:
        """Return a cell's rows, but all rows for the off-mode cell of a column of 0 and 1.

        That column's other two cells cover it, and which value is usual differs between sites.
        """
        (first, *_), places = cell, self._likelihood.design.places
        if first.value is None and is_flag(first.column, self._likelihood.data):
            own = self._x[:, places[first.column]]
            if ((own == 0) | (own == 1)).all():
                return np.ones(len(own), bool)
        return self.members(cell)

    def _in_cell(self, cell: Cell) -> tuple[int, int]:
        """Count a cell's patients, and those of them on whom a fit with site baselines rests.

        A category that is all of a site's patients adds nothing there. One that is nearly all of
        them rests on the few others.
        """
        if not self._likelihood.compares_within_sites:
            return (self._weighty(self._tested(cell)),) * 2
        members = self.members(cell)
        varying = self._weighty(members & self.informative)
        if all(each.category is not None for each in cell):
            varying = min(varying, self._weighty(~members & self.informative))
        elif is_flag(cell[0].column, self._likelihood.data) and cell[0].value is None:
            return self._weighty(self._tested(cell)), varying
        return self._weighty(members), varying

    def _weighty(self, chosen: Mask) -> int:
        if not self._is_weighted:
            return self.among(chosen)
        return weighty_patients(self.patients, self.sample.w, chosen)

    def _twins(self) -> list[int]:
        """Count the patients in whom two columns differ, or agree if that is the rarer."""
        tests, places = self._screening, self._likelihood.design.places
        values: list[NDArray[Any]] = [
            self._x[:, places[cell[0].column]] if cell[0].category is None else self.members(cell)
            for cell in (tests.comparable if tests.is_on else [])
        ]
        opposites = [~own if own.dtype == bool else 1 - own for own in values]
        return [
            min(self._differing(values[b], values[a]), self._differing(values[b], opposites[a]))
            for a, b in zip(*tests.twin_pairs, strict=True)
        ]

    def _differing(self, one: Floats | Mask, other: Floats | Mask) -> int:
        """Count the patients in whom two columns differ, but only up to the number that passes."""
        least, first = self._screening.least, slice(_FIRST_ROWS * self._screening.least)
        if len(set(self.patients[first][one[first] != other[first]].tolist())) >= least:
            return least
        return min(least, self.among(one != other))

    def _extremes(self) -> list[int]:
        """Count the patients who dominate a product's terms, the outcome, and the offset."""
        likelihood, sample, data = self._likelihood, self.sample, self._likelihood.data
        formula, least = likelihood.formula, self._screening.least
        declared = sum(site.rows for site in likelihood.terms.sites.values())
        share = min(1.0, (1 + self._everyone.max(initial=0)) / declared)
        found = {names: np.zeros(len(sample.y), bool) for names in self._screening.products}
        for term, values in zip(formula.terms, sample.x.T, strict=True):
            if any(factor.category is None for factor in term):
                dominant = dominant_rows(values, least, share, declared_spread(term, data))
                found[tuple(factor.column for factor in term)] |= dominant
        outcomes, spread = likelihood.outcome(sample), np.ptp(likelihood.outcome_range()) / 4
        weights, typical = sample.offset, 1.0
        if formula.link == "log":  # a row's weight is then in proportion to this
            with np.errstate(over="ignore"):
                weights = np.exp(sample.offset - middle(sample.offset))
        elif formula.offset:
            typical = declared_spread((Factor(formula.offset),), data)
        others = (outcomes, least, share, float(spread)), (weights, least, share, typical)
        return list(map(self.among, [*found.values(), *(dominant_rows(*each) for each in others)]))

    def _left_out(self) -> list[int]:
        if not self._likelihood.data.time:
            return []
        has_event = self._likelihood.has_event(self._likelihood.outcomes_of(self.rows))
        return [self._all_sets.among(~self._complete & each) for each in (has_event, ~has_event)]

    def _events(self) -> list[int]:
        if not self._screening.spans:
            return []
        bins = np.searchsorted(self._likelihood.data.time_bins, self.sample.y[:, 0])
        spans = self._screening.spans
        return [
            self.among(self._outcomes[0] & (first <= bins) & (bins < end)) for first, end in spans
        ]

    def _losses(self) -> Floats:
        """Flag, for all rows and for each single cell, the column whose gaps took most of them."""
        tests, is_lost = self._screening, ~self._complete
        flags = np.zeros((1 + len(tests.singles), self.gaps.shape[1]))
        if not is_lost.any():
            return flags
        x, places, most = self.rows.x, self._likelihood.design.places, np.count_nonzero(is_lost)
        for own, cell in zip(flags, [(), *tests.singles], strict=True):
            if cell and cell[0].value is not None and np.count_nonzero(self.members(cell)) >= most:
                continue  # more of its rows are left than were lost in all
            members = np.ones(len(x), bool)
            for each in cell:
                members &= each.holds(x[:, places[each.column]].copy())
            lost = members & is_lost
            if 2 * np.count_nonzero(lost) > np.count_nonzero(members):
                culprit = np.argmax([np.count_nonzero(lost & each) for each in self.gaps.T])
                own[culprit] = self._all_sets.among(members & self.gaps[:, culprit]) >= tests.least
        return flags
