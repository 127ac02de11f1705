"""A nearest-centroid classifier on fixed features, which needs only one sum."""

from collections.abc import Iterator
from typing import Any

from secure_fed.methods import Draft, Method, Release, Step, Summand, Terms
from secure_fed.study.keys.backbones import LINEAR, fixed_network

CLASS_SUMS = "class_sums"


def is_plain_table(terms: Terms) -> bool:
    """Return whether the features are a table's own values, whose length matters too."""
    return terms.data.kind == "table" and terms.model.name == LINEAR


def weights_in_row(terms: Terms) -> tuple[float, float]:
    """Return the norms given to a row's features and to its count. Their joint norm is 1."""
    count = 0.5 if is_plain_table(terms) else 0.2
    return (1 - count**2) ** 0.5, count


def _steps(terms: Terms) -> list[Step]:
    meaning = "the features and the count of each class"
    total = Summand(CLASS_SUMS, terms.head_shape, kind="total")
    release = Release(CLASS_SUMS, "class sums of features, with their counts", sensitivity=1.0)
    return [Step(CLASS_SUMS, meaning, [total], releases=[release])]


def _defaults(draft: Draft) -> dict[str, Any]:
    network = {"model.freeze": "all"} if draft["model.extractor"] else {}
    return {"rounds": 1} | (network or {"model.name": draft["model.name"] or fixed_network(draft)})


def _conflicts(draft: Draft) -> Iterator[str]:
    if draft["model.freeze"] != "all":
        yield (
            f"method centroids trains no network, and {draft['model.name']} is not frozen; remove "
            "model.name, or name a pretrained network and set model.freeze to all"
        )


CENTROIDS = Method(
    "centroids",
    _steps,
    site=f"{__name__}.site:CentroidsSite",
    coordinator=f"{__name__}.coordinator:CentroidsCoordinator",
    title="Centroids",
    replayed=True,
    defaults=_defaults,
    conflicts=_conflicts,
    ignores=lambda draft: [
        "training",
        "privacy.clip_norm",
        "aggregation.max_weight_ratio",
        "aggregation.bits",
    ],
    can_continue=False,
    supports_shared_noise=True,
    adapts=lambda terms: True,
)
