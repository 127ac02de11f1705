"""Choose the times at which each curve is published, so that no step rests on a few patients.

A reader can take the difference between two times of a curve, and between the curve of all
patients and those of the groups. Each count that they get so must be 0, or `privacy.min_cell` or
more. So the groups are split off one at a time, the largest first, and each gets only times at
which both it and all that is left pass.
"""

from bisect import bisect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from secure_fed.analyses.inference.limbs import Floats
from secure_fed.analyses.inference.small_cells import is_small

MISSING = "missing"

_FEWEST_POINTS = 3  # with fewer, a group is better shown together with the smaller ones


@dataclass(frozen=True)
class Times:
    """The times at which a curve is published, as indices of the grid in order of preference.

    At an `exact` time, the estimate and the number at risk are published. The plot also has the
    `drawn` times, between which enough patients had events but maybe only a few were censored.
    It shows rounded values there, from which those few cannot be worked out. At a `counted` time,
    which may lie past the curve's end, the number at risk is published.
    """

    exact: Sequence[int]
    drawn: Sequence[int]
    counted: Sequence[int]


def _derivable(counts: Floats, start: int | None, end: int | None) -> dict[str, list[float]]:
    """Return the counts that each kind of time reveals of a span. None leaves an end open."""
    first, last = -1 if start is None else 2 * start + 1, None if end is None else 2 * end + 1
    events = counts[1:, first + 1 : last and last + 1].sum(1)  # a curve includes its own time
    leaving = counts[:, max(first, 0) : last]  # the number at risk does not
    at_risk = counts[:, max(first, 0) :].sum()
    return {
        "exact": [at_risk, *events, leaving.sum(), leaving[0].sum()],
        "drawn": [at_risk, *events],
        "counted": [at_risk, leaving.sum()],
    }


def choose_times(tables: Sequence[Floats], among: Times, least: int) -> Times:
    """Return as many of the times as can be published without revealing a small count."""

    def added(kind: str, start: Sequence[int], candidates: Sequence[int]) -> list[int]:
        chosen = sorted(start)
        for time in (each for each in candidates if each not in start):
            place = bisect(chosen, time)
            spans = ([None, *chosen][place], time), (time, [*chosen, None][place])
            found = [_derivable(counts, *span)[kind] for counts in tables for span in spans]
            if not is_small(found, least).any():
                chosen.insert(place, time)
        return [time for time in dict.fromkeys([*candidates, *start]) if time in chosen]

    exact = added("exact", [], among.exact)
    drawn = added("drawn", exact, among.drawn)
    last_point = max((time for time in drawn if _any_left(tables, time)), default=-1)
    later = [time for time in among.counted if time > last_point]
    return Times(exact, drawn, added("counted", exact, later))


def _any_left(tables: Sequence[Floats], time: int) -> bool:
    return any(counts[:, 2 * time + 1 :].any() for counts in tables)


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
