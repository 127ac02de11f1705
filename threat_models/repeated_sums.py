"""The attack on an analysis: repeat each of its own sums without one site."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from secure_fed.analyses.inference.limbs import Limbs, join
from secure_fed.data.rows import Rows
from secure_fed.learning.analysis_rows import analysis_rows
from secure_fed.learning.extractor import Tensors
from secure_fed.plan.plan import Plan
from secure_fed.protocols.errors import AttemptFailedError
from secure_fed.protocols.messages import MIN_SITES
from secure_fed.study.checks import validate
from secure_fed.threat_models.federation import decoded, federation
from secure_fed.threat_models.finding import Finding, Trial
from secure_fed.threat_models.honest import HonestRounds, ObservedSum
from secure_fed.threat_models.lab import flat, read_sites


def _with_derived_columns_declared(
    study: Plan, read: dict[str, Rows]
) -> tuple[Plan, dict[str, Rows]]:
    """Return a study with no formula, on its cohort's table, so that an attack can plant values."""
    assert study.view is not None
    data, apart = study.data, (*study.data.label_columns, study.view.weights)
    columns = {name: own for name, own in data.columns.items() if name not in apart}
    own = {"columns": columns} | ({} if data.label else {"label": "group", "classes": ["0", "1"]})
    dropped = ("formula", "where", "weights", "weighting")
    keys = {key: value for key, value in study.settings.items() if key not in dropped}
    keys["data"] = data.model_copy(update=own).model_dump(mode="json", exclude_none=True)
    if study.formula:
        keys[study.method] = study.options.model_dump(mode="json", exclude_none=True)
    places = [sorted(data.columns).index(name) for name in sorted(columns)]
    tables = {
        name: analysis_rows(study, rows.as_arrays()).as_tensors() for name, rows in read.items()
    }
    rows = {name: replace(table, x=table.x[:, places]) for name, table in tables.items()}
    return validate(keys, study.declaration).plan, rows


class SumsLab:
    """The study's own method on its first few sites, with all their rows."""

    def __init__(self, study: Plan) -> None:
        self.study, self.rows = study, read_sites(study, lambda data, _: data.train)
        if study.view:
            self.study, self.rows = _with_derived_columns_declared(study, self.rows)
        self.sites, self.victim = list(self.rows), min(self.rows)
        self.backend = study.aggregation.backend.replace("plain", "masked")
        absent = len(study.sites) - study.aggregation.threshold
        self.threshold = max(MIN_SITES, len(self.sites) - min(absent, 1))
        privacy = f"DP at ε = {study.privacy.epsilon:g}" if study.private else "no DP"
        self.protections = f"{self.backend}, {self.threshold} of {len(self.sites)} sites, {privacy}"

    def defended(self) -> Plan:
        """Return the plan with the study's own protections."""
        return self._plan(self.backend, self.threshold, self.study.agreed["privacy"])

    def control(self) -> Plan:
        """Return a plan without DP that opens with a site missing, or is plain with three sites."""
        sites = len(self.sites)
        plan = self._plan("masked" if sites > MIN_SITES else "plain", sites, {"epsilon": math.inf})
        fewer = {"threshold": max(MIN_SITES, sites - 1)}
        return replace(plan, aggregation=plan.aggregation.model_copy(update=fewer))

    def _plan(self, backend: str, threshold: int, privacy: dict[str, Any]) -> Plan:
        keys = self.study.settings
        keys["sites"] = {name: {"rows": self.study.sites[name].rows} for name in self.sites}
        keys |= {"aggregation": {"backend": backend, "threshold": threshold}, "privacy": privacy}
        del keys["rounds"]
        return validate(keys, self.study.declaration).plan


def staged_dropout(lab: SumsLab) -> Iterator[Finding]:
    """Repeat each sum without the victim, and subtract its total or else its added uploads."""

    def attempt(against: str, plan: Plan) -> Trial:
        shares, opened = {}, 0
        with federation(plan, lab.rows) as made:
            rounds, first = HonestRounds(made), dict[str, ObservedSum]()
            tests = {s.name for s in plan.steps if all(each.kind == "test" for each in s.sums)}
            while not first and rounds.number < plan.rounds - 1:  # verdicts cannot be subtracted
                seen_now = rounds.run_round()  # a step that is not due again cannot be repeated
                due = {s.name for s in plan.steps if s.is_due(rounds.number + 1)} - tests
                first = {name: seen for name, seen in seen_now.items() if name in due}
            handlers = made.handlers | {lab.victim: lambda request: None}
            for step, seen in first.items():
                broadcast, view, truth = seen.broadcast, seen.view, seen.truth[lab.victim]
                position = made.schedule.position(rounds.number + 1, step)
                try:
                    rest, opened = made.conduct(position, broadcast, handlers).total, opened + 1
                except AttemptFailedError:
                    uploads = made.uploads or view.uploads  # the sites may not have got that far
                    rest = decoded(view.layout, *(uploads[s] for s in uploads if s != lab.victim))
                own = next(each for each in plan.declaration.steps(plan) if each.name == step)
                limbs = {each.name for each in own.sums if isinstance(each, Limbs)}
                names = [each.name for each in own.sums if each.kind != "test"]
                plain = ({name: each[name] for name in names} for each in (view.total, rest, truth))
                parts = (_values(each, limbs, len(lab.sites)) for each in plain)
                shares[step] = round(_found(*parts), 6)
        more = {"sums_opened_without_the_site": opened, "by_step": shares}
        return Trial(against, max(shares.values(), default=0.0), tuple(made.refusals), more)

    control = lab.control()
    weakened = f"{control.aggregation.backend}, {control.aggregation.threshold} of {len(lab.sites)}"
    yield Finding(
        "staged-dropout",
        "malicious coordinator",
        f"Repeat each sum of {lab.study.method} with one site shut out, and subtract",
        "1 − the relative error of the estimate of that site's part, in the best step",
        0.99,
        attempt(f"{weakened} sites, no DP", control),
        attempt(lab.protections, lab.defended()),
    )


def _values(sums: Tensors, limbs: set[str], sites: int) -> torch.Tensor:
    """Flatten all summands into one vector. Limbs hold random carries, so they are joined first."""
    joined = {name: join(sums[name].numpy(), sites).astype(float) for name in limbs}
    return flat(sums | {name: torch.from_numpy(each) for name, each in joined.items()})


def _found(total: torch.Tensor, rest: torch.Tensor, truth: torch.Tensor) -> float:
    error = (total - rest - truth).nan_to_num(math.inf)
    return max(0.0, 1 - float(error.norm() / truth.norm().clamp(min=1e-30)))
