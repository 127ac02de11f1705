"""The tables that the sites sum over their held-out rows, from which every score follows."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

from secure_fed.plan.steps import Summand
from secure_fed.plan.terms import Terms

# Round probabilities, about evenly spaced in log odds.
ROUND_RISKS = (
    *(0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.35),
    *(0.5, 0.65, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 0.998, 0.999),
)
_ROUND_RISKS_UNDER_DP = 7  # each bin brings its own noise
_MOST_GROUPS, _LEAST_GROUPS, _UNITS_IN_A_GROUP = 20, 3, 10
_MOST_GROUPED_CELLS = 2**17
_TIME_SLOTS, _TIME_SLOTS_UNDER_DP = 16, 3


@dataclass(frozen=True)
class Tallies:
    """One row adds to one line of each table. The tables have the same height.

    Where rows or cells depend on each other, each row, or each patient, is dealt at random to one
    of several `groups`, which are a further first axis. Their spread gives the intervals.
    """

    meaning: str
    tables: tuple[Summand, ...]
    sensitivity: float  # under DP, the most in L2 that one row adds to them all
    cuts: tuple[float, ...] = ()  # between the bins of predicted risk
    times: tuple[float, ...] = ()  # the ends of the slots of follow-up time
    reach: float = 0.0  # labels and errors are held within it, in half-widths of the label's range
    groups: int = 1


def tallies_of(terms: Terms) -> Tallies:
    """From public values alone."""
    tallies = _BY_TASK[terms.data.task](terms)
    are_plain_counts = terms.data.task in ("classification", "survival") and not terms.data.patient
    held_out = sum(site.rows for site in terms.sites.values()) * terms.evaluation.holdout
    room = _MOST_GROUPED_CELLS // sum(table.size for table in tallies.tables)
    groups = min(_MOST_GROUPS, int(held_out / _UNITS_IN_A_GROUP), room)
    if terms.private or are_plain_counts or groups < _LEAST_GROUPS:
        return tallies
    tables = tuple(replace(table, shape=(groups, *table.shape)) for table in tallies.tables)
    meaning = f"{tallies.meaning}, in {groups} random groups"
    return replace(tallies, meaning=meaning, tables=tables, groups=groups)


def _counts(name: str, *shape: int) -> Summand:
    return Summand(name, shape, kind="count")


def _classification(terms: Terms) -> Tallies:
    data, meaning = terms.data, "counts of outcomes on held-out rows"
    if terms.outputs > 2:
        return Tallies(meaning, (_counts("confusion", terms.outputs, terms.outputs),), 1.0)
    cuts = _risk_cuts(terms, 8, data.prevalence or 0.5, *_thresholds(terms))
    return Tallies(meaning, (_counts("score_histogram", 2, len(cuts) + 1),), 1.0, cuts)


def _multilabel(terms: Terms) -> Tallies:
    cuts = _risk_cuts(terms, 3, terms.data.prevalence or 0.2, *_thresholds(terms))
    table = _counts("score_histograms", 1, terms.outputs * 2 * (len(cuts) + 1))
    meaning = "counts of each label's outcomes on held-out rows"
    return Tallies(meaning, (table,), math.sqrt(terms.outputs), cuts)


def _regression(terms: Terms) -> Tallies:
    """Of 1, the label, its square, the error's square and, without DP, the error's size."""
    meaning = "the labels and errors of held-out rows, and their squares"
    if terms.private:
        return Tallies(meaning, (_counts("moments", 1, 4),), 2.0, reach=1.0)
    rows = max(site.rows for site in terms.sites.values()) * terms.evaluation.holdout + 10
    bound = float(math.ceil(rows * (1024 if terms.data.patient else 64)))
    return Tallies(meaning, (Summand("moments", (1, 5), bound),), 2.0, reach=4.0)


def _survival(terms: Terms) -> Tallies:
    ends = terms.data.time_bins
    if terms.private:
        times = ends[:: -math.ceil(len(ends) / _TIME_SLOTS_UNDER_DP)][::-1]
    else:
        parts = math.ceil(_TIME_SLOTS / len(ends))
        spans = pairwise([0.0, *ends])
        times = [b - (b - a) * n / parts for a, b in spans for n in reversed(range(parts))]
    cuts = _risk_cuts(terms, 4, (terms.data.prevalence or 0.3) / 2)
    table = _counts("follow_up", 2 * (len(times) + 1), len(cuts) + 1)
    meaning = "counts of held-out rows by time, event and predicted risk"
    return Tallies(meaning, (table,), 1.0, cuts, tuple(times))


def _thresholds(terms: Terms) -> tuple[float, float]:
    return 0.5, terms.evaluation.threshold or 0.5


def _risk_cuts(terms: Terms, parts: int, typical: float, *wanted: float) -> tuple[float, ...]:
    """Each gap between round risks in `parts` or, under DP, only those around the `typical`."""
    if terms.private:
        by_distance = sorted(ROUND_RISKS, key=lambda risk: _odds_ratio(risk, typical))
        return tuple(sorted({*by_distance[:_ROUND_RISKS_UNDER_DP], *wanted}))
    fine = (a + (b - a) * n / parts for a, b in pairwise(ROUND_RISKS) for n in range(parts))
    return tuple(sorted({*(round(risk, 6) for risk in fine), *wanted}))


def _odds_ratio(one: float, other: float) -> float:
    """The larger over the smaller. It needs no logarithm, so every machine finds the same."""
    odds = sorted(risk / (1 - risk) for risk in (one, other))
    return odds[1] / odds[0]


_BY_TASK = {
    "classification": _classification,
    "multilabel": _multilabel,
    "regression": _regression,
    "survival": _survival,
}
