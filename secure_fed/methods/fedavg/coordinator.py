"""FedAvg at the coordinator."""

from secure_fed.learning.weights import row_weights
from secure_fed.methods import CoordinatorMethod, Round
from secure_fed.runtime.coordinator_half import Stage


class FedAvgCoordinator(CoordinatorMethod):
    def script(self) -> list[Stage]:
        return [self.update]

    def update(self, round_: Round) -> None:
        if total := round_.secure_sum("update"):
            declared = {name: site.rows for name, site in self.terms.sites.items()}
            weights = row_weights(declared, self.terms.aggregation.max_weight_ratio)
            total_weight = sum(weights[site] for site in total.survivors)
            self.add_to_extractor(total, total_weight)
            self.add("head", total.values["head"] / total_weight)
