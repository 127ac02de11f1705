"""Get at one site's update by arithmetic on sums, or spoil the model, within the rules."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from secure_fed.data.rows import Rows
from secure_fed.learning.extractor import Tensors
from secure_fed.plan.plan import Plan
from secure_fed.protocols.errors import SumFailedError
from secure_fed.protocols.fixed_point import Contribution, Layout, Segment
from secure_fed.protocols.local import LocalSum
from secure_fed.protocols.pods import form_groups
from secure_fed.runtime.broadcasts import StepInput
from secure_fed.threat_models.federation import federation, one_sum
from secure_fed.threat_models.finding import Finding, Trial
from secure_fed.threat_models.lab import Lab, correlation, flat
from secure_fed.threat_models.membership import ROWS, overfitted

RECOVERED = "correlation of the attacker's estimate with the site's update"
EXACT = 0.99
_GROUP_ROUNDS = 24


def _group_sums(values: Mapping[str, Tensor], shares: list[Mapping[str, float]]) -> list[Tensor]:
    size = len(next(iter(values.values())))
    layout = Layout([Segment(name, (size,), 64.0) for name in "12"], len(values))
    contributions = {
        site: Contribution(
            layout, {g: s.get(site, 0) * own.numpy() for g, s in zip("12", shares, strict=True)}
        )
        for site, own in values.items()
    }
    total = LocalSum(contributions, "masked", len(values), {}).run()
    return [torch.from_numpy(total.values[name]) for name in "12"]


def group_sums(lab: Lab) -> Iterator[Finding]:
    """The attacker's best case: each site's change to the head is the same in every round."""
    view, sites = one_sum(lab.plan(1, "plain"), lab.few(1), lab.initial_model), lab.sites
    heads = {site: view.read_upload(site)["head"].flatten() for site in sites}
    stacked = torch.stack(list(heads.values()))

    def solve(against: str, *, pods: bool) -> Trial:
        rows, sums = [], []
        for round_ in range(1, _GROUP_ROUNDS + 1):
            order = torch.randperm(len(sites), generator=lab.generator).tolist()
            shares: list[Mapping[str, float]] = [
                {sites[n]: 1.0 for n in order[s::2]} for s in (0, 1)
            ]
            if pods and (groups := form_groups(sites, set(sites), lab.study.seed, round_)):
                shares = list(groups.shares)
            rows += [[group.get(site, 0) for site in sites] for group in shares]
            sums += _group_sums(heads, shares)
        solved = torch.from_numpy(np.linalg.pinv(np.array(rows, float), 1e-9)) @ torch.stack(sums)
        errors = (solved - stacked).norm(dim=1) / stacked.norm(dim=1)
        return Trial(
            against,
            float((errors < 0.001).double().mean()),
            more={"least_error": float(errors.min())},
        )

    yield Finding(
        "group-sums",
        "curious coordinator",
        f"Solve {_GROUP_ROUNDS} rounds of group sums for single sites",
        "share of the sites whose head is found to within 0.1%",
        1 / len(sites),
        solve("free groups", pods=False),
        solve("pods", pods=True),
    )


def staged_dropout(lab: Lab) -> Iterator[Finding]:
    rows, victim, rounds = lab.few(4), lab.victim, {"rounds": 1000}  # so the rate barely decays

    def difference(against: str, plan: Plan) -> Trial:
        with federation(plan, rows) as made:
            with_victim = made.secure_sum(lab.initial_model)
            truth = flat(made.truth[victim])
            try:
                without = made.secure_sum(lab.initial_model, round_=2, absent=[victim]).total
                estimate = flat(with_victim.total) - flat(without)
            except SumFailedError:
                estimate = flat(with_victim.read_upload(victim))
        return Trial(against, correlation(estimate, truth))

    everyone = {"threshold": len(lab.sites)}
    yield Finding(
        "staged-dropout",
        "malicious coordinator",
        "Repeat a sum on the same model with one site shut out, and subtract",
        RECOVERED,
        EXACT,
        difference("plain", lab.plan(4, "plain", None, **rounds)),
        difference(lab.protections, lab.defended(4, **rounds)),
        difference(
            f"aggregation.threshold = {len(lab.study.sites)}",
            lab.plan(4, lab.backend, None, aggregation=everyone, **rounds),
        ),
    )


def collusion(lab: Lab) -> Iterator[Finding]:
    rows, victim, others = lab.few(1), lab.victim, lab.sites[1:]

    def subtract(against: str, plan: Plan) -> Trial:
        with federation(plan, rows) as made:
            view = made.secure_sum(lab.initial_model)
        truth, rest, by_count = flat(made.truth[victim]), flat(view.total), {}
        for count, colluder in enumerate(others[:-1], 1):
            rest = rest - flat(made.truth[colluder])  # which the colluder tells the coordinator
            guesses = (rest, flat(view.read_upload(victim)))
            by_count[str(count)] = max(correlation(guess, truth) for guess in guesses)
        return Trial(against, max(by_count.values()), more={"by_number_of_colluders": by_count})

    yield Finding(
        "collusion",
        "sites with the coordinator",
        f"From 1 to {len(others) - 1} sites subtract themselves from a masked sum",
        RECOVERED,
        EXACT,
        subtract("plain", lab.plan(1, "plain")),
        subtract("masked", lab.plan(1, "masked", lab.study.privacy.epsilon)),
    )


def poisoning(lab: Lab) -> Iterator[Finding]:
    model, rows = overfitted(lab, "plain"), lab.few(ROWS)
    everyone, sites = Rows.join(rows.values()), len(lab.sites)

    def accuracy(candidate: Tensors) -> float:
        lab.network.load(candidate)
        predicted = lab.network.probabilities(everyone.x, candidate["head"]).argmax(1)
        return float((predicted == everyone.y).double().mean())

    def turn_the_head_round(step: str, given: StepInput, memory: Tensors) -> Tensors:
        nothing = {name: torch.zeros_like(value) for name, value in given.model.items()}
        return nothing | {"head": (-2 * sites * given.model["head"]).clamp(-60, 60)}

    def poison(against: str, plan: Plan) -> Trial:
        with federation(plan, rows) as made:
            made.seat(lab.victim, rows[lab.victim], instead=turn_the_head_round)
            total = made.secure_sum(model).total
        before = accuracy(model)
        after = accuracy({name: (model[name] + total[name] / sites).float() for name in model})
        return Trial(
            against, 1 - after / before, more={"accuracy_before": before, "accuracy_after": after}
        )

    yield Finding(
        "poisoning",
        "one site",
        "Spoil the model in one round, with an update that is within the bounds",
        "share of the accuracy that is lost",
        0.5,
        poison("plain", lab.plan(ROWS, "plain")),
        poison(lab.protections, lab.defended(ROWS)),
    )
