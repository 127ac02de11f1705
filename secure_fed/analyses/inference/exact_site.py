"""A site's parts of a regression's sums, without DP."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from secure_fed.analyses.inference import blur
from secure_fed.analyses.inference.cells import cells_of, is_yes_or_no
from secure_fed.analyses.inference.halves import Arrays, tensors, unusable_cells, without_outcome
from secure_fed.analyses.inference.likelihood import Derivatives, Likelihood
from secure_fed.analyses.inference.limbs import Floats, Mask, moments, split
from secure_fed.analyses.inference.patients import patient_of_each_row
from secure_fed.learning.extractor import Tensors
from secure_fed.runtime.rows import SiteRows


class ExactSite:
    """Computes a site's exact sums. Incomplete rows are left out, and nothing is clipped."""

    def __init__(self, likelihood: Likelihood, rows: SiteRows) -> None:
        self._likelihood, self._read = likelihood, rows.plain
        self._rows = likelihood.rows_to_fit(rows.plain)
        sample, self._complete = likelihood.sample(self._rows)
        self._sample = sample.take(self._complete)
        self._patients = patient_of_each_row(self._rows)[self._complete]

    def cohort(self) -> Tensors:
        """Return the summands of the step `cohort`, which `regression.steps` declares."""
        likelihood, sample, rows = self._likelihood, self._sample, self._rows
        outcome, gaps = likelihood.outcome(sample), likelihood.design.gaps(rows.x).numpy()
        has_event = likelihood.has_event(sample)
        cells, losses = zip(*self._by_cell(gaps, has_event), strict=True)
        flow = {
            "no_outcome": without_outcome(self._read),
            "read": len(self._read),
            "rows": len(rows),
            "patients": self._patients_among(np.ones_like(has_event)),
            "with_event": self._patients_among(has_event),
            "impossible": likelihood.impossible(sample).sum(),
            "sites": len(outcome) > 0,
            "informative_sites": likelihood.is_informative(sample),
        }
        counts: dict[str, ArrayLike] = {
            "flow": list(flow.values()),
            "gaps": [gaps.sum(0), gaps[gaps.sum(1) == 1].sum(0)],
            "misfits": unusable_cells(self._read, likelihood.formula.columns),
            "cells": cells,
            "losses": np.array(losses),
        }
        summarised = [*sample.x.T, outcome, likelihood.exposure(sample)]
        exact = {"moments": np.array(list(map(moments, summarised)), object)}
        return tensors(counts) | self._in_limbs(exact)

    def _patients_among(self, chosen: Mask) -> int:
        return int(np.count_nonzero(np.bincount(self._patients[chosen])))

    def _by_cell(self, gaps: Mask, has_event: Mask) -> Iterator[tuple[list[int], Mask]]:
        """Yield each cell's counts, and a flag on the column whose gaps took most of its rows.

        That column is only flagged. A count could be all of one site's patients in the cell.
        """
        likelihood, x = self._likelihood, self._rows.x.numpy()
        for cell in cells_of(likelihood.formula, likelihood.data):
            among_all = np.all([c.holds(x[:, likelihood.design.places[c.column]]) for c in cell], 0)
            used = among_all[self._complete]
            outcomes = [used.sum(), has_event[used].sum()]
            if not is_yes_or_no(cell, likelihood.data):
                outcomes = [0, 0]
            lost = gaps[among_all & ~self._complete]
            culprit = (np.arange(gaps.shape[1]) == lost.sum(0).argmax()) & (len(lost) > used.sum())
            yield [self._patients_among(used), *outcomes], culprit

    def newton(self, given: Arrays, memory: Tensors) -> Tensors:
        """Return the derivatives. A value that overflows is sent as too large, never refused."""
        likelihood, (intercept, *_) = self._likelihood, given["intercepts"]
        with np.errstate(all="ignore"):
            centred = self._sample._replace(x=self._sample.x - given["means"])
            found = likelihood.derivatives(centred, intercept, given["coefficients"])
            sums = {
                "log_likelihood": np.array([found.value]),
                "gradient": found.scores.sum(0)[-len(found.hessian) :],
                "hessian": found.hessian,
                likelihood.checks: found.checks,
                "fourth_moments": np.square(np.square(centred.x)).sum(0),
            }
            if likelihood.terms.options.errors == "robust":
                scores = np.stack([np.bincount(self._patients, each) for each in found.scores.T], 1)
                sums["score_products"] = scores.T @ scores
            if likelihood.has_site_baselines:
                sums |= self._blurred(sums, found, blur.COARSE if given["coarse"] else blur.FINE)
            if found.pooled is not None:
                sums["pooled"] = found.pooled
        for name in sums.keys() & {"hessian", "score_products"}:
            sums[name] = sums[name][np.triu_indices(len(sums[name]))]
        return self._in_limbs(sums)

    def _blurred(self, sums: Arrays, found: Derivatives, by: blur.Blur) -> Arrays:
        """Return noised copies of the sums that depend on which site a row is at."""
        dispersion = self._likelihood.dispersion(found.checks, max(1, len(found.scores)))
        dispersion = 1.0 if dispersion is None else dispersion
        draws: Floats = blur.square_root(found.hessian) @ blur.normal(len(found.hessian))
        value = sums["log_likelihood"] + by.log_likelihood * dispersion * blur.normal(1)
        noised = {
            "log_likelihood": value,
            "gradient": sums["gradient"] + by.gradient * math.sqrt(dispersion) * draws,
        }
        for name in sums.keys() & {"hessian", "score_products"}:
            noised[name] = blur.blurred(sums[name], by.matrix)
        if found.pooled is not None:  # these squared residuals are about the site's own intercept
            noised[self._likelihood.checks] = found.checks * (1 + by.matrix * blur.normal(1))
        return noised

    def _in_limbs(self, values: Arrays) -> Tensors:
        sites = len(self._likelihood.terms.sites)
        return tensors({name: split(each, sites) for name, each in values.items()})
