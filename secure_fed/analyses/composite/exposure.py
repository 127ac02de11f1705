"""Find the small cells that follow from the sums of several analyses, though from none alone.

The pieces of `pieces.py` and the cells of one table cut the patients into *atoms*. Each sum that an
analysis releases covers some atoms, and so is a vector of 0 and 1. A combination of those vectors
that is 0 on every large atom, and not on some small one, is a sum over a few patients. An analysis
is refused if it makes a new such combination possible.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import scipy

from secure_fed.analyses.composite.catalogue import Cell, Divisions, SummedTable, Twin
from secure_fed.analyses.composite.parts import RowPart
from secure_fed.analyses.composite.pieces import Piece, Pieces, few
from secure_fed.analyses.composite.questions import (
    Pattern,
    Question,
    Questionnaire,
    Size,
    narrowed,
)
from secure_fed.analyses.inference.limbs import Floats, Mask
from secure_fed.plan.members import Member
from secure_fed.study.keys.spelling import listing

_TINY = 1e-8  # far below any singular value of a small matrix of 0 and 1, and above its rounding
_MOST_COVERS = 12


def _rank(vectors: Floats) -> int:
    return int(np.linalg.matrix_rank(vectors, _TINY)) if vectors.size else 0


class _Atoms:
    """The atoms of one table that are not empty, and the sums over them."""

    def __init__(self, table: Divisions, atoms: Sequence[tuple[Piece, Cell, Size]]) -> None:
        self.table, self.atoms = table, atoms
        self.is_small = np.array([size is not Size.LARGE for *_, size in atoms], bool)
        self._levels = {v: np.array([dict(cell)[v] for _, cell, _ in atoms]) for v in table}

    def vectors(self, place: int, sums: Sequence[SummedTable], cover: int | None = None) -> Floats:
        """Return the sums of an analysis. With `cover`, leave out those that Table 1 would hide."""
        parts = np.array([piece.parts[place] for piece, *_ in self.atoms])
        found: list[Mask] = []
        # A sum over all rows says nothing of those whose number is not 0.
        needed = {variable for variable in self.table if variable.kind == "not zero"}
        for each in (each for each in sums if needed <= set(each.variables) <= set(self.table)):
            covered = {
                levels: (parts & each.parts > 0) & self._within(each.variables, levels)
                for levels in itertools.product(*(range(len(v.levels)) for v in each.variables))
            }
            hidden = self._hidden(covered, cover) if each.hides and cover is not None else set()
            found += [own for levels, own in covered.items() if levels[:1] not in hidden]
        return np.array([own for own in found if own.any()], float).reshape(-1, len(self.atoms))

    def _within(self, variables: Divisions, levels: Sequence[int]) -> Mask:
        each = [self._levels[v] == level for v, level in zip(variables, levels, strict=True)]
        return np.asarray(np.all([np.ones(len(self.atoms), bool), *each], 0))

    def _hidden(self, covered: Mapping[tuple[int, ...], Mask], cover: int) -> set[tuple[int, ...]]:
        """Return the small categories, and one large one, which is hidden to cover them."""
        present = {levels: own for levels, own in covered.items() if own.any()}
        small = {levels[:1] for levels, own in present.items() if self.is_small[own].all()}
        large = sorted({levels[:1] for levels in present} - small)
        return small | {large[cover % len(large)]} if small and large else small

    def exposed(self, vectors: Floats) -> Floats:
        """Return what the combinations that are 0 on the large atoms have on the small ones."""
        large = vectors[:, ~self.is_small]
        weights = scipy.linalg.null_space(large.T, _TINY).T if large.size else np.eye(len(vectors))
        return np.asarray(weights @ vectors[:, self.is_small])

    def newly_exposed(self, earlier: Floats, own: Floats) -> int | None:
        """Return a small atom that the two sets of sums expose together, and neither alone."""
        before = np.vstack([self.exposed(earlier), self.exposed(own)])
        after, small = self.exposed(np.vstack([earlier, own])), np.flatnonzero(self.is_small)
        if _rank(after) > _rank(before):
            unknown = (
                scipy.linalg.null_space(before, _TINY) if _rank(before) else np.eye(len(small))
            )
            sizes = np.abs(after @ unknown @ unknown.T).max(0)
            return int(small[np.flatnonzero(sizes > sizes.max() / 2)[0]])
        # A sum over several small atoms may be large, and then another must not differ by one.
        spread = [v[~v[:, ~self.is_small].any(1) & (v.sum(1) > 1)] for v in (earlier, own)]
        for one, other in itertools.product(*spread):
            if one @ other > 1 and (one != other).any():
                return int(np.argmax(one != other))
        return None


class Exposure:
    """The tests of cells within the pieces, as far as the verdicts so far go.

    Attributes:
        wanted: The questions that are still to be asked.
        refusals: Why each further analysis is refused, by its place. It is empty until all are in.
    """

    def __init__(
        self,
        members: Sequence[Member],
        form: Questionnaire,
        known: Mapping[Question, Size],
        cut: Pieces,
    ) -> None:
        self._members, self._form, self._known, self._cut = members, form, known, cut
        self._catalogue, self.refusals = form.catalogue, dict[int, str]()
        self._wanted: dict[Question, None] = {}
        self._pieces = [p for p in cut.pieces if any(~RowPart.UNUSED & n for n in p.parts.values())]
        tables = [self._atoms(table) for table in self._tables()]
        twins = [(t, self._asked(q)) for t, q in self._twins()]
        self.wanted = list(self._wanted)
        if self.wanted:
            return
        tables, accepted = [each for each in tables if each.is_small.any()], list[int]()
        for place in cut.accepted:
            close = (
                self._too_close(twin.names, twin.places[0], size)
                for twin, size in twins
                if twin.places[1] == place and twin.places[0] in accepted and size and size.is_small
            )
            exposing = (self._exposing(atoms, accepted, place) for atoms in tables if accepted)
            if problem := next(filter(None, itertools.chain(exposing, close)), None):
                self.refusals[place] = problem
            else:
                accepted.append(place)

    def _tables(self) -> list[Divisions]:
        """Return the tables to test. If all use the same rows, only crossed ones can tell more."""
        accepted = self._cut.accepted
        is_one = all(len(set(piece.parts.values())) == 1 for piece in self._pieces)
        return self._catalogue.tables(accepted, only_crossed=is_one)

    def _twins(self) -> Iterator[tuple[Twin, Question]]:
        for twin, cell in self._catalogue.twins.items():
            if set(twin.places) <= set(self._cut.accepted):
                first, second = twin.places
                both = narrowed(
                    narrowed(self._form.everyone, first, RowPart.USED), second, RowPart.USED
                )
                yield twin, Question(both, cell)

    def _asked(self, question: Question) -> Size | None:
        if question not in self._known:
            self._wanted[question] = None
        return self._known.get(question)

    def _size(self, pattern: Pattern, cell: Cell) -> Size | None:
        """Return a verdict, or None for now. Part of a small group is not tested, but is small."""
        if not cell:
            return self._known.get(Question(pattern), Size.LARGE)
        question = Question(pattern, self._catalogue.cells[cell])
        if question in self._known:
            return self._known[question]
        wider = [(pattern, cell[:n] + cell[n + 1 :]) for n in range(len(cell))]
        wider += [(self._form.everyone, cell)] * (pattern != self._form.everyone)
        sizes = [self._size(*each) for each in wider]
        for size in (Size.EMPTY, None, Size.FEW_PATIENTS, Size.FEW_SITES):
            if size in sizes:
                return size
        return self._asked(question)

    def _atoms(self, table: Divisions) -> _Atoms:
        levels = itertools.product(*(range(len(variable.levels)) for variable in table))
        cells = [tuple(zip(table, each, strict=True)) for each in levels]
        sized = ((p, cell, self._size(p.pattern, cell)) for p in self._pieces for cell in cells)
        return _Atoms(
            table, [(p, c, size) for p, c, size in sized if size and size is not Size.EMPTY]
        )

    def _exposing(self, atoms: _Atoms, accepted: Sequence[int], place: int) -> str | None:
        released = self._catalogue.released
        covers = min(_MOST_COVERS, max(len(variable.levels) for variable in atoms.table))
        hides = any(each.hides for n in (*accepted, place) for each in released[n])
        for cover in range(covers) if hides else [None]:
            each = {n: atoms.vectors(n, released[n], cover) for n in accepted}
            own = atoms.vectors(place, released[place], cover)
            earlier = np.unique(np.vstack(list(each.values())), axis=0)
            if (atom := atoms.newly_exposed(earlier, own)) is not None:
                alone = (n for n, v in each.items() if atoms.newly_exposed(v, own) is not None)
                blamed = list(itertools.islice(alone, 1)) or list(accepted)
                return self._small_cell(*atoms.atoms[atom], blamed)
        return None

    def _small_cell(self, piece: Piece, cell: Cell, size: Size, blamed: Sequence[int]) -> str:
        conditions = " and ".join(variable.levels[level] for variable, level in cell)
        where = f", among those who are {self._cut.describe(piece)}" * (len(self._pieces) > 1)
        return (
            f"{few(size, self._form.least)} have {conditions}{where}, and its sums and those of "
            f"{listing([self._members[n].name for n in blamed])} would subtract to theirs; give "
            "the analyses the same cohort and the same cut points, merge that category, or leave "
            "the column out of one of them"
        )

    def _too_close(self, names: tuple[str, str], earlier: int, size: Size) -> str:
        return (
            f"its {names[1]} differs from the {names[0]} of {self._members[earlier].name!r} in "
            f"{few(size, self._form.least)}, so the analyses' sums would subtract to theirs; make "
            "the two the same"
        )
