"""FedSGD (McMahan et al., 2017): each sum is one gradient, over all rows of all sites.

A site takes no step of its own, so under DP the sites can share the noise.
"""

import math
from dataclasses import replace
from typing import Any

from secure_fed.errors import InputError
from secure_fed.methods import Draft, Field, Method, Release, Step, Summand, Terms
from secure_fed.study.keys.backbones import (
    FIXED,
    FIXED_WIDTHS,
    LINEAR,
    UNET,
    fixed_network,
    has_fixed_length,
)
from secure_fed.tasks import BUILT_IN_TASKS

GRADIENT, MOMENTS = "gradient", "moments"
CENTRE, SCALE = "feature_centre", "feature_scale"

_MOMENTS_SHARE = 0.05  # of the privacy budget


def standardises(terms: Terms) -> bool:
    """Return whether gradients are taken on standardised features (see `columns.py`)."""
    return terms.private and terms.data.kind == "table" and terms.model.name == LINEAR


def _steps(terms: Terms) -> list[Step]:
    if any("running_" in name for name, _ in terms.network.statistics):
        raise InputError(
            "method fedsgd sums gradients alone, so it cannot learn this network's batch "
            "statistics; use layer or group normalisation, or freeze the network"
        )
    shapes = [*(shape for _, shape in terms.network.parameters), terms.head_shape]
    total = Summand(GRADIENT, (sum(map(math.prod, shapes)),), kind="total")
    release = Release(GRADIENT, "the sum of the clipped gradients")
    step = Step(GRADIENT, "the gradients of the rows' losses", [total], releases=[release])
    if not standardises(terms):
        return [step]
    width = (terms.network.width,)
    centre = Field(CENTRE, "the mean of each feature", width, low=-1, high=1)
    scale = Field(SCALE, "the unit of each feature", width, low=1e-4, high=1e4)
    return [_moments(terms), replace(step, fields=[centre, scale])]


def _moments(terms: Terms) -> Step:
    """Declare the sum of moments. A row adds at most 1 for each column, square and count."""
    columns = terms.data.columns.values()
    numbers = sum(not column.categories for column in columns)
    meaning, bound = "each column's mean and spread", math.sqrt(len(columns) + numbers + 1)
    total = Summand(MOMENTS, (terms.network.width + numbers + 1,), kind="total")
    release = Release(MOMENTS, meaning, sensitivity=bound, share=_MOMENTS_SHARE)
    meaning = "the columns' values and squares"
    return Step(MOMENTS, meaning, [total], releases=[release], rounds=(1,))


def _defaults(draft: Draft) -> dict[str, Any]:
    name = draft["model.name"] or (UNET if draft.has_masks else fixed_network(draft))
    is_linear = name in FIXED and not draft["model.extractor"]
    # A head on many features that is fitted closely to the sites does worse on a target.
    is_wide = name in FIXED_WIDTHS or has_fixed_length(draft)
    rounds, rate = (20, 0.08) if is_wide else (40, 0.25 if is_linear else 0.02)
    return ({} if draft["model.extractor"] else {"model.name": name}) | {
        "rounds": rounds,
        "training.learning_rate": rate,
        "training.momentum": 0.6,
        "training.weight_decay": 0.0,
        "training.target_learning_rate": 0.03,
        # At 1, most of a table's gradients are clipped, and the probabilities are too extreme.
        "privacy.clip_norm": 2.0 if draft.is_table else 1.0,
        # A linear model of a table needs little memory, and small batches would cost it time.
        "privacy.physical_batch_size": 512 if is_linear and draft.is_table else 64,
    }


FEDSGD = Method(
    "fedsgd",
    _steps,
    site=f"{__name__}.site:FedSgdSite",
    coordinator=f"{__name__}.coordinator:FedSgdCoordinator",
    title="FedSGD",
    replayed=True,
    defaults=_defaults,
    ignores=lambda draft: [
        "training.epochs",
        "training.optimizer",
        "training.balance_classes",
        "aggregation.max_weight_ratio",
        "aggregation.bits",
    ],
    tasks=BUILT_IN_TASKS,
    supports_shared_noise=True,
    adapts=lambda terms: True,
    image_norm="layer",
)
