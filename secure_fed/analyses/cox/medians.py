"""The median time to the event, and its interval, read off a curve and its band."""

from collections.abc import Sequence

import numpy as np

from secure_fed.analyses.cox.estimator import CurveEstimate
from secure_fed.analyses.inference.hypotheses import settled
from secure_fed.analyses.inference.limbs import Floats

FILE = "medians.csv"
COLUMNS = ("group", "median", "low", "high")

_HALF = 0.5 + 1e-9  # a curve is often at one half exactly, but for rounding


def _crossing(times: Sequence[float], before: Floats, after: Floats) -> float | None:
    """Return when a line first reaches one half, given its values on each side of each time."""
    values = np.insert(np.column_stack([before, after])[: len(times)].ravel(), 0, 1)
    moments = np.insert(np.repeat(times, 2), 0, 0)
    if not (place := int(np.argmax(values <= _HALF))):
        return None
    share = min(1, (values[place - 1] - 0.5) / (values[place - 1] - values[place]))
    return settled(moments[place - 1] + share * (moments[place] - moments[place - 1]))


def median_of(
    times: Sequence[float], before: CurveEstimate, after: CurveEstimate
) -> list[float | None]:
    """Return the median and Brookmeyer and Crowley's interval. Each is None if it is not reached.

    Args:
        times: The first times of the grid, as far as the curve is shown.
        before: The curve just before each time of the grid.
        after: The curve at each of those times.
    """
    lines = [(each.survival, each.low, each.high) for each in (before, after)]
    return [_crossing(times, *pair) for pair in zip(*lines, strict=True)]


def written(median: float | None, low: float | None, high: float | None) -> list[str]:
    """Write a median and its interval for the report."""

    def time(value: float | None) -> str:
        if value is None:
            return "not reached"
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    return [time(median), "" if low is None else f"{time(low)} to {time(high)}"]
