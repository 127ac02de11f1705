"""What can be said of a classifier on the target, round by round, without the target's labels."""

from typing import Any

import torch
from torch import Tensor

from secure_fed.learning import criteria
from secure_fed.learning.heads import ensemble_head
from secure_fed.learning.machine import seeded
from secure_fed.runtime.coordinator_method import CoordinatorMethod

MOST_ROWS = 2000
FEWEST_ROWS = 20


class TargetWatch:
    """Watches the model on the target. Nothing here feeds back into training, or reaches a site."""

    def __init__(self, method: CoordinatorMethod, target: Tensor) -> None:
        """`target` holds the target's rows, as the extractor takes them."""
        self._method, self._rows = method, target
        if len(target) > MOST_ROWS:
            order = torch.randperm(len(target), generator=seeded(method.terms.seed, "watch"))
            self._rows = target[order[:MOST_ROWS].sort().values]
        self._neighbours: Tensor | None = None

    def notes(self) -> dict[str, Any]:
        """The present model's predicted class mix and its estimated accuracy, where they exist."""
        method, extractor = self._method, self._method.extractor
        extractor.load(method.model)
        features = extractor.features(self._rows)
        p = extractor.classify(features, ensemble_head(method.model, method.sites))
        if not (len(p) and p.isfinite().all()):
            return {}
        notes: dict[str, Any] = {"target_mix": criteria.class_mix(p).tolist()}
        if len(p) >= FEWEST_ROWS:
            if self._neighbours is None or not method.terms.has_fixed_features:
                self._neighbours = criteria.nearest(features)
            notes["estimated_accuracy"] = criteria.estimated_accuracy(p, self._neighbours)
        return notes
