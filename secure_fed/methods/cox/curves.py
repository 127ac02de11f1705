"""Kaplan–Meier curves from counts in the declared time bins.

A row that is censored within a bin is at risk for the part of it that it was followed. So where
all times are at the bins' ends, the curve is exactly Kaplan and Meier's.
"""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.special import ndtri

from secure_fed.data.rows import Rows
from secure_fed.learning.formula import Design
from secure_fed.methods import Curve, Curves, Result, Section, Table, Terms
from secure_fed.methods.cox import curve_groups
from secure_fed.methods.cox.hazards import by_bin
from secure_fed.methods.inference.halves import NOISE, Arrays
from secure_fed.methods.inference.limbs import Floats, join
from secure_fed.methods.inference.study import small_cells
from secure_fed.plan.formula import Formula
from secure_fed.privacy.bounding import Products

FILE = "survival.csv"
COLUMNS = ("group", "time", "at_risk", "survival", "low", "high")
EVERYONE = "all"

_CLEAR_OF_NOISE = 3  # deviations, for the number at risk


def tally(terms: Terms, rows: Rows) -> Products:
    """Each row's curves, times how it ends.

    That is, by bin: an event; censoring; the part of the bin before that. Last: it outlived all.
    """
    ends, y = terms.data.time_bins, rows.y.numpy()
    events, times = by_bin(y, ends)
    censored = by_bin(np.stack([y[:, 0], 1 - y[:, 1]], 1), ends)[0]
    followed = censored * times / np.diff(ends, prepend=0)
    endings = np.concatenate([events, censored, followed, y[:, :1] > ends[-1]], 1)
    groups = ((), *((factor,) for column in curve_groups(terms) for factor in column))
    members = torch.ones(len(rows), len(groups), dtype=torch.float64)
    if groups[1:]:
        members[:, 1:] = Design(Formula(groups[1:], "log"), terms.data).terms(rows.x).nan_to_num()
    return Products(members, torch.from_numpy(endings))


def publish(terms: Terms, total: Arrays) -> Iterator[Result]:
    """A plot of all rows, one for each column of `cox.curves`, and `survival.csv`."""
    noise = float(total.get("curves" + NOISE, 0))
    counts = total["curves"] if terms.private else join(total["curves"], len(terms.sites))
    each, rows = iter(counts.astype(np.float64)), []
    yield Section("Survival", [_explanation(terms)])
    for names in [[EVERYONE], *([f.name for f in column] for column in curve_groups(terms))]:
        curves = []
        for name in names:
            ends, at_risk, *values = _estimate(terms, next(each), noise)
            lines = [[1.0, *line] for line in values]
            curves += [Curve(name, [0.0, *ends], *lines)] if ends else []
            blank = [[None] * len(ends)] * (3 - len(values))
            rows += [[name, *row] for row in zip(ends, at_risk, *values, *blank, strict=True)]
        title = "All rows" if names == [EVERYONE] else f"By {names[0].partition('=')[0]}"
        if curves:
            yield Curves(terms.data.time or "", "Free of the event", curves, title)
    yield Table(COLUMNS, rows, file=FILE)


def _estimate(terms: Terms, counts: Floats, noise: float) -> list[list[float]]:
    """The bins' ends, those at risk as each began, survival and, without DP, its interval."""
    events, censored, followed = counts[:-1].reshape(3, -1)
    entering = (events + censored)[::-1].cumsum()[::-1] + counts[-1]
    deviations = noise * np.sqrt(2 * np.arange(len(events), 0, -1) + 1)
    is_enough = entering >= np.maximum(terms.options.min_cell, _CLEAR_OF_NOISE * deviations)
    shown = int(is_enough.cumprod().sum())
    events, at_risk = events[:shown], (entering - censored + followed)[:shown].clip(min=1)
    survival = np.cumprod(1 - events / at_risk)
    first = [terms.data.time_bins[:shown], [round(count) for count in entering[:shown]]]
    if terms.private:  # noise may raise it for a while
        return [*first, np.minimum.accumulate(survival.clip(0, 1)).tolist()]
    with np.errstate(divide="ignore", invalid="ignore"):  # Greenwood's, on the log-log scale
        spread = np.sqrt(np.cumsum(events / at_risk / (at_risk - events))) / -np.log(survival)
    power = np.exp(ndtri(0.975) * np.nan_to_num(spread, posinf=0))
    return [
        *first,
        *(line.tolist() for line in (survival, survival**power, survival ** (1 / power))),
    ]


def _explanation(terms: Terms) -> str:
    intervals = (
        "The counts have DP's noise, so no interval is given, and a curve ends sooner if the "
        "number at risk is lost in it."
        if terms.private
        else "The bands are 95% intervals, which take the rows as independent."
    )
    return (
        "Kaplan–Meier estimates at the ends of the declared time bins, over all sites and not "
        "adjusted. They include rows that the model left out. A curve ends when fewer than "
        f"{terms.options.min_cell} are at risk. {intervals} {small_cells(terms)}"
    )
