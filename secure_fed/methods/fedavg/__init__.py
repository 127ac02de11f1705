"""FedAvg (McMahan et al., 2017): the mean of the sites' models, weighted by their declared rows."""

from secure_fed.methods import Method, Step, Terms
from secure_fed.tasks import TASKS


def _steps(terms: Terms) -> list[Step]:
    meaning = "changes to the extractor and the head"
    return [Step("update", meaning, terms.model_changes, releases=[terms.local_training])]


FEDAVG = Method(
    "fedavg",
    _steps,
    site=f"{__name__}.site:FedAvgSite",
    coordinator=f"{__name__}.coordinator:FedAvgCoordinator",
    title="FedAvg",
    replayed=True,
    tasks=TASKS,  # this includes any task that is registered later
)
