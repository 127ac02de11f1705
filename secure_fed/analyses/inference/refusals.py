"""Find, from a regression's first sum, what cannot be fitted or may not be published.

These messages are published too, so none of them holds a small count.
"""

import math
from collections.abc import Iterator

import numpy as np

from secure_fed.analyses.inference.cells import Cell, is_saturated
from secure_fed.analyses.inference.cohort import CellCounts, Cohort
from secure_fed.analyses.inference.small_cells import banded, is_small


def refusals(cohort: Cohort) -> list[str]:
    """Return the problems of the first kind that applies, each as a cause and its fix."""
    kinds = _of_the_cohort, _of_cells, _of_constant_terms, _of_few_events
    return next((found for kind in kinds if (found := list(dict.fromkeys(kind(cohort))))), [])


def _of_the_cohort(cohort: Cohort) -> Iterator[str]:
    likelihood, flow, least = cohort.likelihood, cohort.flow, cohort.least
    section, label, names = likelihood.terms.method, likelihood.data.label, likelihood.formula.names
    baselines = flow.sites if likelihood.has_site_baselines else 1
    parameters = 1 if likelihood.terms.options.ridge else len(names) + baselines
    without_event = flow.patients - flow.with_event if likelihood.formula.link == "logit" else 0
    if cohort.used <= parameters or flow.patients < least:
        cause = f", and {next(iter(cohort.gaps))!r} has the most gaps" if cohort.gaps else ""
        yield (
            f"of {flow.rows:,} rows, {banded(cohort.used, least)} have every value{cause}; that is "
            f"too few for {len(names)} terms, so choose fewer with {section}.columns"
        )
    elif flow.impossible:
        yield (
            f"{label!r} is negative in {banded(flow.impossible, least)} rows, which a count cannot "
            f"be; correct them, or change {section}.family"
        )
    elif lacks := likelihood.one_sided(cohort.used, cohort.outcomes):
        yield (
            f"the {cohort.used:,} rows that have every value have {lacks} in {label!r}, so "
            "nothing can be estimated; check data.label and data.classes"
        )
    elif is_small([flow.with_event, without_event], least).any():
        which = "have" if flow.with_event < least else "lack"
        yield (
            f"fewer than {least} patients {which} the event in {label!r}, so the estimates would "
            "give their values away; bring more patients, or lower privacy.min_cell"
        )
    elif cohort.outcome_deviation == 0 and likelihood.least_dispersion == 0:
        yield f"{label!r} is {cohort.outcome:g} in every row; check data.label"
    elif not flow.informative_sites:
        yield (
            f"{label!r} is the same in all rows of each site, so the sites' own baselines explain "
            f'it; check data.label, or set {section}.sites = "ignored"'
        )
    else:
        offset = likelihood.formula.offset or likelihood.formula.exposure
        spreads = zip([*names, offset], [*cohort.deviations, cohort.exposure], strict=True)
        for name in (name for name, spread in spreads if math.isnan(spread)):
            yield f"{name!r} has a value too large to compute with; correct it, or rescale it"


def _of_cells(cohort: Cohort) -> Iterator[str]:
    """Yield the problems with single columns or, if there are none, with interactions."""
    for is_crossed in (False, True):
        cells = (pair for pair in cohort.cells.items() if (len(pair[0]) > 1) == is_crossed)
        if found := [text for cell, counts in cells if (text := _of_cell(cohort, cell, counts))]:
            yield from found
            return


def _of_cell(cohort: Cohort, cell: Cell, counts: CellCounts) -> str | None:
    likelihood, which = cohort.likelihood, " with ".join(map(str, cell))
    section, is_category = likelihood.terms.method, len(cell) == 1 and bool(cell[0].category)
    how_many = f"fewer than {cohort.least} patients" if counts.patients else "no rows"
    if counts.patients < cohort.least and counts.emptied_by:
        return (
            f"gaps in {counts.emptied_by!r} leave {how_many} that have {which}; fill in "
            f"{counts.emptied_by!r}, or leave it out with {section}.columns"
        )
    if is_small(counts.patients, cohort.least):
        fix = f"leave the column out with {section}.columns"
        fix = f"change {section}.interactions" if len(cell) > 1 else fix
        return (
            f"{how_many} have {which}, so its estimate would give their outcomes away; "
            f"{'merge it with another category, ' * is_category}{fix}, or lower privacy.min_cell"
        )
    if is_category and not counts.patients:
        return f"{which} has no rows; remove it from the column's categories"
    may_separate = is_category and not likelihood.terms.options.ridge
    if may_separate and (lacks := likelihood.one_sided(counts.rows, counts.events)):
        return (
            f"{which} has {lacks} in {likelihood.data.label!r}, so its estimate is infinite "
            f"(perfect separation); merge it with another, leave the column out with "
            f"{section}.columns, or set {section}.ridge"
        )
    return None


def _of_constant_terms(cohort: Cohort) -> Iterator[str]:
    formula, section = cohort.likelihood.formula, cohort.likelihood.terms.method
    for number in np.flatnonzero(cohort.deviations == 0):
        name, value = formula.names[number], cohort.means[number]
        if len(formula.terms[number]) > 1 and value == 0:
            yield f"no row has {name!r}; merge categories, or change {section}.interactions"
        else:
            yield (
                f"{name!r} is {value:g} in every row that is used, so its effect cannot be "
                f"estimated; leave it out with {section}.columns"
            )


def _of_few_events(cohort: Cohort) -> Iterator[str]:
    """Yield the small counts of events that a saturated logistic model would reveal."""
    likelihood = cohort.likelihood
    if likelihood.formula.link != "logit" or not is_saturated(likelihood.formula, likelihood.data):
        return
    for cell, counts in cohort.cells.items():
        if is_small([counts.events, counts.rows - counts.events], cohort.least).any():
            yield (
                f"among those with {' with '.join(map(str, cell))}, fewer than {cohort.least} have "
                "one of the outcomes, and a model with no other column would give that count away; "
                "merge categories, adjust for another column, or lower privacy.min_cell"
            )
