"""The cohort's statistics, as they are published."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from secure_fed.analyses.inference.limbs import Floats, Mask
from secure_fed.analyses.statistics.variables import Variables
from secure_fed.methods import Result

QUARTILES = np.array([0.25, 0.5, 0.75])
FLAG = ("0", "1")


@dataclass(frozen=True)
class Counts:
    """How one column divides the patients. Each array's first axis is `Variables.headings`.

    Attributes:
        levels: The categories. A number has none or, if it is always 0 or 1, those of `FLAG`.
        table: The count of each level, or of the values if there are none, and then of the gaps.
        present: The count of the values.
        is_few: Which cells of the `table` are known to be under `privacy.min_cell`.
    """

    levels: Sequence[str]
    table: Floats
    present: Floats
    is_few: Mask


@dataclass(frozen=True)
class Summary:
    """The cohort's statistics, with NaN for any that is unknown or withheld.

    An array's first axis is `Variables.headings`, and its second the numbers.
    """

    rows: Floats
    counts: Mapping[str, Counts]
    means: Floats
    deviations: Floats
    quartiles: Floats
    ends: Floats  # (numbers, 2): between them lie nearly all rows
    notes: Sequence[Result]
    noise_in_means: Floats | None = None  # its standard deviation
    noise: float = 0.0  # the same, in a count of all rows


def with_overall(by_group: Floats) -> Floats:
    """Put the total of the groups before them on the first axis, if there are several."""
    return np.concatenate([by_group.sum(0)[None], by_group]) if len(by_group) > 1 else by_group


def by_column(of: Variables, levels: Floats) -> dict[str, Floats]:
    """Split the second axis, which has the categories of all columns, by column."""
    ends = np.cumsum([len(listed) for listed in of.categories.values()], dtype=int)
    return dict(zip(of.categories, np.split(levels, ends, 1), strict=False))


def edges_of(intervals: Floats, bins: int) -> Floats:
    """Cut each interval, a pair on the last axis, into equal bins."""
    low, high = intervals[..., :1], intervals[..., 1:]
    with np.errstate(all="ignore"):
        return low + (high - low) * (np.arange(bins + 1) / bins)
