"""The times at which survival curves are estimated. They follow from the study alone."""

import itertools
import math

from secure_fed.methods import Terms

_MOST_STEPS, _MOST_TICKS = 100, 6
_ROWS_FOR_A_STEP = 1000  # under DP, at ε = 1: each further step adds noise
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
    """Return all times of the grid, in the order in which they are preferred for publication."""
    ends = terms.data.time_bins
    if terms.private:
        worth = sum(site.rows for site in terms.sites.values()) * (terms.privacy.epsilon or 0)
        most = min(max(worth / _ROWS_FOR_A_STEP, _MOST_TICKS), _MOST_STEPS / 2)
        return list(dict.fromkeys([*ticks(terms), *ends, *_round_times(terms, ends[-1], most)]))
    fine = _round_times(terms, ends[-1], _MOST_STEPS)
    if (middle := ends[len(ends) // 2]) < ends[-1] / 10:  # most events come early
        fine += _round_times(terms, 2 * middle, _MOST_STEPS / 2)
    return list(dict.fromkeys([*ticks(terms), *ends, *sorted(fine)]))


def table_shape(terms: Terms) -> tuple[int, int]:
    """Return the shape of one curve's counts: (ways that follow-up ends, slots of time).

    The ways are censoring, the event and any competing event. Slot 2j holds the times between
    grid times j - 1 and j, slot 2j + 1 grid time j itself, and the last slot all later times.
    """
    return 2 + bool(terms.data.competing), 2 * len(curve_times(terms)) + 1
