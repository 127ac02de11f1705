"""The times at which survival curves are estimated. They follow from the study alone."""

import itertools
import math

import numpy as np

from secure_fed.analyses.inference.limbs import Floats
from secure_fed.methods import Terms
from secure_fed.plan.bins import Span

_MOST_STEPS, _MOST_TICKS = 100, 6
_ROWS_FOR_A_STEP = 1000  # under DP, at ε = 1: each further step adds noise
CENSORED, EVENT, COMPETING, ENTRY = range(4)  # the first axis of a curve's counts

_MONTHS = (1, 2, 3, 6, 12, 24, 60)


def _round_times(terms: Terms, end: float, most: float) -> list[float]:
    """Return at most `most` multiples of a round step, up to `end`. Months step toward years."""
    power = 10.0 ** math.floor(math.log10(end / most))
    steps: tuple[float, ...] = (power, 2 * power, 5 * power, 10 * power)
    if "month" in (terms.data.time or "").lower() and 1 <= end / most <= _MONTHS[-1]:
        steps = _MONTHS
    step = next(step for step in steps if end / step <= most + 1e-9)
    times = (float(f"{number * step:.12g}") for number in itertools.count(1))
    return list(itertools.takewhile(end.__ge__, times))


def ticks(terms: Terms) -> list[float]:
    """Return a few round times, for the table of numbers at risk."""
    return _round_times(terms, terms.data.time_bins[-1], _MOST_TICKS)


def curve_times(terms: Terms) -> list[float]:
    """Return all times of the grid, with the `ticks` first."""
    ends = terms.data.time_bins
    if terms.private:
        worth = sum(site.rows for site in terms.sites.values()) * (terms.privacy.epsilon or 0)
        most = min(max(worth / _ROWS_FOR_A_STEP, _MOST_TICKS), _MOST_STEPS / 2)
        return list(dict.fromkeys([*ticks(terms), *ends, *_round_times(terms, ends[-1], most)]))
    fine = _round_times(terms, ends[-1], _MOST_STEPS)
    if (middle := ends[len(ends) // 2]) < ends[-1] / 10:  # most events come early
        fine += _round_times(terms, 2 * middle, _MOST_STEPS / 2)
    return list(dict.fromkeys([*ticks(terms), *ends, *sorted(fine)]))


def has_entries(terms: Terms) -> bool:
    """Return whether patients may come to be at risk only after time 0."""
    return bool(terms.formula and terms.formula.entry)


def table_shape(terms: Terms) -> tuple[int, int]:
    """Return the shape of one curve's counts: (ways that follow-up ends, slots of time).

    The ways are censoring, the event and any competing event. Slot 2j holds the times between
    grid times j - 1 and j, slot 2j + 1 grid time j itself, and the last slot all later times.
    With delayed entry, a fourth row counts each patient again, where follow-up begins.
    """
    ways = 1 + ENTRY if has_entries(terms) else 2 + bool(terms.data.competing)
    return ways, 2 * len(curve_times(terms)) + 1


class TimeTree:
    """The tree of bins over the slots of `table_shape`. Its first cuts are at the `ticks`.

    A cut falls just before a time of the grid, so that it gives the number at risk then. Only the
    last cuts part the patients at a time itself from those after it.

    Attributes:
        root: The span of all times.
        spans: Every span of the tree, which are all tested.
        slots: The span of each slot, in order.
        tick_slots: The slot of each of the `ticks`.
    """

    root = Span(0, 2**32)

    def __init__(self, terms: Terms) -> None:
        self._grid = sorted(curve_times(terms))
        self.tick_slots = [2 * self._grid.index(time) + 1 for time in ticks(terms)]
        self.spans, self.slots = list[Span](), list[Span]()
        self._grow(self.root, range(table_shape(terms)[1]))

    def _grow(self, span: Span, slots: range) -> None:
        self.spans.append(span)
        if len(slots) == 1:
            self.slots.append(span)
            return
        ticked = [slot for slot in self.tick_slots if slot in slots[1:]]
        cuts = ticked or [slot for slot in slots[1:] if slot % 2] or slots[1:]
        cut = min(cuts, key=lambda slot: abs(slots.start + slots.stop - 2 * slot))
        self._grow(span.halves[0], range(slots.start, cut))
        self._grow(span.halves[1], range(cut, slots.stop))

    def widths(self, *, is_whole: bool) -> Floats:
        """Return each slot's length or, if all times are whole numbers, how many it holds."""
        edges = np.array([0, *self._grid, self._grid[-1] * (1 + 1 / _MOST_TICKS) + is_whole])
        widths = np.zeros(len(self.slots))
        widths[::2] = np.diff(edges)
        if is_whole:
            widths[::2] = np.ceil(edges[1:]) - np.floor(edges[:-1]) - 1
            widths[1::2] = edges[1:-1] % 1 == 0
        return widths
