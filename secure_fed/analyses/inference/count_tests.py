"""Tests of how many patients, and how many sites, a group has. No count leaves the sum."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from secure_fed.analyses.inference.limbs import Floats, Mask
from secure_fed.methods import Summand

FEWEST_SITES = 3


class Verdicts(NamedTuple):
    """What the coordinator learns of each group."""

    few: Mask  # it has too few patients
    local: Mask  # its patients are all at one or two sites
    empty: Mask

    @property
    def failed(self) -> Mask:
        return self.few | self.local


@dataclass(frozen=True)
class CountTest:
    """A test of an array of groups, which travels as up to three summands.

    Attributes:
        name: The beginning of the summands' names.
        shape: The shape of the array of groups.
        least: The fewest patients that pass. At 1, only `tells_empty` has any effect.
        sites: The number of sites in the study.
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
        """Return each summand's `least`. In a strict test each site adds 1, so no total is 0."""
        added, is_on = self.sites * self.strict, self.least > 1
        limits = {
            "patients": is_on and self.least + added,
            "sites": is_on and self.by_site and FEWEST_SITES + added,
            "absent": self.tells_empty and self.sites + 1,  # which only a total of 0 passes
        }
        return {kind: least for kind, least in limits.items() if least and math.prod(self.shape)}

    def summands(self) -> list[Summand]:
        return [
            Summand(f"{self.name}_{kind}", self.shape, kind="test", least=least)
            for kind, least in self._limits().items()
        ]

    def answer(self, counts: ArrayLike) -> dict[str, Floats]:
        """Return a site's summands, from its number of patients in each group."""
        own = np.reshape(np.asarray(counts, np.float64), self.shape)
        present = own.clip(max=1)
        values = {
            "patients": own.clip(max=self.least) + self.strict,
            "sites": present + self.strict,
            "absent": present,
        }
        return {f"{self.name}_{kind}": values[kind] for kind in self._limits()}

    def verdicts(self, total: dict[str, Floats]) -> Verdicts:
        """Read the opened sum. A test that was not made, or has not opened yet, finds nothing."""

        def opened_as(kind: str, verdict: float) -> Mask:
            found = total.get(f"{self.name}_{kind}", np.full(self.shape, np.nan))
            return np.asarray(found == verdict)

        return Verdicts(opened_as("patients", 0), opened_as("sites", 0), opened_as("absent", 1))
