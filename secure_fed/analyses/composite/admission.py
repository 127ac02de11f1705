"""Decide, from the sums of the step `overlaps`, which analyses may begin."""

from collections.abc import Sequence

from secure_fed.analyses.composite.exposure import Exposure
from secure_fed.analyses.composite.pieces import Pieces
from secure_fed.analyses.composite.questions import Question, Questionnaire, Size
from secure_fed.analyses.inference.halves import Arrays
from secure_fed.plan.members import Member

_UNFIT = (
    "the outcomes at one or more sites do not suit it; `secure-fed doctor STUDY --data FILE` at "
    "each site, or `secure-fed plan STUDY --trial`, gives the cause and the fix"
)


class Admission:
    """The outcome of the tests between analyses, as far as the opened `sums` go.

    Attributes:
        wanted: The questions for the next sum. There are none once every analysis is decided.
        refusals: Why each refused analysis is, by its place in the study.
        cut: The pieces into which the analyses cut the rows.
    """

    def __init__(
        self, members: Sequence[Member], form: Questionnaire, sums: Sequence[Arrays]
    ) -> None:
        known: dict[Question, Size] = {}
        for total in sums:
            known |= form.answers(total)
        is_fit = form.unfit.verdicts(sums[0]).empty if sums else [True] * len(members)
        unfit = {place: _UNFIT for place, fits in enumerate(is_fit) if not fits}
        self.cut = cut = Pieces(members, form, known, unfit)
        self.wanted, self.refusals = cut.wanted, cut.refusals
        if form.compares and not cut.wanted and len(cut.accepted) > 1:
            cells = Exposure(members, form, known, cut)
            self.wanted, self.refusals = cells.wanted, cut.refusals | cells.refusals
