"""Count the patients in many sets of rows, by holding each set as the bits of an integer."""

import numpy as np

from secure_fed.analyses.inference.limbs import Mask
from secure_fed.analyses.inference.patients import Places


def _as_integer(mask: Mask) -> int:
    return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")


class PatientSets:
    """Sets of one site's rows, which `&` intersects.

    Where patients have several rows, each one's bits lie together below a spare bit. Adding ones to
    all the rows' bits then carries into the spare bit of just those patients who are in the set.

    Attributes:
        are_single: Whether each patient has one row.
    """

    def __init__(self, patients: Places) -> None:
        self.are_single = bool(np.bincount(patients).max(initial=0) <= 1)
        if self.are_single:
            return
        order = np.argsort(patients)
        ends = np.flatnonzero(np.diff(patients[order], append=-1)) + 1
        self._row_of_bit = np.insert(order, ends, len(patients))
        self._rows = _as_integer(self._row_of_bit < len(patients))
        self._spare = _as_integer(self._row_of_bit == len(patients))

    def of(self, chosen: Mask) -> int:
        """Return the set of the chosen rows."""
        return _as_integer(
            chosen if self.are_single else np.append(chosen, False)[self._row_of_bit]
        )

    def count(self, rows: int) -> int:
        """Return how many patients have a row in a set."""
        return (rows if self.are_single else (rows + self._rows) & self._spare).bit_count()

    def among(self, chosen: Mask) -> int:
        """Return how many patients have a row that is chosen."""
        return int(np.count_nonzero(chosen)) if self.are_single else self.count(self.of(chosen))
