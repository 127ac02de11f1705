"""Harrell's concordance, and Kaplan–Meier curves by predicted risk, of weighted rows."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from secure_fed.scores.derivatives import Floats, Smooth
from secure_fed.scores.sample import ScoreSheet

_MOST_NOISE = 0.15  # a concordance whose noise has a larger deviation says nothing
_RISK_GROUPS, _POINTS_OF_A_CURVE = 3, 60

Ranks = NDArray[np.intp]


def add_survival(
    sheet: ScoreSheet, risk: Floats, time: Floats, event: Floats, weights: Smooth
) -> None:
    """Add the concordance, over pairs where one row has its event while the other is followed."""
    sample, events = sheet.sample, weights @ event
    sheet.keys["events"] = max(0, round(float(events)))
    # One who is censored at the time of another's event has outlived them.
    order = 2 * _ranks(time) + (event == 0)
    ranks, all_rows = _ranks(risk), weights.value
    with_event, top = all_rows * event, int(ranks.max())
    later, right_later = _pairs(order.max() - order, ranks, all_rows)
    earlier, right_earlier = _pairs(order, top - ranks, with_event)

    def over_pairs(as_first: Floats, as_second: Floats) -> Smooth:
        """Return a sum over pairs, whose gradient counts each row in either place."""
        twice = weights @ (event * as_first + as_second)
        return twice - twice.value / 2

    pairs = over_pairs(later, earlier)
    if float(pairs) <= 0 or not sample.is_clear(events):
        return
    concordance = over_pairs(right_later, right_earlier) / pairs
    if sample.noise_of(concordance) <= _MOST_NOISE:
        sheet.add("concordance", concordance, interval=not sample.noise)
    if not sample.noise:
        sheet.keys["risk_groups"] = _by_risk(ranks, time, with_event, all_rows)


def curves_of_counts(counts: Floats, times: Sequence[float]) -> list[list[list[float]]]:
    """Return the curves by thirds of risk, from counts whose axes are the event, risk and time."""
    event, ranks, slots = (axis.ravel() for axis in np.indices(counts.shape))
    rows = counts.ravel()
    return _by_risk(ranks, np.array([*times, np.inf])[slots], rows * event, rows)


def _ranks(values: Floats) -> Ranks:
    return np.unique(values, return_inverse=True)[1]


def _pairs(order: Ranks, ranks: Ranks, weights: Floats) -> tuple[Floats, Floats]:
    """Return the weight of the rows before each row in `order`, and of those ranked lower.

    One that ranks the same counts a half. It takes n log² n: the rows that rank lower are found
    bit by bit, as those that share the higher bits and have a 0 for this row's 1.
    """
    span = int(order.max()) + 1

    def before(blocks: Ranks, wanted: Ranks) -> Floats:
        keys = blocks * span + order
        by_key = np.argsort(keys)
        running = np.concatenate([[0], np.cumsum(weights[by_key])])
        start, end = np.searchsorted(keys[by_key], [wanted * span, wanted * span + order])
        return np.asarray(running[end] - running[start])

    lower = before(ranks, ranks) / 2
    for bit in range(int(ranks.max()).bit_length()):
        blocks = ranks >> bit
        lower += (blocks & 1) * before(blocks, blocks - 1)
    return before(0 * ranks, 0 * ranks), lower


def _by_risk(ranks: Ranks, time: Floats, events: Floats, rows: Floats) -> list[list[list[float]]]:
    """Return a Kaplan–Meier curve for each third of the risks, or none if a third is empty."""
    at_rank = np.bincount(ranks, rows)
    thirds = ((at_rank.cumsum() - at_rank / 2) / rows.sum() * _RISK_GROUPS).astype(int)[ranks]
    groups = [(thirds == number) & (rows > 0) for number in range(_RISK_GROUPS)]
    if not all(group.any() for group in groups):
        return []
    return [_kaplan_meier(time[group], events[group], rows[group]) for group in groups]


def _kaplan_meier(time: Floats, events: Floats, rows: Floats) -> list[list[float]]:
    times, places = np.unique(time, return_inverse=True)
    at_risk = np.bincount(places, rows)[::-1].cumsum()[::-1]
    survival = np.cumprod(1 - np.bincount(places, events) / at_risk)
    kept = np.unique(np.linspace(0, len(times) - 1, _POINTS_OF_A_CURVE).round().astype(int))
    points = zip(times[kept].tolist(), survival[kept].tolist(), strict=True)
    return [[0.0, 1.0], *([at, share] for at, share in points if at < np.inf)]
