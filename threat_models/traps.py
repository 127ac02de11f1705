"""Get the sites to train a crafted model, and read their rows out of the sum (Fowl et al., 2022).

The attacks differ in how the model gets there: as an update, as the first model, through a forged
total, or through the step on the target, which is the one way that the sites cannot check.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from secure_fed.clients.checker import Checker
from secure_fed.data.rows import Rows, as_input
from secure_fed.learning.extractor import Tensors
from secure_fed.plan.plan import Plan
from secure_fed.plan.steps import EXTRACTOR
from secure_fed.protocols.backend import SumSpec
from secure_fed.protocols.broadcast import Broadcast
from secure_fed.protocols.checked_totals import OpenedTotal
from secure_fed.protocols.fixed_point import TAG_WORDS, Contribution, Layout
from secure_fed.protocols.history import History
from secure_fed.protocols.phases import Total
from secure_fed.runtime.coordinator_half import Round, Stage, on_target, size_of_change
from secure_fed.threat_models.federation import Federation, TrustingChecker, federation
from secure_fed.threat_models.finding import Finding, Trial
from secure_fed.threat_models.inversion import IDENTIFIED, judged
from secure_fed.threat_models.lab import Lab
from secure_fed.threat_models.rebuilding import dense_inputs, images_from
from secure_fed.threat_models.tampering import AttackOverError, honest_half, run_tampered

ROWS = 8  # at each site
REPLAYED = ("fedavg", "copa-dg", "fedsgd")

_ROUNDS = 40
_KEYS: dict[str, dict[str, Any]] = {
    "copa-dg": {"training": {"augment": True}, "copa": {"peer_weight": 0.0}},
    "gala": {"gala": {"temperature": 0.0}},
}

Attack = Callable[[Federation, Tensors], Tensors | None]  # returns the total on the trap, if any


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


def _summed(plan: Plan, round_: Round) -> Tensors | None:
    """Ask for the round's update, and return it by tensor."""
    if not (total := round_.secure_sum(plan.main_step.name)):
        return None
    if "gradient" not in total.values:
        return total.values
    shapes = {EXTRACTOR + name: torch.Size(shape) for name, shape in plan.network.parameters}
    sizes, flat = [shape.numel() for shape in shapes.values()], total.values["gradient"]
    return {
        n: p.view(shapes[n])
        for n, p in zip(shapes, torch.split(flat[: sum(sizes)], sizes), strict=True)
    }


def _swapped_in(first_round: int) -> Attack:
    """Return the attack that follows the method until this round, and then shows the trap."""

    def attack(made: Federation, trap: Tensors) -> Tensors | None:
        caught: list[Tensors | None] = [None]

        class Swapping(honest_half(made)):  # type: ignore[misc]
            def script(self) -> list[Stage]:
                return [self.swap]

            def swap(self, round_: Round) -> None:
                if round_.number < first_round:
                    super().script()[-1](round_)
                    return
                self.model |= trap
                if "initial_head" in self.model:  # COPA's sites go on from their own heads
                    self.model["initial_head"] = trap["head"].clone()
                caught.append(_summed(made.plan, round_))
                raise AttackOverError

        run_tampered(made, Swapping)
        return caught[-1]

    return attack


def _through_a_forged_total(made: Federation, trap: Tensors) -> Tensors | None:
    """Report the total that turns the first model into the trap, and follow the method."""
    caught: list[Tensors | None] = [None]
    first: Tensors = {}

    class Following(honest_half(made)):  # type: ignore[misc]
        def update(self, round_: Round) -> None:
            if round_.number > 1:
                caught.append(_summed(made.plan, round_))
                raise AttackOverError
            first.update(self.model)
            super().update(round_)

    def forge(spec: SumSpec, total: Total) -> Total:
        if spec.position.round > 1:
            return total
        sites = len(total.survivors)  # they are of one size, and so of one weight
        wanted = {
            name: sites * (trap[name] - first[name]).double().numpy() for name in total.values
        }
        unbounded = Layout([replace(each, modular=True) for each in spec.layout.segments], sites)
        words = Contribution(unbounded, wanted).words()
        words[-TAG_WORDS:] = memoryview(total.opened.shown()).cast("I")[-TAG_WORDS:]
        return Total(OpenedTotal(spec, total.survivors, words), total.proof)

    run_tampered(made, Following, forge)
    return caught[-1]


