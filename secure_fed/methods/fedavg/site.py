"""FedAvg at a site."""

from secure_fed.learning.extractor import Tensors
from secure_fed.learning.weights import row_weights
from secure_fed.methods import SiteMethod, StepInput


class FedAvgSite(SiteMethod):
    def update(self, given: StepInput, memory: Tensors) -> Tensors:
        head = self.train_supervised(given)
        declared = {name: site.rows for name, site in self.terms.sites.items()}
        u = row_weights(declared, self.max_ratio)[self.name]
        return self.extractor.delta(given.model, u) | {"head": u * (head - given.model["head"])}
