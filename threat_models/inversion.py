"""Rebuild training rows from their gradients."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from secure_fed.data.rows import Rows, as_input
from secure_fed.learning.extractor import Tensors
from secure_fed.learning.heads import logits
from secure_fed.threat_models.federation import one_sum
from secure_fed.threat_models.finding import Finding, Trial
from secure_fed.threat_models.lab import Lab
from secure_fed.threat_models.rebuilding import images_from, unmix

STEPS = 400
IDENTIFIED = "share of the rows that their rebuilt copy singles out, among all sites' rows"


def _search(lab: Lab, count: int, mismatch: Callable[[Tensor], Tensor]) -> Tensor:
    """Find inputs that minimise `mismatch`, starting from the mean of the attacker's own rows."""
    mean = as_input(lab.auxiliary.x).mean(0)
    x = (mean + 0.1 * torch.randn(count, *mean.shape, generator=lab.generator)).requires_grad_()
    optimiser = torch.optim.Adam([x], 0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
    for _ in range(STEPS):
        (x.grad,) = torch.autograd.grad(mismatch(x), x)
        optimiser.step()
        schedule.step()
        x.data.clamp_(-1, 1)
    return x.detach()


def _invert(lab: Lab, update: Tensors, count: int) -> Tensor:
    """Rebuild images from their features, or a table's rows by matching the gradient."""
    if lab.study.data.kind == "images":
        return images_from(lab, unmix(lab, update, count))
    network, parameters = lab.network, lab.trainable()
    head = parameters["head"]
    seen = -torch.cat([update[name].flatten() for name in parameters]).float()
    # A row raises its own class's bias by 1 - p, and lowers each other's by p.
    usual = network.probabilities(lab.auxiliary.x, head).mean(0)
    counts, labels = update["head"][:, -1] / 0.1 + count * usual, []
    for _ in range(count):
        labels.append(int(counts.argmax()))
        counts[labels[-1]] -= 1

    def mismatch(x: Tensor) -> Tensor:
        loss = F.cross_entropy(logits(network.module(x), head), torch.tensor(labels))
        gradients = torch.autograd.grad(loss, list(parameters.values()), create_graph=True)
        return 1 - F.cosine_similarity(torch.cat([g.flatten() for g in gradients]), seen, dim=0)

    return _search(lab, count, mismatch)


def judged(lab: Lab, against: str, originals: Tensor, guesses: Tensor) -> Trial:
    share, best = lab.identified(originals, guesses)
    return Trial(against, share, rebuilt=best)


def gradient_inversion(lab: Lab) -> Iterator[Finding]:
    """Rebuild rows from one site's upload and from the sum, when each site has a single row."""
    rows, model, victim = lab.few(1), lab.initial_model, lab.victim
    plain = one_sum(lab.plan(1, "plain"), rows, model)
    defended = one_sum(lab.defended(1), rows, model)
    own, everyone = rows[victim].x, Rows.join(rows.values()).x
    views = {"plain": plain, lab.protections: defended}

    def invert(against: str, update: Tensors, originals: Tensor) -> Trial:
        return judged(lab, against, originals, _invert(lab, update, len(originals)))

    def finding(name: str, attempt: str, trials: list[Trial], shown: Tensor | None) -> Finding:
        adversary = "curious coordinator"
        return Finding(name, adversary, attempt, IDENTIFIED, 0.5, *trials, originals=shown)

    trials = [invert(against, view.read_upload(victim), own) for against, view in views.items()]
    attempt = "Rebuild a site's one row from its upload"
    yield finding("inversion-of-one-update", attempt, trials, own)

    if not lab.study.private:
        views[lab.dp_setting] = one_sum(lab.plan(1, lab.backend, lab.epsilon), rows, model)
    trials = [invert(against, view.total, everyone) for against, view in views.items()]
    attempt = "Rebuild the rows from the sum, when each site has one"
    yield finding("inversion-of-the-sum", attempt, trials, everyone)
    yield finding("inversion-with-dp", f"{attempt}, under DP", [trials[0], trials[-1]], None)
