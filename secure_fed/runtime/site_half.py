"""The base of a method's half at a site."""

import copy
import hashlib
from functools import partial

import torch
from torch import Generator, Tensor

from secure_fed.data.rows import Rows
from secure_fed.learning.extractor import Extractor, Tensors
from secure_fed.learning.heads import ensemble_head
from secure_fed.learning.machine import seeded
from secure_fed.learning.objective import Objective
from secure_fed.learning.scores import table_entries
from secure_fed.plan.evaluation import score_table_of, summand_of
from secure_fed.plan.feature_mean import FEATURE_MEAN
from secure_fed.plan.steps import EVALUATION
from secure_fed.plan.terms import Terms
from secure_fed.privacy.bounding import Products
from secure_fed.runtime.broadcasts import StepInput
from secure_fed.runtime.rows import SiteRows


class SiteHalf:
    """Subclass it, with a method `name(self, given, memory)` for each declared step.

    Each takes a `StepInput` and returns exactly the step's summands, by name. It reads the rows
    through `self.rows`, and leaves nothing behind but in `memory`, a dictionary of tensors. A
    change to that lasts, across restarts too, only if this site was in the sum that opened.

    `terms` is the study, `options` the method's own section of it, and `name` this site's.
    """

    def __init__(self, terms: Terms, name: str, rows: SiteRows) -> None:
        self.terms, self.options, self.name = terms, terms.options, name
        self.rows, self.sites = rows, len(terms.sites)

    def contribute(self, step: str, given: StepInput, memory: Tensors) -> Tensors:
        """This site's tensors for a step. The runtime calls it."""
        work = partial(getattr(self, step), given, memory)
        return self.rows.run_step(step, given.round, memory, work)


class SiteMethod(SiteHalf):
    """The `SiteHalf` of a method with a network, of which `extractor` is a working copy."""

    def __init__(self, terms: Terms, name: str, extractor: Extractor, rows: SiteRows) -> None:
        super().__init__(terms, name, rows)
        self.extractor, self.max_ratio = extractor, terms.aggregation.max_weight_ratio
        # A user's module may keep counters or attributes of its own, which no broadcast resets.
        self._unused = copy.deepcopy(extractor.module) if terms.model.extractor else None

    def contribute(self, step: str, given: StepInput, memory: Tensors) -> Tensors:
        """This site's tensors for a step. The runtime calls it."""
        if self._unused is not None:
            self.extractor.replace(copy.deepcopy(self._unused))
        return super().contribute(step, given, memory)

    def counted(self, predictions: Tensor) -> Tensor:
        """Which rows a count takes in: under DP, none on which the model failed."""
        return predictions.isfinite().all(1) | (not self.terms.private)

    def keep_weight(self, memory: Tensors, fresh: float | None) -> float:
        """The fresh weight if there is one. Else 1 or, under DP, where they are rare, the last."""
        if fresh is not None or not self.terms.private or "weight" not in memory:
            memory["weight"] = torch.tensor(1.0 if fresh is None else fresh, dtype=torch.float64)
        return float(memory["weight"])

    def train_supervised(self, given: StepInput) -> Tensor:
        """Train the broadcast extractor and head, as the release `train`. Returns the new head."""
        self.extractor.load(given.model)
        head = self.extractor.trainable(given.model["head"])
        augment = self.terms.training.augment
        self.rows.fit("train", Objective(self.extractor, head, "mixed" if augment else "plain"))
        return head.detach().cpu()

    def feature_mean(self, given: StepInput, memory: Tensors) -> Tensors:
        """The step of `plan/feature_mean.py`. Frozen features use nothing of the broadcast."""
        return {FEATURE_MEAN: self.extractor.features(self.rows.plain.x).double().mean(0)}

    def evaluation(self, given: StepInput, memory: Tensors) -> Tensors:
        """The step that ends a round: the task's score table, over the held-out rows."""
        extractor, head = self.extractor, ensemble_head(given.model, self.sites)
        table = score_table_of(self.terms)
        draws = _secret_draws(self.rows.plain) if table.groups > 1 else Generator()
        extractor.load(given.model)

        def each_row(rows: Rows) -> Products:
            p = extractor.probabilities(rows.x, head)
            left, right = table_entries(self.terms.data, table, p, rows, draws)
            return Products(left * self.counted(p)[:, None], right)

        return {table.name: self.rows.total(EVALUATION, each_row).reshape(summand_of(table).shape)}


def _secret_draws(rows: Rows) -> Generator:
    """The random stream that deals a site's held-out rows into groups, which exist only without DP.

    Whoever knew how many rows each site has in each group could solve the groups' totals for each
    site's size and mean. So the seed is a hash of the site's training rows: it is as secret as they
    are, and gives the same groups in every round and after a restart.
    """
    secret = hashlib.sha256(rows.y.cpu().numpy().tobytes() + rows.x[:64].cpu().numpy().tobytes())
    return seeded(int.from_bytes(secret.digest()[:8]), EVALUATION)
