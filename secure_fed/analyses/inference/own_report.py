"""A site's own estimates beside the consortium's, for that site's report alone."""

from collections.abc import Sequence

import numpy as np

from secure_fed.analyses.inference.coefficients import (
    FILE,
    Estimates,
    forest,
    line_of,
    numbers_of,
    titles_of,
    written,
)
from secure_fed.analyses.inference.likelihood import Likelihood
from secure_fed.analyses.inference.own_fit import own_fit
from secure_fed.analyses.inference.patients import patient_of_each_row
from secure_fed.data.rows import ArrayRows
from secure_fed.methods import Result, Section, Table
from secure_fed.text import counted

TITLE = "This site's own estimates"


def beside_the_consortium(
    likelihood: Likelihood, read: ArrayRows, published: Sequence[Result]
) -> list[Result]:
    """Fit the site's rows, and return a table and a plot that compare them with `published`."""
    files = (part.rows for part in published if isinstance(part, Table) and part.file == FILE)
    if not (joint := next(files, None)):
        return []
    rows, formula = likelihood.rows_to_fit(read), likelihood.formula
    sample, complete = likelihood.sample(rows)
    complete &= ~likelihood.impossible(sample)
    fit = own_fit(likelihood, sample.take(complete), patient_of_each_row(rows)[complete])
    fitted = f"the same model, fitted to this site's {counted(int(complete.sum()), 'row')} alone"
    if not (is_known := ~np.isnan(fit.values)).any():
        return [Section(TITLE, [f"There are too few patients or events for {fitted}."])]
    values, variances = np.nan_to_num(fit.values), np.diag(np.nan_to_num(fit.errors) ** 2)
    own = Estimates(values, variances, values, fit.freedom, (), (), lambda w: bool(w @ is_known))
    places = {name: place for place, name in enumerate(formula.names)}
    titles, each, table, lines = titles_of(likelihood), np.eye(len(values)), [], []
    for term, *cells in joint[likelihood.has_intercept :]:
        name = titles[place := places[str(term)]]
        here = line_of(likelihood, f"{name}: this site", numbers_of(own, each[place]))
        numbers = [None if cell is None else float(cell) for cell in cells]
        everywhere = line_of(likelihood, f"{name}: all sites", numbers)
        table.append([name, *written(here), *written(everywhere)])
        if not formula.is_curved(place):
            lines += [line for line in (here, everywhere) if line.low is not None]
    text = (
        f"These come from {fitted}, with no noise or penalty. They were not sent to anyone. An "
        "estimate is not given if the site's rows do not determine it. The consortium's estimates "
        "include this site's rows."
    )
    if likelihood.terms.view and likelihood.terms.view.propensity:
        text += " They are weighted for the probability of treatment, and the site's own are not."
    measure, interval = likelihood.measure, "95% interval"
    return [
        Section(TITLE, [text]),
        Table(["Term", f"{measure} here", interval, "At all sites", interval], table),
        *forest(likelihood, lines, "here and at all sites"),
    ]
