"""A site's counts for the survival curves."""

import math

import numpy as np

from secure_fed.analyses.cox import curve_groups
from secure_fed.analyses.cox.times import ENTRY, TimeTree, curve_times, has_entries, table_shape
from secure_fed.analyses.cox.weighted import on_grid
from secure_fed.analyses.inference.count_tests import cell_test, site_votes
from secure_fed.analyses.inference.halves import Arrays
from secure_fed.analyses.inference.limbs import Floats
from secure_fed.data.rows import ArrayRows
from secure_fed.learning.formula import Design
from secure_fed.methods import Terms
from secure_fed.plan.bins import as_array, votes
from secure_fed.plan.formula import Formula
from secure_fed.privacy.bounding import Products


def entries_of(terms: Terms, rows: ArrayRows) -> Floats:
    """Return the time after which each row is at risk. Without delayed entry it is -∞."""
    if not (terms.formula and (name := terms.formula.entry)):
        return np.full(len(rows), -np.inf)
    return np.asarray(rows.x[:, sorted(terms.data.columns).index(name)])


def _marks(terms: Terms, rows: ArrayRows) -> list[Floats]:
    """Return each row's place in a flat table of (ways, slots): where it ends, and any entry."""
    grid, (time, way), slots = sorted(curve_times(terms)), rows.y.T, table_shape(terms)[1]
    marked = [(way, time), *[(ENTRY, entries_of(terms, rows))] * has_entries(terms)]
    return [
        np.add(kind * slots, np.searchsorted(grid, at) + np.searchsorted(grid, at, "right"))
        for kind, at in marked
    ]


def _members(terms: Terms, rows: ArrayRows, power: int = 0) -> Floats:
    """Return what each row counts for in each curve: 1, or else that `power` of its weight."""
    groups = tuple((factor,) for column in curve_groups(terms) for factor in column)
    members = np.ones((1 + len(groups), len(rows))).T
    if groups:
        members[:, 1:] = np.nan_to_num(Design(Formula(groups, "log"), terms.data).terms(rows.x))
    if power and terms.formula:
        members *= Design(terms.formula, terms.data).weights(rows.x)[:, None] ** power
    return members


def tally(terms: Terms, rows: ArrayRows) -> Products:
    """Return each row's counts: its curves, times how and when its follow-up ends."""
    places = np.arange(math.prod(table_shape(terms)))
    endings = np.any([own[:, None] == places for own in _marks(terms, rows)], 0)
    return Products(_members(terms, rows), endings)


def _tables(terms: Terms, patients: ArrayRows, power: int = 0) -> Floats:
    """Return (rows, ways, slots): all patients, then each column's categories and its gaps."""
    size, members = math.prod(table_shape(terms)), _members(terms, patients, power).T
    total = np.zeros((len(members), size))
    for marks in _marks(terms, patients):
        places = np.where((marks >= 0) & (marks < size), marks, size).astype(np.intp)
        total += [np.bincount(places, own, size + 1)[:size] for own in members]
    listed = iter(total.reshape(-1, *table_shape(terms)))
    tables = [next(listed)]
    for column in curve_groups(terms):
        own = [next(listed) for _ in column]
        tables += [*own, tables[0] - sum(own)]
    return np.array(tables)


def _below(tables: Floats) -> Floats:
    """Return the patients before each slot, and then all of them."""
    return np.insert(tables.cumsum(-1), 0, 0, axis=-1)


def curve_tests(terms: Terms, patients: ArrayRows, *, is_first: bool) -> Arrays:
    """Return the summands of the step `curve_tests`."""
    tree, below = TimeTree(terms), _below(_tables(terms, patients))
    starts, ends = as_array(tree.slots)[:, 0].searchsorted(as_array(tree.spans)).T
    totals, before = below[0, :, -1], below[0][:, tree.tick_slots]
    entries = entries_of(terms, patients).clip(min=0)
    flags = {
        "members": below[..., -1].sum(1),
        "outside": np.stack([before, totals[:, None] - before], 1),
        "fractions": [np.count_nonzero(np.append(patients.y[:, 0], entries) % 1)],
    }
    counts, least = below[..., ends] - below[..., starts], terms.privacy.min_cell
    full = votes(counts, least, is_first=is_first, of_three=len(terms.sites) == 3)
    said = {name: site_votes(each, is_first=is_first) for name, each in flags.items()}
    return {"full": full} | said | cell_test(totals.shape, least).answer(totals, adds=is_first)


def binned_counts(terms: Terms, patients: ArrayRows, given: Arrays, power: int = 0) -> Floats:
    """Return the patients up to the end of each slot that is asked for."""
    tables = on_grid(_tables(terms, patients, power))
    joined = [tables[:, given["ways"] == way].sum(1) for way in range(len(given["ways"]))]
    return np.asarray(np.stack(joined, 1).cumsum(-1) * given["asked"])
