"""What a site adds to each sum over its held-out rows, in a run without DP."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from secure_fed.arrays import Array, Named, as_array
from secure_fed.data.rows import Rows, in_pieces
from secure_fed.data.units import Units
from secure_fed.learning.held_out import Released
from secure_fed.learning.scores import exact
from secure_fed.plan import evaluation
from secure_fed.plan.evaluation import FILLED, TOTALS, RegionTest
from secure_fed.plan.terms import Terms
from secure_fed.protocols.fixed_point import steps_per_site
from secure_fed.scores.derivatives import Floats

_PATIENTS_AT_A_TIME = 1024


def size_tests(terms: Terms, rows: Rows[Any]) -> Named:
    """Return the site's part in the test that totals over all held-out rows may be sent."""
    patients = Units.of(rows.take(terms.task.telling_rows(as_array(rows.y)))).count
    return _plain_tests(terms, np.array([patients], np.float64))


def _plain_tests(terms: Terms, patients: Floats) -> Named:
    return {"patients": patients.clip(max=terms.privacy.min_cell), "sites": patients.clip(max=1)}


class HeldOutSums:
    """One site's held-out rows, whose `x` holds the model's predictions."""

    def __init__(self, terms: Terms, site: str, rows: Rows[Any]) -> None:
        self._terms, self._site, self._task, own = terms, site, terms.task, rows.as_arrays()
        self._table, self._units = evaluation.score_table_of(terms), Units.of(own)
        self._p, self._y = exact(own.x), own.y

    def totals(self) -> Named:
        """Return the totals over all rows, which each round sends."""
        if self._table.is_over_all_rows:
            return self.table({})
        return {TOTALS: np.append(len(self._y), self._mean_scores().sum(0))}

    def tests(self) -> Named:
        """Return the site's part in the test of each region of the table."""
        cells, rule = evaluation.cells_of(self._terms), RegionTest.of(self._terms)
        assert cells is not None
        regions = list(cells.regions.values())
        ends = np.cumsum([0, *(len(each.entries) for each in regions)])
        entries = np.concatenate([each.entries for each in regions])
        holds = csr_array((np.ones(len(entries)), entries, ends), (len(regions), cells.size)).T
        is_outside, patients = (
            np.array([each.is_outside for each in regions]),
            np.zeros(len(regions)),
        )
        for of_patient, added in self._pieces():
            is_in = ((abs(added) @ holds).toarray() > 0) != is_outside
            patients += (of_patient @ is_in > 0).sum(0)
        caps = np.array([rule.least if each.from_any_sites else rule.cap for each in regions])
        counts = np.minimum(patients // rule.unit, caps)
        is_loose = np.array([each.may_be_empty for each in regions])
        parts = {FILLED: counts[~is_loose] + (self._site in rule.padding)}
        parts |= _plain_tests(self._terms, patients[is_loose])
        return {name: part for name, part in parts.items() if len(part)}

    def table(self, known: Mapping[str, Array]) -> Named:
        """Return the table, in the cells that follow from the verdicts."""
        total = np.zeros(np.prod(self._table.shape))
        if merging := Released(self._terms, known).merging:
            total = merging.gathered(sum((added.sum(0) for _, added in self._pieces()), total))
        return {self._table.name: total.reshape(self._table.shape)}

    @np.errstate(all="ignore")
    def influences(self, known: Mapping[str, Array]) -> Named:
        """Return each unsettled score's total of the patients' influences, and of their squares."""
        released = Released(self._terms, known)
        sent = np.zeros((2, evaluation.influence_slots(self._terms)))
        pieces = (
            [of_patient @ added for of_patient, added in self._pieces()]
            if released.unsettled
            else []
        )
        for slot, key in enumerate(released.unsettled):
            estimate = released.estimates[key]
            if estimate.gradient is None:
                own = self._mean_scores()[:, self._task.mean_scores.index(key[1])]
                each = np.bincount(self._units.of_row, (own - estimate.value) / released.rows)
            else:
                gradient = estimate.gradient.ravel()
                each = np.concatenate([[], *(own @ gradient for own in pieces)])
            shift, spread = released.units(key)
            sent[0, slot] = 0 if estimate.is_exact else each.sum() / shift
            sent[1, slot] = np.square(each).sum() / spread
        most = steps_per_site(len(self._terms.sites))
        shifts, spreads = np.nan_to_num(sent).round().clip(-most, most)
        return {"shifts": shifts, "spreads": spreads}

    def _mean_scores(self) -> Floats:
        values = self._task.mean_score_values(self._table, self._p, self._y)
        return np.nan_to_num(values.astype(np.float64), nan=1)

    def _pieces(self) -> Iterator[tuple[csr_array, csr_array]]:
        """Yield, for some patients at a time, which rows are whose, and what each row adds."""
        of_row, (lines, width) = self._units.of_row, self._table.shape
        for patients in in_pieces(np.arange(self._units.count), _PATIENTS_AT_A_TIME):
            if not len(patients):
                return
            rows = self._units.rows_of(patients)
            line, values = self._task.table_entries(self._table, self._p[rows], self._y[rows])
            row, place = line.nonzero()
            pair, column = values[row].nonzero()
            amounts = line[row, place][pair].astype(np.float64) * values[row[pair], column]
            where = row[pair], place[pair] * width + column
            whose = of_row[rows] - patients[0], np.arange(len(rows))
            yield (
                csr_array((np.ones(len(rows)), whose), (len(patients), len(rows))),
                csr_array((amounts, where), (len(rows), lines * width)),
            )
