"""Cut the patients into pieces, by the part that they play in each analysis.

Two sums over nearly the same patients subtract to the few in whom they differ. So each analysis, in
the study's order, cuts the pieces that the earlier ones have left, and is refused if that makes a
small one. Only a piece that has passed is cut further, so no verdict describes a lone patient.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from secure_fed.analyses.composite.parts import RowPart
from secure_fed.analyses.composite.questions import (
    MOST_PIECES,
    Pattern,
    Question,
    Questionnaire,
    Size,
    narrowed,
)
from secure_fed.plan.members import Member

_IN_WORDS = {
    RowPart.OUTSIDE: "outside the cohort of {}",
    RowPart.LEFT_OUT: "left out of {} for lack of a value",
    RowPart.UNUSED: "not used by {}",
    RowPart.IN_CURVES: "left out of the model of {} for lack of a value",
    RowPart.LATER_VISIT: "in {} with a later visit",
    RowPart.USED: "used by {}",
}


@dataclass(frozen=True)
class Piece:
    """Rows that play the same part as one another in every analysis that has been accepted.

    Attributes:
        pattern: The fewest conditions that select them.
        parts: Their part in each accepted analysis, by its place in the study.
        is_small: Whether they are few. Only the first analysis may leave such a piece, which it
            hides as it would by itself, and every later one must treat those rows alike.
    """

    pattern: Pattern
    parts: Mapping[int, RowPart]
    is_small: bool = False


def few(size: Size, least: int) -> str:
    """Return the words for the patients of a small group."""
    is_few = size is Size.FEW_PATIENTS
    return f"fewer than {least} patients" if is_few else "patients at only one or two sites"


class Pieces:
    """The pieces, as far as the verdicts so far go.

    Attributes:
        wanted: The questions that are still to be asked, the most urgent first.
        refusals: Why each refused analysis is, by its place in the study.
        accepted: The places of the others.
        pieces: The pieces into which those cut the rows. None is empty.
    """

    def __init__(
        self,
        members: Sequence[Member],
        form: Questionnaire,
        known: Mapping[Question, Size],
        refused: Mapping[int, str],
    ) -> None:
        self._members, self._form, self._known = members, form, known
        self.pieces, self.accepted = [Piece(form.everyone, {})], list[int]()
        self.refusals = dict(refused)
        cohorts = (self._whole(place, part) for place in range(len(members)) for part in RowPart)
        self.wanted = [each for each in cohorts if each not in known]
        if self.wanted:
            return
        for place in range(len(members)):
            if place not in self.refusals and (problem := self._own_problem(place)):
                self.refusals[place] = problem
        for place in (place for place in range(len(members)) if place not in self.refusals):
            if form.compares:
                self.wanted += [each for each in self._questions(place) if each not in known]
            if not self.wanted:
                self._cut(place)

    def _whole(self, place: int, part: RowPart) -> Question:
        return Question(narrowed(self._form.everyone, place, part))

    def _own_problem(self, place: int) -> str | None:
        def size(part: RowPart) -> Size:
            return self._known[self._whole(place, part)]

        if size(RowPart.USED) is Size.LARGE:
            return None
        has_gaps = size(RowPart.LEFT_OUT) is Size.LARGE or size(RowPart.IN_CURVES) is Size.LARGE
        fixes = ["widen its where"] * (size(RowPart.OUTSIDE) is not Size.EMPTY)
        fixes += ["leave out a column that has many gaps"] * has_gaps
        fix = ", or ".join(fixes) or "check its outcome and its columns, or add sites"
        if size(RowPart.USED) is Size.EMPTY:
            return f"its cohort is empty: it has no patient with every value that it needs; {fix}"
        return f"its cohort has {few(size(RowPart.USED), self._form.least)}; {fix}"

    def _parts(self, place: int) -> list[RowPart]:
        """Return the parts that its results tell apart. It hides a small count of unused rows."""
        unused = list(RowPart.UNUSED)
        if any(self._known[self._whole(place, part)].is_small for part in unused):
            unused = [RowPart.UNUSED]
        return [*unused, RowPart.IN_CURVES, RowPart.LATER_VISIT, RowPart.USED]

    def _strays(self, piece: Piece, place: int) -> Question:
        """Ask whether an analysis treats any row of a small piece otherwise than the first does."""
        first = piece.parts[self.accepted[0]]
        alike = RowPart.UNUSED if first & RowPart.UNUSED else first
        return Question(narrowed(piece.pattern, place, RowPart.ANY ^ alike))

    def _questions(self, place: int) -> Iterator[Question]:
        for piece in self.pieces:
            if piece.is_small:
                yield self._strays(piece, place)
            else:
                yield from (question for _, question in self._halves(piece, place))

    def _halves(self, piece: Piece, place: int) -> Iterator[tuple[RowPart, Question]]:
        for part in self._parts(place):
            present = (self._known[self._whole(place, each)] for each in part)
            if any(size is not Size.EMPTY for size in present):
                yield part, Question(narrowed(piece.pattern, place, part))

    def _cut(self, place: int) -> None:
        if not self._form.compares:
            self.accepted.append(place)
            return
        cut: list[Piece] = []
        for piece in self.pieces:
            if piece.is_small:
                if self._known[self._strays(piece, place)] is not Size.EMPTY:
                    self._refuse(place, piece, None, self._known[Question(piece.pattern)])
                    return
                alike = piece.parts[self.accepted[0]]
                cut.append(Piece(piece.pattern, {**piece.parts, place: alike}, is_small=True))
                continue
            each = ((part, asked, self._known[asked]) for part, asked in self._halves(piece, place))
            halves = [half for half in each if half[2] is not Size.EMPTY]
            for part, asked, size in halves:
                if size.is_small and self.accepted:
                    self._refuse(place, piece, part, size)
                    return
                pattern = asked.pattern if len(halves) > 1 else piece.pattern
                cut.append(Piece(pattern, {**piece.parts, place: part}, size.is_small))
        if len(cut) > MOST_PIECES:
            self.refusals[place] = (
                f"its cohort and the earlier ones cut the patients into over {MOST_PIECES} pieces; "
                "give fewer cohorts, and get effects in subgroups from one model"
            )
            return
        self.pieces = cut
        self.accepted.append(place)

    def describe(self, piece: Piece) -> str:
        """Return words for a piece, such as "used by 'a' and outside the cohort of 'b'"."""
        named = [n for n in self.accepted if piece.pattern[n] != RowPart.ANY] or self.accepted[:1]
        return " and ".join(self._in_words(place, piece.parts[place]) for place in named)

    def _in_words(self, place: int, part: RowPart) -> str:
        return _IN_WORDS[part].format(repr(self._members[place].name))

    def _refuse(self, place: int, piece: Piece, part: RowPart | None, size: Size) -> None:
        here = _IN_WORDS[part].format("this analysis") if part else "treated otherwise by this one"
        self.refusals[place] = (
            f"{few(size, self._form.least)} are {self.describe(piece)}, and {here}, so the "
            "analyses' sums would subtract to theirs; give the analyses the same where, which also "
            f"leaves out rows that lack a value, or let them differ by {self._form.least} patients "
            "or more, from three sites"
        )
