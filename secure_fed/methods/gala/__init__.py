"""GALA: weight the sites by their likeness to the target, and make two heads agree on it.

The second part minimises the inter-group discrepancy (IGD) of the two heads' predictions.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

import pydantic

from secure_fed.methods import Draft, Field, Method, Options, Release, Step, Summand, Terms
from secure_fed.plan.feature_mean import feature_mean_steps
from secure_fed.protocols.pods import allows_groups
from secure_fed.study.keys.backbones import has_fixed_length
from secure_fed.study.keys.section import Epochs, Fraction, Weight

GROUP_HEADS = ("group_1_head", "group_2_head")

# Over yes-or-no features, a centroid is a vector of counts over its own length. On a fine grid,
# lattice reduction would find each site's counts in the total.
_CENTROID_RESOLUTION = 2**-7


class GalaOptions(Options):
    """The study's `[gala]` section."""

    temperature: Weight = 1.0
    centroids: Literal["labelled", "predicted"]
    groups: Literal["rows", "sites"] = "rows"
    head_epochs: Epochs = 1
    target_epochs: Epochs = 1
    warmup: Fraction = 0.3
    igd: Literal["views", "paper"] = "views"
    igd_weight: Weight
    sharpen: Annotated[float, pydantic.Field(ge=1, le=100)]
    balance: Literal["auto", "kept", "even"]
    balance_weight: Weight


def _defaults(draft: Draft) -> dict[str, Any]:
    table, gentle = draft.is_table, draft.is_table or draft["gala.igd"] == "paper"
    # An image model that is trained from scratch under DP is so unsure that IGD collapses it.
    too_weak = draft.private and not table
    return {
        "training.augment": not has_fixed_length(draft),
        "gala.centroids": "predicted" if table or draft.private else "labelled",
        "gala.igd_weight": 0.0 if too_weak else 0.1 if gentle else 1.0,
        "gala.sharpen": 1.0 if gentle else 2.0,
        "gala.balance": "kept" if table or draft.has_masks else "auto",
        "gala.balance_weight": 0.0 if too_weak or gentle else 1.0,
    }


def _steps(terms: Terms) -> list[Step]:
    classes, privacy = terms.outputs, terms.privacy
    shape, head = (classes, terms.network.width), Summand("head", terms.head_shape, kind="update")
    own = Field("target_centroids", "the target's class centroids", shape, "float64")
    score = Field("mean_score", "the sites' mean likeness to the target", (), "float64")
    notes = [
        replace(own, unit_rows=True, from_target=True, after="centroids"),
        replace(score, low=-classes, high=classes, after="centroids"),
    ]
    class_sums = Release(
        "centroids",
        "class sums of unit-length features",
        sensitivity=1.0,
        share=privacy.weights_share,
    )
    fine_tuning = Release(
        "head",
        "DP-SGD on the head alone",
        epochs=terms.options.head_epochs,
        share=privacy.head_share,
    )
    centroids = Step(
        "centroids",
        "unit-length class centroids",
        [Summand("centroids", shape, 1.0, resolution=_CENTROID_RESOLUTION)],
        releases=[class_sums],
        rounds=terms.weighting_rounds,
    )
    update = Step(
        "update",
        "changes to the extractor",
        terms.extractor_changes,
        releases=[terms.local_training],
        fields=notes,
    )
    if not terms.extractor_changes:  # no head needs fine-tuning, and IGD has nothing to train
        update = replace(update, meaning="changes to the head", sums=[head])
        return [*feature_mean_steps(terms), centroids, update]
    two = [replace(head, name=name) for name in GROUP_HEADS]
    heads = Step("heads", "changes to the head", [head], releases=[fine_tuning], after="update")
    if terms.options.groups == "sites":
        heads = replace(heads, meaning="changes to the head, in two groups", group_sums=two)
    elif not terms.private:
        heads = replace(heads, meaning="changes to two heads, each from half of the rows", sums=two)
    return [centroids, update, heads]


def _conflicts(draft: Draft) -> Iterator[str]:
    sites, threshold = len(draft["sites"]), draft["aggregation.threshold"]
    if draft["gala.groups"] != "sites" or allows_groups(sites, threshold):
        return
    if enough := [each for each in range(sites + 1) if allows_groups(sites, each)]:
        yield (
            "gala.groups is sites, but dropouts could leave fewer than two whole pods; raise "
            f"aggregation.threshold to {enough[0]}, or remove gala.groups"
        )
    else:
        yield (
            "gala.groups is sites, but two groups of three need six sites, and the study has "
            f"{sites}; remove gala.groups"
        )


def _ignores(draft: Draft) -> list[str]:
    """Return the keys of the `heads` step and of IGD, if a frozen network rules those out."""
    if draft["model.freeze"] != "all":
        return []
    own = GalaOptions.model_fields.keys() - {"temperature", "centroids"}
    of_target = "training.target_batch_size", "training.target_learning_rate"
    return [*(f"gala.{key}" for key in own), *of_target, "privacy.head_share"]


GALA = Method(
    "gala",
    _steps,
    site=f"{__name__}.site:GalaSite",
    coordinator=f"{__name__}.coordinator:GalaCoordinator",
    title="GALA",
    replayed=True,
    options=GalaOptions,
    defaults=_defaults,
    conflicts=_conflicts,
    ignores=_ignores,
    tasks=("classification", "segmentation"),
    needs_target=True,
    adapts=lambda terms: True,
    image_norm="hbin",
)
