"""FedSGD (McMahan et al., 2017): each sum is one gradient, over all rows of all sites.

A site takes no step of its own, so under DP the sites can share the noise.
"""

import math
from typing import Any

from secure_fed.errors import InputError
from secure_fed.methods import Draft, Method, Release, Step, Summand, Terms
from secure_fed.plan.tasks import TASKS
from secure_fed.schema.backbones import FIXED, FIXED_WIDTHS, fixed_network

GRADIENT = "gradient"


def _steps(terms: Terms) -> list[Step]:
    if any("running_" in name for name, _ in terms.network.statistics):
        raise InputError(
            "method fedsgd sums gradients alone, so it cannot learn this network's batch "
            "statistics; use layer or group normalisation, or freeze the network"
        )
    shapes = [*(shape for _, shape in terms.network.parameters), terms.head_shape]
    total = Summand(GRADIENT, (sum(map(math.prod, shapes)),), kind="total")
    release = Release(GRADIENT, "the sum of the clipped gradients")
    return [Step(GRADIENT, "the gradients of the rows' losses", [total], releases=[release])]


def _defaults(draft: Draft) -> dict[str, Any]:
    name = draft["model.name"] or fixed_network(draft)
    is_linear = name in FIXED and not draft["model.extractor"]
    # A head on many features that is fitted closely to the sites does worse on a target.
    rounds, rate = (20, 0.08) if name in FIXED_WIDTHS else (40, 0.25 if is_linear else 0.02)
    return ({} if draft["model.extractor"] else {"model.name": name}) | {
        "rounds": rounds,
        "training.learning_rate": rate,
        "training.momentum": 0.6,
        "training.weight_decay": 0.0,
        "training.target_learning_rate": 0.03,
        # At 1, most of a table's gradients are clipped, and the probabilities are too extreme.
        "privacy.clip_norm": 2.0 if draft.is_table else 1.0,
    }


FEDSGD = Method(
    "fedsgd",
    _steps,
    site=f"{__name__}.site:FedSgdSite",
    coordinator=f"{__name__}.coordinator:FedSgdCoordinator",
    title="FedSGD",
    defaults=_defaults,
    ignores=lambda draft: ["training.epochs", "aggregation.max_weight_ratio", "aggregation.bits"],
    tasks=tuple(TASKS),
    supports_shared_noise=True,
    adapts=lambda terms: True,
    image_norm="layer",
)
