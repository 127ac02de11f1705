"""Decide, from the sums of the step `overlaps`, which analyses may begin."""

import itertools
from collections.abc import Sequence

import numpy as np

from secure_fed.analyses.composite.exposure import Exposure
from secure_fed.analyses.composite.parts import RowPart
from secure_fed.analyses.composite.pieces import Pieces
from secure_fed.analyses.composite.questions import Question, Questionnaire, Size
from secure_fed.analyses.inference.halves import Arrays
from secure_fed.analyses.inference.limbs import Mask
from secure_fed.plan.members import Member

_UNFIT = (
    "the outcomes at one or more sites do not suit it; `secure-fed doctor STUDY --data FILE` at "
    "each site, or `secure-fed plan STUDY --trial`, gives the cause and the fix"
)


class Clearance:
    """The outcome of the tests between analyses, as far as the opened `sums` go.

    Attributes:
        wanted: The questions for the next sum. There are none once every analysis is decided.
        refusals: Why each refused analysis is, by its place in the study.
    """

    def __init__(
        self, members: Sequence[Member], form: Questionnaire, sums: Sequence[Arrays]
    ) -> None:
        known: dict[Question, Size] = {}
        for total in sums:
            known |= form.answers(total)
        is_fit = form.unfit.verdicts(sums[0]).empty if sums else [True] * len(members)
        unfit = {place: _UNFIT for place, fits in enumerate(is_fit) if not fits}
        self._members = members
        self._cut = cut = Pieces(members, form, known, unfit)
        self.wanted, self.refusals = cut.wanted, cut.refusals
        if form.compares and not cut.wanted and len(cut.accepted) > 1:
            cells = Exposure(members, form, known, cut)
            self.wanted, self.refusals = cells.wanted, cut.refusals | cells.refusals

    def nested(self) -> Mask:
        """Mark each analysis with any earlier one of its method whose cohort holds or is in its."""
        found, pieces = np.zeros((len(self._members),) * 2, bool), self._cut.pieces
        counted = {
            place: {n for n, p in enumerate(pieces) if p.parts.get(place, 0) & RowPart.COUNTED}
            for place in self._cut.accepted
            if place not in self.refusals
        }
        for first, later in itertools.combinations(counted, 2):
            is_nested = counted[first] < counted[later] or counted[later] < counted[first]
            methods = {self._members[place].plan.method for place in (first, later)}
            found[later, first] = is_nested and len(methods) == 1
        return found
