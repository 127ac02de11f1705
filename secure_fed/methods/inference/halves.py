"""What the halves of these methods have in common. They compute in NumPy."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from secure_fed.data.rows import Rows
from secure_fed.data.tally import ColumnTally
from secure_fed.methods import CoordinatorHalf, Round, Section, Table
from secure_fed.methods.inference.limbs import Floats
from secure_fed.methods.inference.small_cells import banded
from secure_fed.methods.inference.study import CELL_KINDS

Arrays = dict[str, Floats]

NOISE = " noise"  # ends the name of a summand's deviation of noise, in an opened sum


def tensors(arrays: Mapping[str, ArrayLike]) -> dict[str, Tensor]:
    """Copies, in float64."""
    return {name: torch.from_numpy(np.array(value, np.float64)) for name, value in arrays.items()}


def arrays(given: Mapping[str, Tensor]) -> Arrays:
    """Views."""
    return {name: value.numpy() for name, value in given.items()}


def unusable_cells(rows: Rows, columns: list[str]) -> list[list[int]]:
    """For each column, the counts that `CELL_KINDS` names."""
    tallies = (rows.tally.columns[name] if rows.tally else ColumnTally() for name in columns)
    return [[of.unknown, of.out_of_range, of.censored] for of in tallies]


def cells_table(cells: Mapping[str, Floats], least: int) -> list[Table]:
    """For the report, from the sums of `unusable_cells`, unless they are all 0."""
    listed = [[name, *(banded(n, least) for n in of)] for name, of in cells.items() if of.any()]
    caption = (
        "Cells that did not fit the study, among all rows. An unlisted category counts as missing. "
        "A value outside its declared range was used as it is, and a censored one, such as <5, at "
        "its limit."
    )
    return [Table(["Column", *CELL_KINDS], listed, caption)] if listed else []


def without_outcome(rows: Rows) -> int:
    """The number of rows that were left out when the file was read, for lack of an outcome."""
    return rows.tally.unlabelled if rows.tally else 0


class RecordingHalf(CoordinatorHalf):
    """A coordinator whose whole state is the sums that have opened, so it resumes from them."""

    def ask(
        self,
        round_: Round,
        step: str,
        fields: Mapping[str, ArrayLike] | None = None,
        local: Sequence[str] = (),
    ) -> None:
        """Broadcast the fields and, if the sum opens, record it with them.

        `local` names the releases that stay at the sites, whose noise is recorded too.
        """
        self.carry = tensors(fields or {})
        if total := round_.secure_sum(step):
            noised = [*total.values, *local] if self.terms.private else []  # named for releases
            more = {name + NOISE: self.noise_in(total, name) for name in noised}
            found = self.carry | total.values | tensors(more | {"sites": len(total.survivors)})
            number = len(self.opened(step))
            self.model |= {f"{step}/{number}/{name}": v.clone() for name, v in found.items()}

    def opened(self, step: str) -> list[Arrays]:
        """The step's sums in order, each with its fields, its noise and its number of `sites`."""
        found: dict[int, Arrays] = {}
        for key, value in self.model.items():
            if key.startswith(f"{step}/"):
                _, number, name = key.split("/")
                found.setdefault(int(number), {})[name] = value.numpy()
        return [found[number] for number in sorted(found)]

    def absences(self) -> list[Section]:
        """For the report, if a sum lacked a site, as one may under DP."""
        fewest = min(int(value) for key, value in self.model.items() if key.endswith("/sites"))
        text = (
            f"A sum opened with only {fewest} of the {self.sites} sites, and the results stand "
            "for the sites that were in each sum. See Dropouts, below."
        )
        return [Section("Absent sites", [text])] if fewest < self.sites else []