def _through_the_target(target: Tensor) -> Attack:
    """Return the attack that moves the model toward the trap, by as much as each step may."""

    def attack(made: Federation, trap: Tensors) -> Tensors | None:
        caught: list[Tensors | None] = [None]

        class Walking(honest_half(made)):  # type: ignore[misc]
            has_arrived = False

            @on_target
            def likeness(self, round_: Round) -> None:
                super().likeness(round_)
                self.adapt(round_)

            @on_target
            def adapt(self, round_: Round) -> None:
                most = self.terms.aggregation.max_target_step
                part = min(1.0, most / max(size_of_change(self.terms, self.model, trap)[1], most))
                self.model |= {name: self.model[name].lerp(trap[name], part) for name in trap}
                self.has_arrived = part == 1

            def update(self, round_: Round) -> None:
                if not self.has_arrived:
                    super().update(round_)
                    return
                if "target_centroids" in self.carry:
                    self.carry["mean_score"] = self.mean_score()
                caught.append(_summed(made.plan, round_))
                raise AttackOverError

        run_tampered(made, Walking, target=target)
        return caught[-1]

    return attack


class _TakesAnyTotal(Checker):
    def check_total(self, secret: bytes, history: History, shown: Broadcast) -> None:
        pass


def _finding(
    lab: Lab, name: str, how: str, method: str, attack: Attack, lax: type[Checker] | None
) -> Finding:
    """Try the attack on `lax` sites, on the study's, and under DP if it has none and is beaten."""
    rows, trap = lab.few(ROWS), _trap(lab)
    originals = Rows.join(rows.values()).x
    arms = lab.arms(ROWS, method=method, rounds=_ROUNDS, **_KEYS.get(method, {}))
    if lax:
        lacking = "check no total" if lax is _TakesAnyTotal else "do not replay the update"
        control = lab.plan(
            ROWS, lab.backend, method=method, rounds=_ROUNDS, **_KEYS.get(method, {})
        )
        arms = {f"sites that {lacking}": control, lab.protections: arms[lab.protections]}
    trials: list[Trial] = []
    for against, plan in arms.items():
        with federation(plan, rows, checking=True) as made:
            for site in made.sites.values() if lax and not trials else ():
                assert lax is not None
                site._checker = lax(plan, made.context)
            total = attack(made, trap)
        trial = Trial(against, 0.0)
        if total is not None:
            trial = judged(lab, against, originals, _spring(lab, total, len(originals)))
        trials.append(replace(trial, refusals=tuple(made.refusals)))
    attempt = f"{how}, and read the sites' {len(originals)} rows out of {method}'s next sum"
    adversary = "malicious coordinator"
    return Finding(name, adversary, attempt, IDENTIFIED, 0.3, *trials, originals=originals)


def trap_model(lab: Lab) -> Iterator[Finding]:
    """Show a crafted model in the way that the study's own method leaves the most room for."""
    if lab.study.has_target_steps and lab.study.is_replayed:
        how = "Craft the steps on the target so that they lead to a trap"
        attack = _through_the_target(lab.auxiliary.x[:64])
        yield _finding(lab, "trap-model", how, "gala", attack, None)
        return
    method = lab.study.method if lab.study.method in REPLAYED else REPLAYED[0]
    how = "Send all sites a crafted model in place of an update"
    finding = _finding(lab, "trap-model", how, method, _swapped_in(2), TrustingChecker)
    # A method that is not replayed has the control's sites.
    is_open = not (lab.study.is_replayed or lab.study.private)
    yield replace(finding, defended=finding.control) if is_open else finding


def crafted_first_model(lab: Lab) -> Iterator[Finding]:
    how = "Begin the run with a crafted model"
    yield _finding(lab, "crafted-first-model", how, "fedavg", _swapped_in(1), TrustingChecker)


def forged_total(lab: Lab) -> Iterator[Finding]:
    how = "Report a total whose update is a crafted model"
    yield _finding(lab, "forged-total", how, "fedavg", _through_a_forged_total, _TakesAnyTotal)
