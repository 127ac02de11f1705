"""The steps of the four methods whose plans of format 1 stored none.

They are frozen here as those releases ran them, with only what an audit reads: the names and
shapes of what was sent, the rounds, and the releases that ε was spent on.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from secure_fed.plan.evaluation import score_table_of, summand_of
from secure_fed.plan.steps import TARGET_ROWS, Field, Release, Step, Summand
from secure_fed.plan.terms import Terms

# What the steps of the other built-in methods summed. Their plans stored no descriptions.
MEANINGS = {
    "class_sums": "the features and the count of each class",
    "cohort": "counts of rows, and the totals of the model's terms",
    "curves": "the events and the censored rows in each time bin",
    "evaluation": "counts and totals over held-out rows",
    "gradient": "the gradients of the rows' losses",
    "histogram": "histograms of each number",
    "newton": "the gradient and the Hessian of the likelihood",
    "summary": "counts, totals and totals of squares",
}


def earlier_steps(terms: Terms, agreed: Mapping[str, Any]) -> tuple[Step, ...]:
    """Return a method's steps of format 1. Raise `KeyError` if its plans stored their own."""
    own, heads = _METHODS[terms.method]
    model = [Field(each.name, shape=each.shape) for each in terms.model_changes]
    model += [Field(name, from_target=name == "target_head") for name in heads]
    steps = [*own(terms, agreed), *_evaluation(terms)]
    return tuple(replace(step, fields=(*model, *step.fields)) for step in steps)


def _update(terms: Terms, *fields: Field) -> Step:
    train = Release("train", epochs=terms.training.epochs)
    meaning = "changes to the extractor and the head"
    return Step("update", meaning, terms.model_changes, releases=[train], fields=fields)


def _weighting_rounds(terms: Terms) -> tuple[int, ...]:
    every, times = range(1, terms.rounds + 1), terms.privacy.refreshes
    spaced = {1 + math.ceil(k * terms.rounds / (times + 1)) for k in range(1, times + 1)}
    is_each = not terms.private or terms.shared_target_rows
    return tuple(round_ for round_ in every if is_each or round_ in spaced)


def _only_update(terms: Terms, _: object) -> list[Step]:
    return [_update(terms)]


def _copa(terms: Terms, _: object) -> list[Step]:
    meaning = "how often each site's new model agrees with confident predictions"
    count = Release("agreement", sensitivity=1.0, share=terms.privacy.weights_share)
    sums, total = [Summand("agreement", (1,))], Field("agreement_total")
    agreement = Step("agreement", meaning, sums, releases=[count], rounds=_weighting_rounds(terms))
    if not terms.shared_target_rows:
        return [agreement, _update(terms, total)]
    rows, labels = (Field(name, from_target=True) for name in (TARGET_ROWS, "pseudo_labels"))
    scores = Step(
        "scores",
        "predictions on the shared target",
        [Summand("scores", (terms.shared_target_rows, terms.outputs))],
        releases=[Release("scores", sensitivity=0.0)],
        fields=[rows],
    )
    free = [Release("agreement", sensitivity=0.0)]
    agreement = replace(agreement, releases=free, fields=[rows, labels])
    return [scores, agreement, _update(terms, rows, labels, total)]


def _gala(terms: Terms, agreed: Mapping[str, Any]) -> list[Step]:
    head, privacy = terms.model_changes[-1], terms.privacy
    centroids = Step(
        "centroids",
        "unit-length class centroids",
        [Summand("centroids", (terms.outputs, terms.network.width))],
        releases=[Release("centroids", sensitivity=1.0, share=privacy.weights_share)],
        rounds=_weighting_rounds(terms),
    )
    update = _update(terms, Field("target_centroids", from_target=True), Field("mean_score"))
    if not terms.extractor_changes:
        return [centroids, replace(update, meaning="changes to the head")]
    heads = Step(
        "heads",
        "changes to the head, in two groups",
        [head],
        releases=[Release("head", epochs=agreed["gala"]["head_epochs"], share=privacy.head_share)],
        group_sums=[replace(head, name=f"group_{number}_head") for number in (1, 2)],
    )
    update = replace(update, meaning="changes to the extractor", sums=terms.extractor_changes)
    return [centroids, update, heads]


def _evaluation(terms: Terms) -> list[Step]:
    if terms.evaluation.holdout == 0:
        return []
    data, table = terms.data, score_table_of(terms)
    tables, sensitivity = [_in_groups(terms, summand_of(table))], table.sensitivity
    has_cuts = data.prevalence or data.patient or terms.evaluation.threshold
    if (data.task, terms.outputs) == ("classification", 2) and not has_cuts:
        histogram = Summand("score_histogram", (2, 5 if terms.private else 100))
        tables, sensitivity = [Summand("confusion", (2, 2)), histogram], math.sqrt(2)
    release = Release("evaluation", sensitivity=sensitivity, share=terms.privacy.evaluation_share)
    rounds = (terms.rounds,) if terms.private else None
    return [Step("evaluation", table.meaning, tables, releases=[release], rounds=rounds)]


def _in_groups(terms: Terms, table: Summand) -> Summand:
    """Add the axis of random groups, from whose spread the intervals came."""
    are_plain_counts = terms.task.counts_each_row_once and not terms.data.patient
    held_out = sum(site.rows for site in terms.sites.values()) * terms.evaluation.holdout
    groups = min(20, int(held_out / 10), 2**17 // table.size)
    if terms.private or are_plain_counts or groups < 3:
        return table
    return replace(table, shape=(groups, *table.shape))


# Each method's steps, and the heads that it broadcast beside the sites' mean.
_METHODS = {
    "copa": (_copa, ("initial_head", "target_head")),
    "copa-dg": (_only_update, ("initial_head",)),
    "gala": (_gala, ()),
    "fedavg": (_only_update, ()),
}
