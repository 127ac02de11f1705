"""Choose the bins of time in which each curve's patients may be counted, without DP.

Each way that follow-up ends, such as the event or censoring, has bins of its own, so a few
censored patients do not coarsen the events. The groups of a column get bins that are nested in
those of all patients, as `analyses/nesting.py` describes.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass

import numpy as np

from secure_fed.analyses.cox import curve_groups
from secure_fed.analyses.cox.times import CENSORED, COMPETING, EVENT, TimeTree
from secure_fed.analyses.inference.count_tests import Grade, grades_of
from secure_fed.analyses.inference.limbs import Floats, Mask
from secure_fed.analyses.nesting import ends_of, nested
from secure_fed.methods import Terms
from secure_fed.plan.bins import Span

MISSING = "missing"

_FEWEST_CUTS = 2  # with fewer, a later group is better shown together with the smaller ones


@dataclass(frozen=True)
class CurveGroup:
    """The patients of one curve.

    Attributes:
        categories: Their categories, which may include `MISSING`.
        row: Their row in the sums, or None if they are a column's last group, which is the rest.
        full: For each way that is counted, the spans that they fill.
        ends: For each way that is counted, the ends of their bins.
    """

    categories: Sequence[str]
    row: int | None
    full: Mapping[int, Set[Span]]
    ends: Mapping[int, Sequence[int]]


class CurveBins:
    """The bins that the opened sum `curve_tests` allows.

    Attributes:
        ways: For each way that follow-up ends, the way as which it is counted. One that only a few
            patients have is counted with another.
        everyone: The curve of all patients, or None if there may be no curve.
        columns: For each column of `cox.curves`, its groups. There are none, or two or more.
        possible: For each way and slot, whether it may hold a patient.
    """

    def __init__(self, terms: Terms, tests: Mapping[str, Floats]) -> None:
        self.tree, self._least, self._tests = TimeTree(terms), terms.privacy.min_cell, tests
        verdicts = grades_of(tests)
        self._counted = np.flatnonzero(verdicts == Grade.LARGE).tolist()
        self.ways = np.arange(len(verdicts))
        for way in np.flatnonzero(verdicts == Grade.FEW_PATIENTS):
            other = CENSORED + COMPETING - way
            self.ways[way] = other if other in self._counted else EVENT
        self.is_whole = not tests["fractions"].any()
        self.possible = self._possible()
        self.everyone, self.columns = None, dict[str, list[CurveGroup]]()
        if verdicts[EVENT] == Grade.LARGE and Grade.FEW_SITES not in verdicts:
            self.everyone = CurveGroup([], 0, full := self._full(0), self._ends(full))
        rows = itertools.count(1)
        for column in curve_groups(terms):
            members = {next(rows): name for name in (*(f.category or "" for f in column), MISSING)}
            self.columns[column[0].column] = list(self._split(members))

    def _possible(self) -> Mask:
        before, since = np.moveaxis(self._tests["outside"], 1, 0)
        slots, ticks = np.arange(len(self.tree.slots))[:, None], np.array(self.tree.tick_slots)
        is_empty = np.where(slots < ticks, before[:, None], since[:, None]) == 0
        return np.array([(~is_empty.any(2))[self.ways == way].any(0) for way in range(len(before))])

    def _full(self, row: int) -> dict[int, Set[Span]]:
        passed = self._tests["full"][row] + (self._least == 1)
        return {way: set(itertools.compress(self.tree.spans, passed[way])) for way in self._counted}

    def _ends(self, full: Mapping[int, Set[Span]]) -> dict[int, Sequence[int]]:
        return {way: ends_of(self.tree.root, spans) for way, spans in full.items()}

    def _split(self, members: Mapping[int, str]) -> Iterator[CurveGroup]:
        """Split the groups off, the largest first, for as long as they and the rest have bins."""
        rows = [row for row in members if self._tests["members"][row]]
        rows.sort(key=lambda row: (members[row] == MISSING, -self._tests["full"][row].sum()))
        full, done = [self._full(row) for row in rows], list[CurveGroup]()
        if self.everyone is None:
            return
        levels = {w: nested(own, [f[w] for f in full]) for w, own in self.everyone.full.items()}
        for place, row in enumerate(rows[:-1]):
            allowed = {way: spans[place] for way, spans in levels.items()}
            ends = self._ends(allowed)
            has_totals = all(self.tree.root in spans for spans in allowed.values())
            if not has_totals or len(ends[EVENT]) - 1 < (_FEWEST_CUTS if done else 0):
                break
            done.append(CurveGroup([members[row]], row, full[place], ends))
        if done:
            rest = full[len(done) :]
            filled = {way: set[Span]().union(*(each[way] for each in rest)) for way in levels}
            yield from done
            yield CurveGroup(
                [members[row] for row in sorted(rows[len(done) :])], None, filled, done[-1].ends
            )

    def request(self) -> dict[str, Floats] | None:
        """Return the fields of the step `curves`, or None if no curve may be summed."""
        if self.everyone is None:
            return None
        ends = [slot.end for slot in self.tree.slots]
        asked = np.zeros((*self._tests["full"].shape[:2], len(ends)))
        for group in (self.everyone, *itertools.chain(*self.columns.values())):
            for way, own in group.ends.items() if group.row is not None else ():
                asked[group.row, way] = np.isin(ends, own)
        return {"asked": asked, "ways": self.ways.astype(np.float64)}
