"""What a site's operator should know of their own rows before they approve a regression."""

import numpy as np

from secure_fed.analyses.inference.likelihood import Likelihood
from secure_fed.data.rows import Rows

_FEW = 0.5  # of a site's rows


def review(likelihood: Likelihood, read: Rows) -> tuple[str, bool]:
    """A sentence on the rows that the model would use, and whether it needs a look.

    It is for the site's own eyes. Nothing that the site sends depends on it.
    """
    rows, section = likelihood.rows_to_fit(read), likelihood.terms.method
    sample, complete = likelihood.sample(rows)
    used, unit = int(complete.sum()), "rows" if len(rows) == len(read) else "patients"
    text = f"the model would use {used:,} of this site's {len(rows):,} {unit}"
    if not used:
        text = f"this site would give no rows: the model would use none of its {len(rows):,}"
    is_few = used < max(likelihood.terms.privacy.min_cell, _FEW * len(rows))
    if used < len(rows):
        gaps = likelihood.design.gaps(rows.x).numpy().sum(0)
        worst = [place for place in np.argsort(-gaps, kind="stable")[:3] if gaps[place]]
        columns = likelihood.formula.columns
        text += ", since " + " and ".join(f"{gaps[n]:,} lack {columns[n]!r}" for n in worst)
        text += f"; fill that in, or have it left out of {section}.columns" * is_few
    if used and not likelihood.is_informative(sample.take(complete)):
        return f"{text}. They all have the same outcome, so they add nothing to the estimates", True
    return text, is_few
