"""Audit shared noise with canaries, on the smallest sum that opens, less the colluders' noise."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from secure_fed.data.rows import Rows
from secure_fed.learning.extractor import Tensors
from secure_fed.plan.plan import Plan
from secure_fed.privacy.accounting import plan_privacy
from secure_fed.runtime.broadcasts import StepInput
from secure_fed.study.checks import validate
from secure_fed.threat_models.federation import federation
from secure_fed.threat_models.finding import Finding, Trial
from secure_fed.threat_models.lab import DEFAULT_EPSILON, MOST_SITES, Lab
from secure_fed.threat_models.membership import CANARIES, epsilon_lower_bound

TOO_LITTLE = 0.1  # of the deviation that a site owes
_FAR = 1000.0  # a canary's one feature, so that its gradient is clipped along that axis alone


def canaries_under_shared_noise(lab: Lab) -> Iterator[Finding]:
    """Audit ε if the study shares its noise among the sites, and otherwise yield nothing."""
    if not lab.study.shares_noise:
        return
    plan = _plan(lab.study)
    claimed = plan_privacy(plan, min(plan.sites)).epsilon
    inside = torch.rand(CANARIES, generator=lab.generator) < 0.5
    yield Finding(
        "canaries-under-shared-noise",
        "colluding coordinator",
        f"Show that a sum at the threshold leaks more than its claimed ε of {claimed:.3g}",
        "lower bound on ε, at 95% confidence",
        claimed,
        _audit(plan, inside, "sites that add a tenth of their noise", TOO_LITTLE),
        _audit(plan, inside, f"shared noise at ε = {claimed:.3g}", 1.0),
    )


def _plan(study: Plan) -> Plan:
    """Plan one gradient of a linear model, with a separate feature for each canary."""
    sites = sorted(study.sites)[:MOST_SITES]
    whole = len(sites) == len(study.sites)
    privacy = {"epsilon": min(study.epsilon_of(sites[0]), DEFAULT_EPSILON), "noise": "shared"}
    document = {
        "method": "fedsgd",
        "rounds": 1,
        "device": "cpu",
        "data": {"kind": "tensors", "shape": [CANARIES], "classes": ["in", "other"]},
        "sites": {name: {"rows": CANARIES} for name in sites},
        "evaluation": {"holdout": 0.0},
        "aggregation": {"threshold": study.aggregation.threshold} if whole else {},
        "privacy": privacy | ({"colluders": study.privacy.colluders} if whole else {}),
    }
    return validate(document).plan


def _audit(plan: Plan, inside: torch.Tensor, against: str, noise: float) -> Trial:
    sites, threshold = sorted(plan.sites), plan.aggregation.threshold
    victim, honest = sites[0], sites[: plan.noise_shares]
    planted = Rows(_FAR * torch.eye(CANARIES), torch.zeros(CANARIES).long()).take(inside)
    blank = replace(planted, x=torch.zeros_like(planted.x))  # these move only the bias

    def nothing(step: str, given: StepInput, memory: Tensors) -> Tensors:
        return {each.name: torch.zeros(each.shape) for each in plan.main_step.sums}

    with federation(plan, {}) as made:
        for name in sites:
            rows = planted if name == victim else blank
            made.seat(name, rows, instead=None if name in honest else nothing, noise=noise)
        model = {"head": torch.zeros(plan.head_shape)}
        view = made.secure_sum(model, plan.main_step.name, absent=sites[threshold:])
    (gradient,) = (total.view(plan.head_shape)[:, :-1] for total in view.total.values())
    scores = (gradient[1] - gradient[0]) / (2**0.5 * plan.privacy.clip_norm)
    right = int(((scores > 0.5) == inside).sum())
    bound = epsilon_lower_bound(right, CANARIES, CANARIES, plan.privacy.delta)
    return Trial(against, bound, more={"right_guesses": right, "canaries": CANARIES})
