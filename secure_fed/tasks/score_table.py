"""The table that the sites sum over their held-out rows, from which every score follows."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from secure_fed.scores import ROUND_RISKS, classes

if TYPE_CHECKING:
    from secure_fed.plan.terms import Terms

_ROUND_RISKS_UNDER_DP = 7  # each bin brings its own noise


@dataclass(frozen=True)
class ScoreTable:
    """A table of totals over held-out rows, in which each row adds to one line."""

    name: str
    meaning: str
    shape: tuple[int, int]
    sensitivity: float = 1.0  # under DP, the most in L2 that one row adds
    cuts: tuple[float, ...] = ()  # between the bins of predicted risk
    times: tuple[float, ...] = ()  # the ends of the slots of follow-up time
    bound: float | None = None  # the most in one site's cell, if the cells are not counts
    threshold: float | None = None  # the study's own, which is among the cuts
    # Whether each entry is a total over all rows, so that each round may send the whole table.
    is_over_all_rows: bool = False

    @property
    def calls(self) -> tuple[int, int]:
        """The first bins that are called positive: at the study's threshold, and at 0.5."""
        return self.cuts.index(self.threshold or 0.5) + 1, self.cuts.index(0.5) + 1

    def binned(self, risk: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Return a one-hot row for each risk, which marks its bin."""
        bins = np.searchsorted(self.cuts, np.nan_to_num(risk), "right")
        return classes.one_hot(bins, len(self.cuts) + 1)


def risk_cuts(terms: Terms, parts: int, typical: float) -> tuple[float, ...]:
    """Return the cuts between the bins of predicted risk, with any threshold of calls among them.

    Each gap between round risks is cut into `parts`. Under DP only the round risks around the
    `typical` one are used.
    """
    wanted = (0.5, terms.evaluation.threshold or 0.5) if terms.task.has_threshold else ()
    if terms.private:
        by_distance = sorted(ROUND_RISKS, key=lambda risk: _odds_ratio(risk, typical))
        return tuple(sorted({*by_distance[:_ROUND_RISKS_UNDER_DP], *wanted}))
    fine = (a + (b - a) * n / parts for a, b in pairwise(ROUND_RISKS) for n in range(parts))
    return tuple(sorted({*(round(risk, 6) for risk in fine), *wanted}))


def _odds_ratio(one: float, other: float) -> float:
    """Return the larger odds over the smaller. With no logarithm, all machines agree on it."""
    odds = sorted(risk / (1 - risk) for risk in (one, other))
    return odds[1] / odds[0]
