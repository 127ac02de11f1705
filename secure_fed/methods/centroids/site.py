"""Centroids at a site."""

import math

import torch.nn.functional as F

from secure_fed.data.rows import Rows
from secure_fed.learning.extractor import Tensors
from secure_fed.methods import SiteMethod, StepInput
from secure_fed.methods.centroids import CLASS_SUMS, is_plain_table, weights_in_row
from secure_fed.privacy.bounding import Products
from secure_fed.scores.classes import one_hot


class CentroidsSite(SiteMethod):
    def class_sums(self, given: StepInput, memory: Tensors) -> Tensors:
        """Sum the features by class. The broadcast is unused, so it cannot single out a row."""
        terms = self.terms
        of_features, of_count = weights_in_row(terms)

        def each_row(rows: Rows) -> Products:
            x = self.extractor.features(rows.x).double()
            x = x / math.sqrt(len(terms.data.columns)) if is_plain_table(terms) else F.normalize(x)
            classes = one_hot(rows.y.cpu(), terms.outputs)
            return Products(classes, F.pad(of_features * x, (0, 1), value=of_count))

        return {CLASS_SUMS: self.rows.total(CLASS_SUMS, each_row)}
