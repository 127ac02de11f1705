"""Tests of how many patients, and how many sites, a group has. No count leaves the sum."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from secure_fed.analyses.inference.limbs import Floats, Mask
from secure_fed.methods import Summand

FEWEST_SITES = 3

Grades = NDArray[np.int64]  # a `Grade` for each group


class Grade(IntEnum):
    """A group's `Verdicts` as one value. Only an `EMPTY` or a `LARGE` one may be summed exactly."""

    UNTESTED = 0
    EMPTY = 1
    FEW_PATIENTS = 2  # from 1 to `privacy.min_cell` - 1
    FEW_SITES = 3  # enough patients, but of one or two sites
    LARGE = 4


def fails(grades: Grades) -> Mask:
    """Return which groups have too few patients or too few sites."""
    return np.isin(grades, (Grade.FEW_PATIENTS, Grade.FEW_SITES))


class Verdicts(NamedTuple):
    """What the coordinator learns of each group."""

    few: Mask  # it has too few patients
    local: Mask  # its patients are all at one or two sites
    empty: Mask

    @property
    def failed(self) -> Mask:
        return self.few | self.local

    @property
    def grades(self) -> Grades:
        kinds = [Grade.EMPTY, Grade.FEW_PATIENTS, Grade.FEW_SITES]
        return np.select([self.empty, self.few, self.local], kinds, Grade.LARGE)


@dataclass(frozen=True)
class CountTest:
    """A test of an array of groups, which travels as up to three summands.

    Attributes:
        name: The beginning of the summands' names.
        shape: The shape of the array of groups.
        least: The fewest patients that pass. At 1, only `tells_empty` has any effect.
        sites: How many sites add 1 wherever a total of 0 must fail. That is all of them or, to
            save bytes in a large test, only the first.
        by_site: Whether to test, too, that three sites or more have patients in the group.
        tells_empty: Whether to tell an empty group from one that is large enough.
        strict: Whether an empty group fails. A test of the parts of a group that may itself be
            small must be strict, or the parts that pass would describe its few patients.
    """

    name: str
    shape: tuple[int, ...]
    least: int
    sites: int
    _: KW_ONLY
    by_site: bool = True
    tells_empty: bool = False
    strict: bool = False

    def _limits(self) -> dict[str, int]:
        """Return each summand's `least`. A strict test has no total of 0, which would pass."""
        added, is_on = self.sites * self.strict, self.least > 1
        limits = {
            "patients": is_on and self.least + added,
            "sites": is_on and self.by_site and FEWEST_SITES + added,
            "occupied": self.tells_empty and self.sites + 1,
        }
        return {kind: least for kind, least in limits.items() if least and math.prod(self.shape)}

    def summands(self) -> list[Summand]:
        return [
            Summand(f"{self.name}_{kind}", self.shape, kind="test", least=least)
            for kind, least in self._limits().items()
        ]

    def answer(self, counts: ArrayLike, *, adds: bool = True) -> dict[str, Floats]:
        """Return a site's summands, from its patients in each group. `adds` marks the `sites`."""
        own = np.reshape(np.asarray(counts, np.float64), self.shape)
        present = own.clip(max=1)
        values = {
            "patients": own.clip(max=self.least) + (self.strict and adds),
            "sites": present + (self.strict and adds),
            "occupied": present + adds,
        }
        return {f"{self.name}_{kind}": values[kind] for kind in self._limits()}

    def verdicts(self, total: Mapping[str, Floats]) -> Verdicts:
        """Read the opened sum. A test that was not made, or has not opened yet, finds nothing."""

        def failed(kind: str) -> Mask:
            return np.asarray(total.get(f"{self.name}_{kind}", np.ones(self.shape)) == 0)

        return Verdicts(failed("patients"), failed("sites"), failed("occupied"))


def cell_test(shape: tuple[int, ...], min_cell: int) -> CountTest:
    """Return the test that gives each cell a `Grade`. Only the first site `adds` to it."""
    return CountTest("cells", shape, min_cell, 1, tells_empty=True)


def sites_test(name: str, shape: tuple[int, ...], sites: int = 1) -> Summand:
    """Declare a test of `site_votes`, which opens as 1 where this many sites or more said yes."""
    return Summand(name, shape, kind="test", least=sites + 1)


def site_votes(says_yes: ArrayLike, *, is_first: bool) -> Floats:
    """Return a site's part of a `sites_test`. One site adds 1, since a total of 0 would pass."""
    return np.asarray(np.greater(says_yes, 0) + float(is_first))


def grades_of(total: Mapping[str, Floats]) -> Grades:
    """Read an opened `cell_test`."""
    return cell_test(total["cells_occupied"].shape, 1).verdicts(total).grades
