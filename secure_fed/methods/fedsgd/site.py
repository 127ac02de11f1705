"""FedSGD at a site."""

from dataclasses import dataclass, field

from torch import Generator, Tensor

from secure_fed.learning.extractor import Tensors
from secure_fed.learning.objective import RowLoss
from secure_fed.methods import Objective, SiteMethod, StepInput
from secure_fed.methods.fedsgd import CENTRE, GRADIENT, MOMENTS, SCALE, standardises
from secure_fed.methods.fedsgd.columns import SHRINKAGE, Moments, Standardisation


@dataclass(frozen=True)
class _StandardisedObjective(Objective):
    """The loss of a head on standardised rows."""

    standard: Standardisation = field(kw_only=True)

    def views_of(self, x: Tensor, generator: Generator) -> list[Tensor]:
        return [self.standard.features(view) for view in super().views_of(x, generator)]

    def loss(
        self, of_task: RowLoss, own_logits: Tensor, last_features: Tensor, y: Tensor
    ) -> Tensor:
        return SHRINKAGE * super().loss(of_task, own_logits, last_features, y)


class FedSgdSite(SiteMethod):
    def moments(self, given: StepInput, memory: Tensors) -> Tensors:
        """Return the sum from which the coordinator standardises a table's columns."""
        moments = Moments(self.terms.data)
        return {MOMENTS: self.rows.total(MOMENTS, lambda rows: moments.of_rows(rows.x))}

    def gradient(self, given: StepInput, memory: Tensors) -> Tensors:
        """Sum the rows' gradients. DP clips them last, so no broadcast can break the bound."""
        extractor, head = self.extractor, given.model["head"]
        extractor.load(given.model)
        augment = self.terms.training.augment
        objective = Objective(extractor, extractor.trainable(head), "mixed" if augment else "plain")
        if standardises(self.terms):
            standard = Standardisation(given.notes[CENTRE], given.notes[SCALE])
            head = extractor.trainable(standard.standard_head(head))
            objective = _StandardisedObjective(extractor, head, objective.views, standard=standard)
        return {GRADIENT: self.rows.gradient(GRADIENT, objective)}
