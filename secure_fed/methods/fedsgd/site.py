"""FedSGD at a site."""

from secure_fed.learning.extractor import Tensors
from secure_fed.methods import Objective, SiteMethod, StepInput
from secure_fed.methods.fedsgd import GRADIENT


class FedSgdSite(SiteMethod):
    def gradient(self, given: StepInput, memory: Tensors) -> Tensors:
        self.extractor.load(given.model)
        head = self.extractor.trainable(given.model["head"])
        objective = Objective(
            self.extractor, head, "mixed" if self.terms.training.augment else "plain"
        )
        return {GRADIENT: self.rows.gradient(GRADIENT, objective)}
