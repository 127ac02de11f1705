"""Get at one site's head through sums over groups of sites."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from secure_fed.protocols.fixed_point import Contribution, Layout, Segment
from secure_fed.protocols.pods import Groups, form_groups
from secure_fed.threat_models.deviant import change_sums
from secure_fed.threat_models.federation import federation, one_sum
from secure_fed.threat_models.finding import EXACT, Finding, Trial
from secure_fed.threat_models.lab import Lab
from secure_fed.transport.local import LocalSum

_ROUNDS = 24


def _sums_of(values: Mapping[str, Tensor], groups: Sequence[Collection[str]]) -> list[Tensor]:
    size = len(next(iter(values.values())))
    layout = Layout([Segment(name, (size,), 64.0) for name in "12"], len(values))
    contributions = {}
    for site, own in values.items():
        parts = ((site in group) * own.numpy() for group in groups)
        contributions[site] = Contribution(layout, dict(zip("12", parts, strict=True)))
    total = LocalSum(contributions, "masked", len(values), {}).run()
    return [torch.from_numpy(total.values[name]) for name in "12"]


def group_sums(lab: Lab) -> Iterator[Finding]:
    """Solve group sums for single heads, when nine sites each repeat one update every round."""
    rows = lab.dealt([1] * 9)
    view, sites = one_sum(lab.plan_of(rows, "plain"), rows, lab.initial_model), list(rows)
    heads = {site: view.read_upload(site)["head"].flatten() for site in sites}
    stacked = torch.stack(list(heads.values()))

    def solve(against: str, *, pods: bool) -> Trial:
        equations, sums = [], []
        for round_ in range(1, _ROUNDS + 1):
            order = torch.randperm(len(sites), generator=lab.generator).tolist()
            groups: Sequence[Collection[str]] = [{sites[n] for n in order[s::2]} for s in (0, 1)]
            if pods:
                groups = form_groups(sites, set(sites), lab.study.seed, round_).members
            equations += [[site in group for site in sites] for group in groups]
            sums += _sums_of(heads, groups)
        inverse = torch.from_numpy(np.linalg.pinv(np.array(equations, float), 1e-9))
        errors = (inverse @ torch.stack(sums) - stacked).norm(dim=1) / stacked.norm(dim=1)
        found = float((errors < 0.001).double().mean())
        return Trial(against, found, more={"least_error": float(errors.min())})

    yield Finding(
        "group-sums",
        "curious coordinator",
        f"Solve {_ROUNDS} rounds of group sums for single sites",
        "share of the sites whose head is found to within 0.1%",
        1 / len(sites),
        solve("free groups", pods=False),
        solve("pods", pods=True),
    )


def groups_of_two(lab: Lab) -> Iterator[Finding]:
    """Subtract a colluding site's head from GALA's group sums, among six sites without DP."""
    rows = lab.dealt([8] * 6)
    ally, partner, *others = rows
    pods = ((ally, partner), tuple(others))
    pair = Groups((frozenset(pods[0]), frozenset(pods[1])), pods)

    def found(groups: str, instead: Groups | None = None) -> float:
        plan = lab.plan_of(rows, "masked", method="gala", gala={"groups": groups})
        with federation(plan, rows) as made:
            made.secure_sum(lab.initial_model)
            if instead:
                change_sums(made, lambda planned: replace(planned, groups=instead))
            totals = made.secure_sum(lab.initial_model, "heads").total
        return max(
            max(0.0, 1 - float((total - made.truth[ally][name] - own).norm() / own.norm()))
            for name, total in totals.items()
            for own in (made.truth[site][name] for site in (partner, *others))
            if own.any()
        )

    errors = {groups: found(groups) for groups in ("rows", "sites")}
    yield Finding(
        "groups-of-two",
        "a site with the coordinator",
        "Subtract one site's own head from each of GALA's sums of heads, to leave another site's",
        "share of the attempts that give a site's head to within 1%",
        0.5,
        Trial("a group of two sites", float(found("sites", pair) >= EXACT)),
        Trial(
            "sums over all sites, and pods of three",
            sum(each >= EXACT for each in errors.values()) / len(errors),
            more={"least_error_by_gala.groups": {k: 1 - each for k, each in errors.items()}},
        ),
    )
