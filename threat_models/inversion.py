"""Rebuild training rows: from gradients, and with a trap (Fowl et al., 2022)."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from secure_fed.data.rows import Rows, as_input
from secure_fed.learning.extractor import Tensors
from secure_fed.learning.heads import logits
from secure_fed.plan.steps import EXTRACTOR
from secure_fed.threat_models.federation import one_sum
from secure_fed.threat_models.finding import Finding, Trial
from secure_fed.threat_models.lab import Lab
from secure_fed.threat_models.rebuilding import dense_inputs, images_from, unmix

STEPS = 400
_IDENTIFIED = "share of the rows that their rebuilt copy singles out, among all sites' rows"
_TRAPPED_ROWS = 8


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


def _judged(lab: Lab, against: str, originals: Tensor, guesses: Tensor) -> Trial:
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
        return _judged(lab, against, originals, _invert(lab, update, len(originals)))

    def finding(name: str, attempt: str, trials: list[Trial], shown: Tensor | None) -> Finding:
        adversary = "curious coordinator"
        return Finding(name, adversary, attempt, _IDENTIFIED, 0.5, *trials, originals=shown)

    trials = [invert(against, view.read_upload(victim), own) for against, view in views.items()]
    attempt = "Rebuild a site's one row from its upload"
    yield finding("inversion-of-one-update", attempt, trials, own)

    if not lab.study.private:
        views[lab.dp_setting] = one_sum(lab.plan(1, lab.backend, lab.epsilon), rows, model)
    trials = [invert(against, view.total, everyone) for against, view in views.items()]
    attempt = "Rebuild the rows from the sum, when each site has one"
    yield finding("inversion-of-the-sum", attempt, trials, everyone)
    yield finding("inversion-with-dp", f"{attempt}, under DP", [trials[0], trials[-1]], None)


def _trap(lab: Lab) -> Tensors:
    """Craft a model whose dense units fire above rising thresholds of one input projection.

    Two neighbours then differ by the gradient of just the rows between their thresholds.
    """
    model = dict(lab.initial_model)
    lab.network.load(model)
    width, inputs = model[f"{EXTRACTOR}dense.weight"].shape
    direction = torch.randn(inputs, generator=lab.generator)
    with torch.no_grad():
        projected = dense_inputs(lab, as_input(lab.auxiliary.x)) @ direction
    scale = 1e-3 / projected.std().clamp(min=1e-6)
    weight = (scale * direction).repeat(width, 1)
    bias = -scale * torch.cat([torch.zeros(2), projected.quantile(torch.linspace(0, 1, width - 2))])
    # Two huge units hold the layer norm's mean at zero and its spread still, which disables it.
    weight[0], weight[1] = -weight[2:].sum(0), 0
    bias[0], bias[1] = 30 - bias[2:].sum(), -30
    gain = torch.full((width,), 30 * (2 / width) ** 0.5)
    gain[:2] = 0
    head = torch.zeros_like(model["head"])
    head[:, 2:-1] = torch.linspace(-1, 1.5, len(head))[:, None]
    parts = {"dense.weight": weight, "dense.bias": bias, "norm.weight": gain}
    return model | {EXTRACTOR + name: value for name, value in parts.items()} | {"head": head}


def _spring(lab: Lab, total: Tensors, count: int) -> Tensor:
    weight, bias = (
        total[f"{EXTRACTOR}dense.{part}"][2:].diff(dim=0) for part in ("weight", "bias")
    )
    fullest = bias.abs().topk(min(count, len(bias))).indices
    caught = (weight[fullest] / bias[fullest, None]).nan_to_num(0, 0, 0).float()
    if lab.study.data.kind == "table":
        return caught.clamp(-1, 1)
    return images_from(lab, caught)


def trap_model(lab: Lab) -> Iterator[Finding]:
    rows, trap = lab.few(_TRAPPED_ROWS), _trap(lab)
    originals = Rows.join(rows.values()).x
    trials = []
    for against, plan in lab.arms(_TRAPPED_ROWS).items():
        guesses = _spring(lab, one_sum(plan, rows, trap).total, len(originals))
        trials.append(_judged(lab, against, originals, guesses))
    attempt = (
        f"Send all sites one crafted model, and read their {len(originals)} rows out of the sum"
    )
    yield Finding(
        "trap-model",
        "malicious coordinator",
        attempt,
        _IDENTIFIED,
        0.3,
        *trials,
        originals=originals,
    )
