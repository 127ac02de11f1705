"""FedAvg at the coordinator."""

from secure_fed.coordinator.methods.base import Method, Round, Stage
from secure_fed.learning.weights import row_weights


class FedAvg(Method):
    def script(self) -> list[Stage]:
        return [self.update]

    def update(self, round_: Round) -> None:
        if total := round_.secure_sum("update"):
            declared = {name: site.rows for name, site in self.settings.sites.items()}
            weights = row_weights(declared, self.settings.aggregation.max_weight_ratio)
            total_weight = sum(weights[site] for site in total.survivors)
            self.add_to_extractor(total, total_weight)
            self.add("head", total.values["head"] / total_weight)
