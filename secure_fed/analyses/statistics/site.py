"""Statistics at a site."""

from functools import cached_property

import numpy as np
import torch

from secure_fed.analyses.inference.halves import tensors, unusable_cells, without_outcome
from secure_fed.analyses.inference.limbs import Floats, moments, split
from secure_fed.analyses.inference.patients import as_their_patients, by_patient
from secure_fed.analyses.statistics import BINS, NOISY_BINS
from secure_fed.analyses.statistics.summary import edges_of
from secure_fed.analyses.statistics.variables import Variables
from secure_fed.data.rows import Rows
from secure_fed.learning.extractor import Tensors
from secure_fed.methods import SiteHalf, StepInput
from secure_fed.privacy.bounding import Products


class Cells:
    """Rows split into numbers, categories and groups. A missing number is NaN."""

    def __init__(self, of: Variables, rows: Rows) -> None:
        y = rows.y.double().numpy().reshape(len(rows), -1)
        columns = dict(zip(sorted(of.data.columns), rows.x.numpy().T, strict=True))
        columns |= dict(zip(of.data.label_columns, y.T, strict=True))
        self.numbers = np.array([columns[name] for name in of.numbers]).reshape(-1, len(rows)).T
        levels = [columns[n][:, None] == np.arange(len(c)) for n, c in of.categories.items()]
        self.counted = np.concatenate([np.ones((len(rows), 1), bool), *levels], 1)
        self.groups = (y[:, -1:] == np.arange(len(of.groups))) | (len(of.groups) == 1)

    def by_group(self, *parts: Floats) -> Products:
        """Return each row's parts side by side, in the line of its group."""
        flat = [part.reshape(len(self.groups), -1) for part in parts]
        return Products(torch.from_numpy(self.groups), torch.from_numpy(np.concatenate(flat, 1)))


class StatisticsSite(SiteHalf):
    @cached_property
    def _of(self) -> Variables:
        return Variables(self.terms.data)

    @cached_property
    def _cells(self) -> Cells:
        return Cells(self._of, by_patient(self.rows.plain, self.terms.data))

    def _private_cells(self, rows: Rows) -> Cells:
        return Cells(self._of, as_their_patients(rows, self.terms.data))

    def summary(self, given: StepInput, memory: Tensors) -> Tensors:
        if self.terms.private:
            return {"summary": self.rows.total("summary", self._bounded_summary)}
        cells = self._cells
        found = {
            "counts": np.array([cells.counted[members].sum(0) for members in cells.groups.T]),
            "no_outcome": np.array([without_outcome(self.rows.plain)]),
            "cells": np.array(unusable_cells(self.rows.plain, sorted(self.terms.data.columns))),
        }
        if self._of.numbers:
            groups = (cells.numbers[members].T for members in cells.groups.T)
            sums = [[moments(each[~np.isnan(each)]) for each in group] for group in groups]
            found["moments"] = split(np.array(sums, object), self.sites)
        return tensors(found)

    def _bounded_summary(self, rows: Rows) -> Products:
        """Return each row's part under DP, with numbers and squares clipped and scaled to ±1."""
        cells = self._private_cells(rows)
        low, high = np.array(list(self._of.numbers.values())).reshape(-1, 2).T
        scaled = (2 * cells.numbers - low - high) / (high - low)
        held = scaled.clip(-1, 1)
        parts = [~np.isnan(held), held, 2 * held**2 - 1, np.abs(scaled) > 1 + 1e-9]
        return cells.by_group(cells.counted, np.nan_to_num(np.stack(parts, 2)))

    def histogram(self, given: StepInput, memory: Tensors) -> Tensors:
        """Count the values in each bin or, without DP, at or below each inner edge."""
        intervals = given.notes["intervals"].numpy()
        if self.terms.private:
            total = self.rows.total("histogram", lambda rows: self._binned(rows, intervals))
            return {"histogram": total}
        cells, edges = self._cells, edges_of(intervals, BINS)[..., 1:-1]
        counts, members = np.zeros(edges.shape), [cells.groups.any(1), *cells.groups.T]
        for group, column in np.ndindex(edges.shape[:2]):
            values = cells.numbers[members[group], column]
            ordered = np.sort(values[~np.isnan(values)])
            counts[group, column] = ordered.searchsorted(edges[group, column], "right")
        return tensors({"histogram": counts})

    def _binned(self, rows: Rows, intervals: Floats) -> Products:
        """Return each row's bins. A value beyond its interval counts in the nearest bin."""
        cells, (low, high) = self._private_cells(rows), intervals.T
        with np.errstate(all="ignore"):
            place = np.floor(NOISY_BINS * (cells.numbers - low) / (high - low))
        return cells.by_group(place.clip(0, NOISY_BINS - 1)[..., None] == np.arange(NOISY_BINS))
