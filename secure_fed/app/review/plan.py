"""`secure-fed plan`: all that will leave each party. It reads the study, and no data."""

import math
import textwrap
from collections.abc import Iterator
from typing import Any

from secure_fed.app.review.wording import columns_used, start_of
from secure_fed.clients.gate import sendable
from secure_fed.plan.grid import updates_of
from secure_fed.plan.plan import Plan
from secure_fed.plan.steps import Step
from secure_fed.privacy.preflight import privacy_plan, warnings_with_noise
from secure_fed.protocols.messages import COORDINATOR, Receipt
from secure_fed.protocols.pods import smallest_pod

FORMAT = 1

NOT_PROMISED = (
    "Without DP and below a threshold of all sites, a staged dropout reveals a site's update.",
    "Without DP, a crafted model or crafted notes, even shown to all, can single out rows.",
    "Sums themselves leak, and with few sites a lot.",
    "Sites that collude with the coordinator subtract themselves from a sum.",
    "A site can poison the model.",
    "DP is for each row, unless data.patient is set. Timing, presence and declared rows show.",
)


def make_plan(plan: Plan) -> dict[str, Any]:
    """The keys of `plan --json`."""
    steps = plan.steps
    plans = {site: privacy_plan(plan, site) for site in plan.sites}
    first = next(iter(plans.values()))
    shares = {
        step.name: sum(r.share for r in first.releases if r.step == step.name) if first else None
        for step in steps
    }
    return {
        "format": FORMAT,
        "study_digest": plan.digest.hex(),
        "method": plan.method,
        "rounds": plan.rounds,
        "description": list(plan.declaration.description(plan)),
        "terms": plan.formula and plan.formula.names,
        "columns": list(columns_used(plan)),
        "unit": plan.unit,
        "noise": plan.privacy.noise if plan.private else None,
        "sites": {site: own and own.summary() for site, own in plans.items()},
        "site_fields": [f for step in steps for f in _fields(plan, step, shares[step.name])],
        "site_messages": list(_messages(plan)),
        "coordinator_fields": [
            {"name": f.name, "shape": f.shape, "bytes": f.nbytes, "recipient": "each site"}
            | {"protection": "none but TLS", "meaning": f.meaning}
            for f in plan.fields.values()
        ],
        "coordinator_learns": list(_learnt(plan)),
        "start_model": plan.model.start and plan.model.start.model_dump(),
        "start_model_in_words": list(start_of(plan)),
        "warnings": list(warnings_with_noise(plan)),
        "not_promised": NOT_PROMISED,
    }


def _fields(plan: Plan, step: Step, share: float | None) -> Iterator[dict[str, Any]]:
    halved, fewest = updates_of(step, plan.aggregation.bits), plan.aggregation.threshold
    backend = plan.backend(in_groups=bool(step.group_sums))
    if step.group_sums:
        fewest = smallest_pod(list(plan.sites))
    for segment in step.group_sums or step.sums:
        is_halved = segment in halved and backend.is_modular  # a ciphertext does not shrink
        yield {
            "step": step.name,
            "name": segment.name,
            "shape": list(segment.shape),
            "bytes": math.ceil(segment.size * backend.upload_bytes / (1 + is_halved)),
            "bound": segment.bound,
            "recipient": COORDINATOR,
            "protection": backend.name,
            "smallest_cohort": fewest if backend.protects else 1,
            "epsilon_share": share,  # of the step as a whole
            "times": plan.rounds if step.rounds is None else len(step.rounds),
        }


def _messages(plan: Plan) -> Iterator[dict[str, str]]:
    for kind, (identifier, protection, words, _) in dict.fromkeys(sendable(plan)):
        if kind is not Receipt:
            recipient = (
                "peers, by way of the coordinator" if protection == "sealed" else COORDINATOR
            )
            yield {
                "kind": kind.kind(),
                "id": identifier,
                "name": words,
                "protection": protection,
                "recipient": recipient,
            }


def _learnt(plan: Plan) -> Iterator[str]:
    whose = "The sum of" if plan.backend().protects else "Each site's own"
    noised = ", noised" if plan.private else ""
    for step in plan.steps:
        yield f"{whose} {step.meaning}{noised}."
    yield "Who takes part in each sum and when, and each site's declared rows."


def as_text(made: dict[str, Any]) -> str:
    def section(title: str, lines: list[str]) -> list[str]:
        return [
            "",
            title,
            *(
                textwrap.fill(line, 100, initial_indent="  - ", subsequent_indent="    ")
                for line in lines
            ),
        ]

    def shape(field: dict[str, Any]) -> str:
        return "×".join(map(str, field["shape"])) or "1"

    lines = [
        f"{made['method']}, {made['rounds']} rounds, study {made['study_digest']}",
        *(section("What it computes", made["description"]) if made["description"] else ()),
        *section("Warnings for this study", made["warnings"]),
        "",
        f"What leaves each site ({', '.join(made['sites'])}) for the coordinator",
        f"  {'step':<11}{'field':<32}{'shape':<12}{'bytes':>10}  "
        "protection  cohort  times  share of ε",
    ]
    for f in made["site_fields"]:
        share = "no DP" if f["epsilon_share"] is None else f"{f['epsilon_share']:.0%} (step)"
        lines.append(
            f"  {f['step']:<11}{f['name']:<32}{shape(f):<12}{f['bytes']:>10,}  "
            f"{f['protection']:<12}"
            f"{f['smallest_cohort']:>3}+ {f['times']:>8}  {share}"
        )
    messages = [
        f"{m['name']} ({m['protection']}), to {m['recipient']}" for m in made["site_messages"]
    ]
    lines += section("With them go these messages, which hold no site's data", messages)
    lines += ["", "What leaves the coordinator for each site, protected only by TLS"]
    lines += [
        f"  {f['name']:<32}{shape(f):<16}{f['bytes']:>12,}  {f['meaning']}"
        for f in made["coordinator_fields"]
    ]
    spent = [
        f"{site}: ε = {own['epsilon']:.3g}, δ = {own['delta']:g}"
        + (
            f"; ε = {own['epsilon_if_all_collude']:.3g} if all other sites collude"
            if made["noise"] == "shared"
            else ""
        )
        for site, own in made["sites"].items()
        if own
    ]
    if spent:
        lines += section(f"What the whole run costs, for each {made['unit']}", spent)
    if made["start_model"]:
        lines += section("The start model", made["start_model_in_words"])
    lines += section("What the coordinator learns", made["coordinator_learns"])
    return "\n".join(lines + section("What no study is promised", list(made["not_promised"])))
