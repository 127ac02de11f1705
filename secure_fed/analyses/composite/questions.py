"""What the step `overlaps` can ask: whether a group of patients is empty, small or large.

A group is given by a *pattern*, which says for each analysis what part the rows may play in it,
and by a *cell* of the `Catalogue`. No count leaves the sum.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from typing import NamedTuple

import numpy as np

from secure_fed.analyses.composite.catalogue import Catalogue
from secure_fed.analyses.composite.parts import RowPart
from secure_fed.analyses.inference.count_tests import CountTest
from secure_fed.analyses.inference.limbs import Floats
from secure_fed.plan.members import Member
from secure_fed.plan.steps import Field, Step

OVERLAPS = "overlaps"
MOST_PIECES = 128
EVERYONE = 0  # the cell that holds every row

_FEWEST_SLOTS, _MOST_SLOTS = 512, 8192
_DEPTH = 5  # of a cell's conditions and its piece, which are tested one after another


Pattern = tuple[int, ...]  # a `RowPart` for each analysis


class Question(NamedTuple):
    pattern: Pattern
    cell: int = EVERYONE


class Size(Enum):
    """The verdict on a group."""

    EMPTY = "empty"
    FEW_PATIENTS = "few patients"
    FEW_SITES = "few sites"
    LARGE = "large"

    @property
    def is_small(self) -> bool:
        return self in (Size.FEW_PATIENTS, Size.FEW_SITES)


def narrowed(pattern: Pattern, place: int, part: int) -> Pattern:
    """Return the pattern of those of its rows that play this part in the analysis at `place`."""
    return (*pattern[:place], pattern[place] & int(part), *pattern[place + 1 :])


class Questionnaire:
    """The form of the step `overlaps`, which has a fixed number of slots for questions."""

    def __init__(self, members: Sequence[Member]) -> None:
        plan, self.catalogue, self._count = members[0].plan, Catalogue(members), len(members)
        self.least, sites = plan.privacy.min_cell, len(plan.sites)
        self.compares = self.least > 1 and len(members) > 1
        self.slots = len(RowPart) * len(members)
        if self.compares:
            self.slots = min(max(8 * self.catalogue.size, _FEWEST_SLOTS), _MOST_SLOTS)
        self.groups = CountTest("groups", (self.slots,), self.least, sites, tells_empty=True)
        self.unfit = CountTest("unfit", (len(members),), 1, sites, tells_empty=True)
        self.everyone: Pattern = (int(RowPart.ANY),) * len(members)

    @property
    def most_sums(self) -> int:
        """The most sums that the questions can take."""
        if not self.compares:
            return 1
        cutting = self._count * math.ceil(len(RowPart) * MOST_PIECES / self.slots)
        return cutting + _DEPTH + math.ceil((MOST_PIECES + 1) * self.catalogue.size / self.slots)

    def step(self) -> Step:
        """Return the step's declaration."""
        shape, most = (self.slots, self._count), self.catalogue.size - 1
        fields = [
            Field(
                "patterns", "the cohorts' overlaps to test", shape, "uint8", high=int(RowPart.ANY)
            ),
            Field("cells", "the cells to test within those", shape[:1], "int64", low=0, high=most),
        ]
        meaning = (
            "tests that show only whether each cohort, and each piece into which the analyses' "
            f"cohorts and cells cut one another, has no patients, fewer than {self.least}, or "
            "patients at only one or two sites, and whether any site's outcomes do not suit an "
            "analysis"
        )
        sums = [*self.groups.summands(), *self.unfit.summands()]
        return Step(OVERLAPS, meaning, sums, fields=fields)

    def fields(self, questions: Iterable[Question]) -> dict[str, Floats]:
        """Return the fields that ask as many of these as fit. A spare slot matches no row."""
        patterns, cells = np.zeros((self.slots, self._count)), np.zeros(self.slots)
        for slot, question in zip(range(self.slots), dict.fromkeys(questions), strict=False):
            patterns[slot], cells[slot] = question
        return {"patterns": patterns, "cells": cells}

    def answers(self, total: Mapping[str, Floats]) -> dict[Question, Size]:
        """Return the verdicts in an opened sum, which is together with its fields."""
        found = self.groups.verdicts(dict(total))
        kinds = np.select([found.empty, found.few, found.local], [0, 1, 2], 3).tolist()
        patterns, cells = (total[name].astype(int).tolist() for name in ("patterns", "cells"))
        sizes, asked = list(Size), zip(patterns, cells, kinds, strict=True)
        return {Question(tuple(pattern), cell): sizes[kind] for pattern, cell, kind in asked}
