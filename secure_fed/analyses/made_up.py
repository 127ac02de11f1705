"""Make up a site's rows from what a study declares, for `forecast.py`. No data is read."""

import numpy as np

from secure_fed.analyses.inference.limbs import Floats
from secure_fed.data.rows import ArrayRows, Rows
from secure_fed.plan.formula import range_of
from secure_fed.plan.plan import Plan
from secure_fed.plan.view import nameable_columns
from secure_fed.study.keys.data_keys import Column

_DEVIATIONS = 6  # in a declared range
_EVENTS = 0.5  # the share of patients with the event, unless the study declares it


def made_up_rows(plan: Plan, count: int, random: np.random.Generator) -> ArrayRows:
    """Return rows as a site reads them for this analysis, in which no column affects another."""
    data = plan.source
    columns = {name: _drawn(own, count, random) for name, own in nameable_columns(data).items()}
    if getattr(plan.options, "family", None) == "poisson":
        outcome = plan.view and plan.view.outcome
        for name in outcome.value.node.columns if outcome else data.label_columns:
            if ends := nameable_columns(data)[name].range:
                columns[name] = random.poisson(max(ends[1], 1) / _DEVIATIONS, count).astype(float)
    y = np.zeros(count, np.int64)
    if data.label and data.label_range:
        y = columns[data.label]  # type: ignore[assignment]
    elif data.label:
        is_event = np.isin(data.classes, data.positive_classes)
        share = data.prevalence or _EVENTS
        shares = np.where(is_event, share / is_event.sum(), (1 - share) / (~is_event).sum())
        y = random.choice(len(shares), count, p=shares)
        columns[data.label] = y.astype(float)
        if data.time:  # `init` gives each bin about as many events
            places = random.uniform(0, len(data.time_bins), count)
            ends = [0, *data.time_bins]
            columns[data.time] = np.interp(places, np.arange(len(ends)), ends)
            y = np.column_stack([columns[data.time], is_event[y]])
    x, patients = np.stack(list(columns.values()), 1), np.arange(count) if data.patient else None
    return Rows(x, y, patients=patients)


def _drawn(column: Column, count: int, random: np.random.Generator) -> Floats:
    if column.categories or column.range == [0, 1]:
        return np.asarray(random.permutation(count) % len(column.categories or "01"), np.float64)
    low, high = range_of(column)
    centre = (low + high) / 2 if column.centre is None else column.centre
    return random.normal(centre, column.scale or (high - low) / _DEVIATIONS, count).clip(low, high)
