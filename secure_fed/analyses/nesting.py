"""Bins for the parts of a cohort, such that no difference from the cohort's own bins is small.

The cohort gets the finest bins. Its parts are then split off one at a time, the largest first.
Each keeps only those cuts of the one before at which both it and the rest have full spans. The
last part is never summed, since it is the cohort less the others.
"""

from collections.abc import Sequence, Set
from typing import NamedTuple

import numpy as np

from secure_fed.analyses.inference.limbs import Floats
from secure_fed.plan.bins import Span, as_array, partition

_PASSES = 40  # of proportional fitting


class CohortPart(NamedTuple):
    """What is known of a part: its `full` spans, and its patients `below` each of some `ends`."""

    full: Set[Span]
    ends: Sequence[int]
    below: Floats


def ends_of(root: Span, full: Set[Span]) -> list[int]:
    """Return the upper end of each bin that these full spans allow."""
    return [each.span.end for each in partition(root, full)]


def nested(cohort: Set[Span], parts: Sequence[Set[Span]]) -> list[Set[Span]]:
    """Return the spans from which each part but the last may take its bins."""
    found = [cohort]
    for place, own in enumerate(parts[:-1], 1):
        found.append(found[-1] & own & set[Span]().union(*parts[place:]))
    return found[1:]


def with_rest(
    cohort: CohortPart, others: Sequence[CohortPart], full: Set[Span]
) -> list[CohortPart]:
    """Return the parts that were summed, and then the last, whose full spans are `full`."""
    ends = [cohort, *others][-1].ends
    whole, *taken = (each.below[np.searchsorted(each.ends, ends)] for each in (cohort, *others))
    return [*others, CohortPart(full, ends, whole - sum(taken))]


def apportion(pieces: Sequence[Span], counts: Floats, parts: Sequence[CohortPart]) -> Floats:
    """Estimate how the cohort's `counts` in some ordered pieces divide among its parts.

    A part's share of a piece starts higher where its own full spans are narrower. Proportional
    fitting then makes the shares agree with every count that was summed.

    Returns:
        An array of (parts, pieces).
    """
    starts, ends = as_array(pieces).T
    running, table = np.insert(counts.cumsum(), 0, 0), np.zeros((len(parts), len(pieces)))
    for row, part in enumerate(parts):
        spans = as_array(sorted(part.full))
        sizes = np.diff(running[starts.searchsorted(spans)])
        holds = (spans[:, :1] <= starts) & (spans[:, 1:] >= ends)
        narrowest = np.where(holds, sizes, running[-1]).min(0, initial=running[-1])
        table[row] = counts / narrowest.clip(min=1)
    bins = [np.searchsorted(part.ends, starts, "right") for part in parts]
    wanted = [np.diff(part.below, prepend=0).clip(min=0) for part in parts]
    for _ in range(_PASSES):
        table *= counts / table.sum(0).clip(min=1e-100)
        for row, (own, totals) in enumerate(zip(bins, wanted, strict=True)):
            table[row] *= (totals / np.bincount(own, table[row], len(totals)).clip(min=1e-100))[own]
    return table
