"""Membership inference, and the empirical audit of ε by canaries (Steinke et al., 2023)."""

from collections.abc import Iterator
from functools import cache

import torch
import torch.nn.functional as F
from scipy import optimize, stats
from sklearn.metrics import roc_auc_score, roc_curve
from torch import Tensor

from secure_fed.data.rows import Rows, as_input
from secure_fed.learning.extractor import Tensors
from secure_fed.learning.heads import logits
from secure_fed.privacy.accounting import plan_privacy
from secure_fed.threat_models.federation import federation, one_sum
from secure_fed.threat_models.finding import Finding, Trial
from secure_fed.threat_models.lab import DEFAULT_EPSILON, Lab, flat

ROWS = 40
CANARIES = 200
_OVERFITTING = {"rounds": 10, "training": {"batch_size": 20, "learning_rate": 0.05, "epochs": 10}}


def _trial(against: str, scores: Tensor, inside: Tensor) -> Trial:
    false, true, _ = roc_curve(inside.numpy(), scores.nan_to_num().numpy())
    auc = float(roc_auc_score(inside.numpy(), scores.nan_to_num().numpy()))
    found = {"true_positive_rate_at_5%": float(true[false <= 0.05].max())}
    return Trial(against, auc, more=found, roc=(false.tolist(), true.tolist()))


def _finding(name: str, attempt: str, inside: Tensor, trials: list[Trial]) -> Finding:
    """Count a trial as a success if its AUC is three standard errors above ½."""
    members, others = int(inside.sum()), int((~inside).sum())
    needed = float(0.5 + 3 * ((members + others + 1) / (12 * members * others)) ** 0.5)
    return Finding(name, "curious coordinator", attempt, "AUC", needed, *trials)


def _shares_in(lab: Lab, candidates: Rows, clip: float | None) -> Tensor:
    """Return a matrix that maps an update to how much of each candidate's gradient is in it."""
    network, parameters = lab.network, lab.trainable()
    head = parameters["head"]
    rows = []
    for x, y in zip(as_input(candidates.x), candidates.y, strict=True):
        loss = F.cross_entropy(logits(network.module(x[None]), head), y[None])
        gradients = torch.autograd.grad(loss, list(parameters.values()))
        gradient = flat(dict(zip(parameters, gradients, strict=True)))
        rows.append(-gradient * (min(1, clip / float(gradient.norm() + 1e-12)) if clip else 1))
    matrix = torch.stack(rows)
    gram = matrix @ matrix.T
    ridge = 1e-7 * gram.diag().mean() * torch.eye(len(gram))
    solved: Tensor = torch.linalg.solve(gram + ridge, matrix)
    return solved


def from_sums(lab: Lab) -> Iterator[Finding]:
    members, outsiders = lab.few(ROWS), lab.few(ROWS, lab.outsiders)
    candidates = Rows.join([*members.values(), *outsiders.values()])
    inside = torch.arange(len(candidates)) < sum(map(len, members.values()))
    solvers = cache(lambda clip: _shares_in(lab, candidates, clip))
    trials = []
    for against, plan in lab.arms(ROWS).items():
        total = one_sum(plan, members, lab.initial_model).total
        solver = solvers(plan.privacy.clip_norm if plan.private else None)
        trials.append(_trial(against, solver @ flat(total), inside))
    attempt = f"Tell which of {len(candidates)} known rows went into one sum"
    yield _finding("membership-from-sums", attempt, inside, trials)


@cache
def overfitted(lab: Lab, against: str) -> Tensors:
    """Train for many epochs on few rows, and return the final model."""
    with federation(lab.arms(ROWS, **_OVERFITTING)[against], lab.few(ROWS), checking=True) as made:
        return made.train()


def from_the_final_model(lab: Lab) -> Iterator[Finding]:
    members = Rows.join(lab.few(ROWS).values())
    candidates = Rows.join([members, *lab.few(ROWS, lab.outsiders).values()])
    inside, trials = torch.arange(len(candidates)) < len(members), []
    for against in lab.arms(ROWS):
        model = overfitted(lab, against)
        lab.network.load(model)
        scores = logits(lab.network.features(candidates.x), model["head"]).double()
        losses = F.cross_entropy(scores, candidates.y, reduction="none")
        trials.append(_trial(against, -losses, inside))
    attempt = "Tell members by their low loss under a final model that has overfitted"
    yield _finding("membership-from-the-model", attempt, inside, trials)


def epsilon_lower_bound(right: int, guesses: int, canaries: int, delta: float) -> float:
    """Bound ε from below at 95% confidence: ε-DP caps a guess's chance at e^ε / (1 + e^ε)."""

    def excess(epsilon: float) -> float:
        chance = stats.binom.sf(right - 1, guesses, stats.logistic.cdf(epsilon))
        return float(chance + 2 * canaries * delta - 0.05)

    return float(optimize.brentq(excess, 0, 50)) if excess(0) < 0 else 0.0


def canaries(lab: Lab) -> Iterator[Finding]:
    """Audit ε on the site's own upload, since the claimed ε takes no credit for the secure sum."""
    like, generator = lab.auxiliary.x, lab.generator
    noise = torch.rand(CANARIES, *like.shape[1:], generator=generator)
    x = (noise * 255).byte() if like.dtype == torch.uint8 else noise * 2 - 1
    planted = Rows(x, torch.randint(len(lab.study.data.classes), (CANARIES,), generator=generator))
    inside = torch.rand(CANARIES, generator=generator) < 0.5
    # 200 right guesses can prove no more than about 4, so a larger claim could not be tested.
    plan = lab.plan(CANARIES // 2, "plain", min(lab.epsilon, DEFAULT_EPSILON))
    claimed = plan_privacy(plan, lab.victim).epsilon
    solver = _shares_in(lab, planted, plan.privacy.clip_norm)

    def audit(against: str, *, noise: float) -> Trial:
        with federation(plan, lab.few(1)) as made:
            made.seat(lab.victim, planted.take(inside), noise=noise)
            upload = made.secure_sum(lab.initial_model).read_upload(lab.victim)
        scores = solver @ flat(upload) * (CANARIES // 2) / plan.training.learning_rate
        right = int(((scores > 0.5) == inside).sum())
        bound = epsilon_lower_bound(right, CANARIES, CANARIES, plan.privacy.delta)
        figures = {"claimed_epsilon": claimed, "right_guesses": right, "canaries": CANARIES}
        return Trial(against, bound, more=figures, roc=_trial(against, scores, inside).roc)

    yield Finding(
        "canaries",
        "auditor",
        f"Show that one DP step leaks more than its claimed ε of {claimed:.3g}",
        "lower bound on ε, at 95% confidence",
        claimed,
        audit("DP with its noise turned off", noise=0),
        audit(f"DP at ε = {claimed:.3g}", noise=1),
    )
