"""Test whether a set of patients is large enough to be summed, without opening its count."""

from collections.abc import Mapping
from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike, NDArray

from secure_fed.analyses.inference.limbs import Floats, Mask
from secure_fed.methods import Summand
from secure_fed.protocols.messages import MIN_SITES

Verdicts = NDArray[np.int64]


class Verdict(IntEnum):
    """What the tests say of a cell. Only an `EMPTY` or a `LARGE` one may be summed exactly."""

    UNTESTED = 0
    EMPTY = 1
    FEW_PATIENTS = 2  # from 1 to `privacy.min_cell` - 1
    FEW_SITES = 3  # enough patients, but of one or two sites
    LARGE = 4


def fails(verdicts: Verdicts) -> Mask:
    """Return which cells have too few patients or too few sites."""
    return np.isin(verdicts, (Verdict.FEW_PATIENTS, Verdict.FEW_SITES))


def sites_test(name: str, shape: tuple[int, ...], sites: int = 1) -> Summand:
    """Declare a test of `site_votes`, which opens as 1 where this many sites or more said yes."""
    return Summand(name, shape, kind="test", least=sites + 1)


def site_votes(says_yes: ArrayLike, *, is_first: bool) -> Floats:
    """Return a site's part of a `sites_test`. One site adds 1, since a total of 0 would pass."""
    return np.asarray(np.greater(says_yes, 0) + float(is_first))


def cell_tests(shape: tuple[int, ...], min_cell: int) -> list[Summand]:
    """Declare the summands of `cell_votes`. With a `min_cell` of 1, every cell passes."""
    return [
        Summand("enough_patients", shape, kind="test", least=min_cell),
        Summand("enough_sites", shape, kind="test", least=MIN_SITES if min_cell > 1 else 1),
        sites_test("occupied", shape),
    ]


def cell_votes(patients: Floats, *, is_first: bool) -> dict[str, Floats]:
    """Return a site's parts of the `cell_tests`, from its number of patients in each cell."""
    return {
        "enough_patients": patients,
        "enough_sites": np.minimum(patients, 1),
        "occupied": site_votes(patients, is_first=is_first),
    }


def verdicts_of(total: Mapping[str, Floats]) -> Verdicts:
    """Return each cell's `Verdict`, from the opened `cell_tests`."""
    return np.select(
        [total["occupied"] == 0, total["enough_patients"] == 0, total["enough_sites"] == 0],
        [Verdict.EMPTY, Verdict.FEW_PATIENTS, Verdict.FEW_SITES],
        Verdict.LARGE,
    )
