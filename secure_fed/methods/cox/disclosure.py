"""Choose the times at which each curve is published, so that no step rests on a few patients.

A reader can take the difference between two times of a curve, and between the curve of all
patients and those of the groups. Each count that they get so must be 0, or `privacy.min_cell` or
more. So the groups are split off one at a time, the largest first, and each gets only times at
which both it and all that is left pass.
"""

from bisect import bisect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from secure_fed.methods.inference.limbs import Floats
from secure_fed.methods.inference.small_cells import is_small

MISSING = "missing"

_FEWEST_POINTS = 3  # with fewer, a group is better shown together with the smaller ones


@dataclass(frozen=True)
class Times:
    """Places in the grid, in the order of preference.

    At an `exact` time, the estimate and the number at risk are published. The plot also has the
    `drawn` times, between which enough patients had events but maybe only a few were censored.
    It shows rounded values there, from which those few cannot be worked out.
    """

    exact: Sequence[int]
    drawn: Sequence[int]


def passes(counts: Floats, cuts: Sequence[int | None], least: int, *, exact: bool) -> bool:
    """Whether no count between successive cuts is small. None is the start, or the end."""
    for start, end in pairwise(cuts):
        first, last = -1 if start is None else 2 * start + 1, None if end is None else 2 * end + 1
        events = counts[1:, first + 1 : last and last + 1].sum(1)  # a curve includes its time
        leaving = counts[:, max(first, 0) : last]  # the number at risk does not
        at_risk = counts[:, max(first, 0) :].sum()
        found = [*events, at_risk, *([leaving[0].sum(), leaving.sum()] if exact else [])]
        if is_small(found, least).any():
            return False
    return True


def choose_times(tables: Sequence[Floats], among: Times, least: int) -> Times:
    """As many of the times as all these tables of counts allow."""

    def add(chosen: list[int], candidates: Sequence[int], *, exact: bool) -> list[int]:
        for time in candidates:
            place = bisect(chosen, time)
            before, after = [None, *chosen][place], [*chosen, None][place]
            cuts = before, time, after
            if before != time and all(passes(each, cuts, least, exact=exact) for each in tables):
                chosen.insert(place, time)
        return chosen

    exact = add([], among.exact, exact=True)
    drawn = add(list(exact), among.drawn, exact=False)
    return Times([t for t in among.exact if t in exact], [t for t in among.drawn if t in drawn])


def split_groups(
    everyone: Floats, groups: Mapping[str, Floats], times: Times, least: int
) -> Iterator[tuple[list[str], Floats, Times]]:
    """Yield each curve's categories, counts and times. The smallest groups may share a curve."""
    left = {name: counts for name, counts in groups.items() if counts.any()}
    rest = everyone
    for number, name in enumerate(sorted(left, key=lambda name: -left[name].sum())):
        own = choose_times([left[name], rest - left[name]], times, least)
        if len(own.drawn) < max(1, min(len(times.drawn), _FEWEST_POINTS if number else 1)):
            has_gaps = (rest - np.sum(list(left.values()), 0)).any()
            if number:
                yield [*left, *[MISSING] * bool(has_gaps)], rest, times
            return
        yield [name], left[name], own
        rest, times = rest - left.pop(name), own
