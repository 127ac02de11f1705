"""FedAvg at a site."""

from secure_fed.briefing import Briefing
from secure_fed.clients.methods.base import SiteMethod
from secure_fed.learning.extractor import Tensors
from secure_fed.learning.weights import row_weights


class FedAvg(SiteMethod):
    def update(self, briefing: Briefing, memory: Tensors) -> Tensors:
        head = self.train_supervised(briefing)
        declared = {name: site.rows for name, site in self.settings.sites.items()}
        u = row_weights(declared, self.max_ratio)[self.name]
        return self.extractor.delta(briefing.model, u) | {
            "head": u * (head - briefing.model["head"])
        }
