"""A site's parts of a regression's sums, without DP."""

import numpy as np
from numpy.typing import ArrayLike

from secure_fed.learning.extractor import Tensors
from secure_fed.methods.inference.halves import Arrays, tensors, unusable_cells
from secure_fed.methods.inference.likelihood import Likelihood
from secure_fed.methods.inference.limbs import Floats, moments, split
from secure_fed.runtime.rows import SiteRows


class ExactSite:
    """A row that lacks a value is left out. Nothing is imputed, and nothing is clipped."""

    def __init__(self, likelihood: Likelihood, rows: SiteRows) -> None:
        self._likelihood, self._rows = likelihood, rows.plain
        sample, self._complete = likelihood.sample(self._rows)
        self._sample, self._units = sample.take(self._complete), None
        if self._rows.patients is not None:
            patients = self._rows.patients.numpy()[self._complete]
            self._units = np.unique(patients, return_inverse=True)[1]

    def cohort(self) -> Tensors:
        """The step of that name."""
        likelihood, sample = self._likelihood, self._sample
        outcome, columns = likelihood.outcome(sample), likelihood.formula.columns
        units = len(outcome) if self._units is None else self._units.max(initial=-1) + 1
        summarised = [*sample.x.T, outcome, likelihood.exposure(sample)]
        exact: dict[str, ArrayLike] = {"moments": np.array(list(map(moments, summarised)), object)}
        with np.errstate(all="ignore"):
            centres = sample.x.sum(0) / max(1, len(outcome))
            exact["fourth_moments"] = np.square(np.square(sample.x - centres)).sum(0)
        if by_category := [pair for name in columns for pair in self._by_category(name, outcome)]:
            exact["categories"] = by_category
        counts = {
            "rows": [len(self._rows), units, likelihood.impossible(sample).sum()],
            "cells": unusable_cells(self._rows, columns),
        }
        return tensors(counts) | self._in_limbs(exact)

    def _by_category(self, name: str, outcome: Floats) -> list[tuple[float, float]]:
        listed = self._likelihood.data.columns[name].categories or ()
        codes = self._rows.x[:, self._likelihood.design.places[name]].numpy()[self._complete]
        return [((codes == n).sum(), outcome[codes == n].sum()) for n in range(len(listed))]

    def newton(self, given: Arrays) -> Tensors:
        """The step of that name. What overflows is sent as too large, and is never refused."""
        likelihood, (intercept, *_) = self._likelihood, given["intercepts"]
        with np.errstate(all="ignore"):
            centred = self._sample._replace(x=self._sample.x - given["means"])
            found = likelihood.derivatives(centred, intercept, given["coefficients"])
            triangle = np.triu_indices(len(found.hessian))
            exact: dict[str, ArrayLike] = {
                "log_likelihood": [found.value],
                "gradient": found.scores.sum(0),
                "hessian": found.hessian[triangle],
                likelihood.checks: found.checks,
            }
            if likelihood.terms.options.errors == "robust":
                scores = found.scores
                if self._units is not None:
                    scores = np.stack([np.bincount(self._units, each) for each in scores.T], 1)
                exact["score_products"] = (scores.T @ scores)[triangle]
        return self._in_limbs(exact)

    def _in_limbs(self, values: dict[str, ArrayLike]) -> Tensors:
        sites = len(self._likelihood.terms.sites)
        return tensors({name: split(each, sites) for name, each in values.items()})
