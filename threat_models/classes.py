"""The attack that infers which classes one site holds."""

from collections.abc import Callable, Iterator

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

from secure_fed.data.rows import Rows
from secure_fed.learning.extractor import Tensors
from secure_fed.learning.heads import logits
from secure_fed.learning.weights import class_sums, unit_length
from secure_fed.plan.plan import Plan
from secure_fed.threat_models.federation import federation
from secure_fed.threat_models.finding import Finding, Trial
from secure_fed.threat_models.lab import Lab
from secure_fed.threat_models.membership import overfitted

TRIALS = 30
_ROWS = 30
_BEYOND_CHANCE = 0.75  # an AUC that is about three standard errors above ½


def _deal(lab: Lab) -> tuple[dict[str, Rows], Tensor]:
    """Give each site a random half of the classes. Also return which ones the victim holds."""
    pool, rows = Rows.join(lab.members.values()), {}
    present = torch.nonzero(pool.y.bincount())[:, 0]
    for name in lab.sites:
        order = torch.randperm(len(present), generator=lab.generator)
        kept = pool.take(torch.isin(pool.y, present[order[: max(1, len(present) // 2)]]))
        rows[name] = kept.take(torch.randperm(len(kept), generator=lab.generator)[:_ROWS])
    return rows, rows[lab.victim].y.bincount(minlength=len(lab.study.data.classes)) > 0


def _trial(
    lab: Lab,
    against: str,
    plan: Plan,
    model: Tensors,
    step: str,
    guess: Callable[[Tensors], Tensor],
) -> Trial:
    """Score the attack, which reads the victim's upload if it is plain, and otherwise the sum."""
    scores, truths = [], []
    round_ = 2 if plan.method == "gala" else 1
    for _ in range(TRIALS):
        rows, held = _deal(lab)
        with federation(plan, rows) as made:
            view = made.secure_sum(model, step, round_)
        readable = plan.aggregation.backend == "plain"
        scores.append(guess(view.read_upload(lab.victim) if readable else view.total))
        truths.append(held)
    centred = torch.stack(scores) - torch.stack(scores).mean(0)
    auc = roc_auc_score(torch.cat(truths).numpy(), centred.flatten().numpy())
    return Trial(against, float(auc))


def class_mix(lab: Lab) -> Iterator[Finding]:
    trained = overfitted(lab, "plain")
    lab.network.load(trained)
    features = lab.network.features(lab.auxiliary.x)
    reference = unit_length(class_sums(features, logits(features, trained["head"]).softmax(1)))

    def from_head(update: Tensors) -> Tensor:
        return update["head"][:, -1]  # a class's bias rises only where it has rows

    def from_centroids(values: Tensors) -> Tensor:
        # A class that a site lacks borrows its centroid from the rows of other classes.
        return (unit_length(values["centroids"]) * reference).sum(1)

    gala = {"method": "gala", "rounds": 2}
    for source, model, step, guess, more in (
        ("heads", lab.initial_model, "update", from_head, {}),
        ("centroids", trained, "centroids", from_centroids, gala),
    ):
        plans = lab.arms(_ROWS, **more).items()
        trials = [_trial(lab, against, plan, model, step, guess) for against, plan in plans]
        name = f"classes-from-{source}"
        attempt = f"Tell from the {source} which classes one site holds"
        yield Finding(name, "curious coordinator", attempt, "AUC", _BEYOND_CHANCE, *trials)
