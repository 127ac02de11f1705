"""COPA (Wu and Gong, 2021): each site trains one extractor against all sites' frozen heads."""

import math
from collections.abc import Iterator
from dataclasses import replace

from secure_fed.methods import Draft, Field, Method, Options, Release, Step, Summand, Terms
from secure_fed.plan.feature_mean import feature_mean_steps
from secure_fed.plan.steps import TARGET_ROWS
from secure_fed.study.keys.section import Epochs, Fraction, Weight
from secure_fed.tasks import BUILT_IN_TASKS

_FEWEST_LEVELS, _MOST_LEVELS = 16, 128  # of the grid of agreement rates, from 0 to 1


class CopaOptions(Options):
    """The study's `[copa]` section."""

    confidence: Fraction = 0.95
    peer_weight: Weight = 1.0
    target_epochs: Epochs = 1


def _update(terms: Terms, *fields: Field) -> Step:
    return Step(
        "update",
        "changes to the extractor and the head",
        terms.model_changes,
        releases=[terms.local_training],
        fields=fields,
        kept=["head"],
    )


def agreement_resolution(terms: Terms) -> float:
    """Return the step to which every site rounds its rate of agreement.

    On a fine grid, a total of rates with different denominators has only one solution. This grid
    has at most half as many levels as the smallest site has rows, unless that is under 16. So a
    site's rate can fall on any level, and every split of a total among the sites is possible.
    """
    rows = terms.shared_target_rows or min(map(terms.training_rows, terms.sites))
    _, exponent = math.frexp(min(max(rows / 2, _FEWEST_LEVELS), _MOST_LEVELS))
    return 2.0 ** (1 - exponent)


def _steps_with_target(terms: Terms) -> list[Step]:
    agreement = Step(
        "agreement",
        "how often each site's new model agrees with confident predictions",
        [Summand("agreement", (1,), 1.0, resolution=agreement_resolution(terms))],
        rounds=terms.weighting_rounds,
    )
    meaning, sites = "the sum of the sites' agreements", len(terms.sites)
    total = Field("agreement_total", meaning, (1,), "float64", low=0, high=sites, after="agreement")
    if not terms.shared_target_rows:
        share = terms.privacy.weights_share
        count = Release("agreement", "the count of agreements", sensitivity=1.0, share=share)
        return [replace(agreement, releases=[count]), _update(terms, total)]
    rows, labels = _shared_target(terms)
    scores = Step(
        "scores",
        "predictions on the shared target",
        [Summand("scores", (terms.shared_target_rows, terms.outputs), 1.0)],
        releases=[_on_shared_target("scores")],
        fields=[rows],
    )
    agreement = replace(
        agreement, releases=[_on_shared_target("agreement")], fields=[rows, labels], after="scores"
    )
    return [scores, agreement, _update(terms, rows, labels, total)]


def _on_shared_target(name: str) -> Release:
    return Release(
        name, f"{name} on the public target, from the noised model alone", sensitivity=0.0
    )


def _shared_target(terms: Terms) -> tuple[Field, Field]:
    data, count = terms.data, terms.shared_target_rows
    labels = Field("pseudo_labels", "predictions for them", (count,), "int64", after="scores")
    rows = Field(TARGET_ROWS, "the target's own rows", (count, *data.input_shape), part="target")
    rows, labels = (replace(f, from_target=True, by_target_row=True) for f in (rows, labels))
    return (
        replace(rows, dtype="uint8" if data.kind == "images" else "float32"),
        replace(labels, low=-1, high=terms.outputs - 1),
    )


def _initial_head(terms: Terms) -> Field:
    return Field("initial_head", "where every site's head began", terms.head_shape)


def _heads_with_target(terms: Terms) -> list[Field]:
    meaning, shape = "a head trained on the target", terms.head_shape
    of_target = Field("target_head", meaning, shape, optional=True, from_target=True)
    return [_initial_head(terms), *([] if terms.has_fixed_features else [of_target])]


def _of_target_step(draft: Draft) -> list[str]:
    """Return the keys of the step on the target, if a wholly frozen network rules it out."""
    keys = ["copa.target_epochs", "training.target_batch_size", "training.target_learning_rate"]
    return keys if draft["model.freeze"] == "all" else []


def _conflicts(draft: Draft) -> Iterator[str]:
    if not draft["training.augment"]:
        yield "training.augment is false, but COPA's peer heads need strong views; remove it"


COPA_DG = Method(
    "copa-dg",
    lambda terms: [_update(terms)],
    site=f"{__name__}.site:CopaSite",
    coordinator=f"{__name__}.coordinator:CopaDgCoordinator",
    title="COPA without a target",
    replayed=True,
    options=CopaOptions,
    section="copa",
    defaults=lambda draft: {"training.augment": True},
    conflicts=_conflicts,
    ignores=lambda draft: ["copa.confidence", "copa.target_epochs"],
    model_fields=lambda terms: [_initial_head(terms)],
    tasks=BUILT_IN_TASKS,
    image_norm="hbin",
)
COPA = replace(
    COPA_DG,
    name="copa",
    steps=lambda terms: [*feature_mean_steps(terms), *_steps_with_target(terms)],
    coordinator=f"{__name__}.coordinator:CopaCoordinator",
    title="COPA",
    ignores=lambda draft: ["privacy.head_share", *_of_target_step(draft)],
    model_fields=_heads_with_target,
    tasks=("classification", "segmentation"),  # its weights and target step need pseudo-labels
    needs_target=True,
    adapts=lambda terms: True,
    may_share_target=True,
)
