"""Keep a drafted study from singling out a few patients, or one or two sites.

Every party reads the study, so a value that it lists is published. Every listed category also
cuts the sums in two, so a category that only one site has would make a sum of that site alone.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from secure_fed.app.drafting.number_counts import Counts, Floats
from secure_fed.data import cells
from secure_fed.protocols.messages import MIN_SITES
from secure_fed.study.keys.spelling import catch_all

MIN_CELL = 10
_EXAMPLE_CELLS = 4  # files with too few people to fill this many cells are taken as examples
_ONE_SITE, _TWO_SITES = 0.95, 0.99  # with a larger share of a cell, its sum reveals those sites
_MOSTLY, _NEARLY_ALL = 0.8, 0.95
_A_TAIL = 3  # this many people beyond one end of a range widen it
_WITHIN_SITES = 0.05  # a number with less of its variance within sites identifies the site


@dataclass(frozen=True)
class CellRule:
    """The fewest people, and the fewest sites, on which any value in a study may be based."""

    people: int = MIN_CELL
    sites: int = MIN_SITES

    @classmethod
    def for_study(cls, min_cell: int, people: int) -> "CellRule":
        """Return the rule for a study of this many people. Tiny example files get a weaker one."""
        if people < _EXAMPLE_CELLS * min(min_cell, MIN_CELL):
            return cls(min(min_cell, max(1, people // 8)), 1)
        return cls(min_cell)

    def objection(self, held: Counts, everyone: Counts) -> str | None:
        """Return why a cell is too small, or None. Both arguments count people by site."""
        if held.sum() < self.people:
            return f"fewer than {self.people} patients"
        return "fewer than three sites" if self.is_of_few_sites(held, everyone) else None

    def is_of_few_sites(self, held: Counts, everyone: Counts) -> bool:
        """Return whether one or two sites hold nearly all of a cell, by count and by rate."""
        if self.sites < MIN_SITES:
            return False
        counts, rates = (np.sort(each)[::-1] for each in (held, held / everyone.clip(min=1)))
        one, two = (min(x[:n].sum() / x.sum() for x in (counts, rates)) for n in (1, 2))
        is_one = one > _ONE_SITE or (one > _MOSTLY and counts[1:].sum() < self.people / 2)
        return bool(is_one or two > _TWO_SITES)

    @property
    def tail(self) -> int:
        """The spans depend on no more than this many people at each end."""
        return 5 * self.people

    def rounded_span(self, lowest: Floats, highest: Floats) -> list[float]:
        """Return the `span`, rounded. Rounding may cut into its margins, but no further."""
        (low, high), inner = self.span(lowest, highest), self.span(lowest, highest, margin=0)
        slack = _unit(high - low) / 2 if 1e-300 < high - low < 1e300 else 0
        return round_range(min(low + slack, inner[0]), max(high - slack, inner[1]), high - low)

    def whole_span(self, lowest: Floats, highest: Floats) -> list[float]:
        """Return a range that probably holds every value, yet reveals no one person's extreme.

        A network's inputs are clipped to their range, so this widens the `rounded_span` at each end
        that three or more people lie beyond.
        """
        low, high = self.rounded_span(lowest, highest)
        lower, higher = round_range(*self.span(lowest, highest, margin=2))
        return [
            min(low, lower) if (lowest < low).sum() >= _A_TAIL else low,
            max(high, higher) if (highest > high).sum() >= _A_TAIL else high,
        ]

    def span(self, lowest: Floats, highest: Floats, margin: float = 1) -> list[float]:
        """Return an unrounded range that does not depend on any one person's extreme value.

        `lowest` and `highest` hold each person's extremes. Each end starts at the person who ranks
        `people` from it, and moves outward by `margin` times the distance to the person who ranks
        three times as far in.
        """
        low, high = -self._end(-lowest, margin), self._end(highest, margin)
        if np.sort(lowest)[self._place(len(lowest))] >= 0:
            low = max(0.0, low)
        return [low + 0.0, high]

    def _place(self, people: int) -> int:
        return min(self.people - 1, max(0, (people - 1) // 3))

    def _end(self, values: Floats, margin: float) -> float:
        ranked, place = np.sort(values)[::-1], self._place(len(values))
        is_shared = (ranked == ranked[place]).sum() > place
        if is_shared and (ranked > ranked[place]).sum() <= place // 3:  # as at a scale's end
            return float(ranked[place])
        inner = ranked[min(3 * place, 2 * (len(ranked) - 1) // 3)]
        return float(ranked[place]) + margin * (float(ranked[place]) - float(inner))


def follows_site(held: Counts) -> bool:
    """Return whether a value nearly identifies the site, given counts as (sites, values)."""
    held = held[held.any(1)]
    usual = set(held.argmax(1).tolist())
    if len(usual) < 2:
        return False
    each_has_its_own = len(usual) == len(held) >= MIN_SITES
    return bool(
        (held.max(1) / held.sum(1)).mean() >= (_MOSTLY if each_has_its_own else _NEARLY_ALL)
    )


def amount_follows_site(values: Sequence[Floats], low: float, high: float) -> bool:
    """Return whether a number varies between the sites, but hardly within them."""
    scaled = [(own.clip(low, high) - low) / (high - low) for own in values if len(own)]
    within = np.mean([own.var() for own in scaled])
    return bool(within < _WITHIN_SITES * (within + np.var([own.mean() for own in scaled])))


def merge_rare(values: Sequence[str], held: Counts, is_safe: Sequence[bool]) -> list[str]:
    """Return the safe values, one of which becomes a catch-all that also takes the rare ones.

    This is for rare values that are too few even together. Codes join the nearest code, and words
    join the commonest word, which they change least. `held` counts each value's people.
    """
    safe = [place for place, flag in enumerate(is_safe) if flag]
    rare = max((place for place, flag in enumerate(is_safe) if not flag), key=held.__getitem__)
    numbers = [cells.number(value) for value in values]

    def distance(place: int) -> tuple[float, int]:
        own, other = numbers[place], numbers[rare]
        return math.inf if own is None or other is None else abs(own - other), -held[place]

    host = min(safe, key=distance)
    return [catch_all(values[place]) if place == host else values[place] for place in safe]


def round_range(low: float, high: float, width: float | None = None) -> list[float]:
    """Round a range outward, to about one significant figure of `width` (by default, its own)."""
    if not 1e-300 < high - low < 1e300:
        return [low, high] if low < high else [low - 1, low + 1]
    unit = _unit(width or high - low)
    digits = -round(math.log10(unit))
    return [
        round(math.floor(low / unit) * unit, digits),
        round(math.ceil(high / unit) * unit, digits),
    ]


def _unit(width: float) -> float:
    return float(10.0 ** math.floor(math.log10(width / 2.5)))
