"""The base class of a site's code in a method that trains a network."""

import copy
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from secure_fed.arrays import all_of_kind, as_array, as_tensor
from secure_fed.data.rows import Rows
from secure_fed.learning.extractor import Extractor, Tensors
from secure_fed.learning.heads import ensemble_head
from secure_fed.learning.objective import Objective
from secure_fed.learning.scores import exact
from secure_fed.plan.evaluation import score_table_of
from secure_fed.plan.feature_mean import FEATURE_MEAN
from secure_fed.plan.steps import EVALUATION
from secure_fed.plan.terms import Terms
from secure_fed.privacy.bounding import Products
from secure_fed.runtime.broadcasts import StepInput
from secure_fed.runtime.held_out_site import HeldOutSums, size_tests
from secure_fed.runtime.rows import HELD_OUT_AT_A_TIME, SiteRows
from secure_fed.runtime.site_half import SiteHalf

_tensors = partial(all_of_kind, tensors=True)


class SiteMethod(SiteHalf):
    """The `SiteHalf` of a method that trains a network.

    Attributes:
        extractor: A working copy of the network.
        max_ratio: The study's `aggregation.max_weight_ratio`.
    """

    def __init__(self, terms: Terms, name: str, extractor: Extractor, rows: SiteRows) -> None:
        super().__init__(terms, name, rows)
        self.extractor, self.max_ratio = extractor, terms.aggregation.max_weight_ratio
        # A user's module may keep counters or attributes of its own, which no broadcast resets.
        self._unused = copy.deepcopy(extractor.module) if terms.model.extractor else None
        self._predicted: tuple[tuple[int, bytes], HeldOutSums] | None = None

    def contribute(self, step: str, given: StepInput, memory: Tensors) -> Tensors:
        if self._unused is not None:
            self.extractor.replace(copy.deepcopy(self._unused))
        return super().contribute(step, given, memory)

    def counted(self, predictions: Tensor) -> Tensor:
        """Return a mask of the rows to count. Under DP, it omits those with no finite output."""
        return predictions.isfinite().all(-1) | (not self.terms.private)

    def keep_weight(self, memory: Tensors, fresh: float | None) -> float:
        """Store and return the site's weight: `fresh`, else its last under DP, else 1."""
        if fresh is not None or not self.terms.private or "weight" not in memory:
            memory["weight"] = torch.tensor(1.0 if fresh is None else fresh, dtype=torch.float64)
        return float(memory["weight"])

    def train_supervised(self, given: StepInput) -> Tensor:
        """Train the broadcast model as the release `train`, and return the new head."""
        self.extractor.load(given.model)
        head = self.extractor.trainable(given.model["head"])
        augment = self.terms.training.augment
        self.rows.fit("train", Objective(self.extractor, head, "mixed" if augment else "plain"))
        return head.detach().cpu()

    def feature_mean(self, given: StepInput, memory: Tensors) -> Tensors:
        """Return this site's mean features. They are frozen, so the broadcast is not used."""
        return {FEATURE_MEAN: self.extractor.features(self.rows.plain.x).double().mean(0)}

    def evaluation(self, given: StepInput, memory: Tensors) -> Tensors:
        """Return totals over all held-out rows or, under DP, the task's noised score table."""
        if not self.terms.private:
            return _tensors(self._held_out(given).totals())
        extractor, head = self.extractor, ensemble_head(given.model, self.sites)
        table = score_table_of(self.terms)
        extractor.load(given.model)

        def each_row(rows: Rows) -> Products:
            p = extractor.predictions(rows.x, head)
            left, right = self.terms.task.table_entries(table, exact(p), as_array(rows.y))
            return Products(as_tensor(left) * self.counted(p)[:, None], as_tensor(right))

        return {table.name: self.rows.total(EVALUATION, each_row).reshape(table.shape)}

    def evaluation_size(self, given: StepInput, memory: Tensors) -> Tensors:
        """Return this site's part in the test that enough patients are held out."""
        return _tensors(size_tests(self.terms, self.rows.held_out))

    def evaluation_cells(self, given: StepInput, memory: Tensors) -> Tensors:
        """Return this site's part in the tests of the score table's regions."""
        return _tensors(self._held_out(given).tests())

    def evaluation_table(self, given: StepInput, memory: Tensors) -> Tensors:
        """Return the task's score table, in the cells that passed."""
        return _tensors(self._held_out(given).table(given.notes))

    def evaluation_influence(self, given: StepInput, memory: Tensors) -> Tensors:
        """Return the totals that correct the scores of merged cells, and give their intervals."""
        return _tensors(self._held_out(given).influences(given.notes))

    def _held_out(self, given: StepInput) -> HeldOutSums:
        """Predict the held-out rows, unless the last step over them had the same model."""
        key = given.round, given.model_digest
        if self._predicted is None or self._predicted[0] != key or not given.model_digest:
            rows, head = self.rows.held_out, ensemble_head(given.model, self.sites)
            self.extractor.load(given.model)
            places = torch.split(torch.arange(len(rows)), HELD_OUT_AT_A_TIME)
            pieces = (rows.take(own).x for own in places)
            p = torch.cat([self.extractor.predictions(x, head) for x in pieces])
            self._predicted = key, HeldOutSums(self.terms, self.name, replace(rows, x=p))
        return self._predicted[1]
